"""Prints the lowest versions that pyproject.toml allows, as pins for pip."""

import argparse
import re
import tomllib

from manual import PAGES, ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
APART = ["openenv", "verifiers"]  # which exclude each other, and raise some of the floors
USERS_EXTRAS = [name for name in EXTRAS if name not in ("test", "benchmark", *APART)]


def floors(extras=()):
    requirements = PROJECT["dependencies"] + [line for extra in extras for line in EXTRAS[extra]]
    requirements = [line for line in requirements if not line.startswith("truestep[")]
    return dict(re.match(r"([\w-]+)>=([\d.]+)", line).groups() for line in requirements)


def dispensable():
    """The packages that the manual lets a small image leave out."""
    table = PAGES["install.md"].read_text().partition("| Package | Needed only for |")[2].partition("\n\n")[0]
    return [name for cell in re.findall(r"^\|(.*?)\|", table, re.M) for name in re.findall("`(.*?)`", cell)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bare", action="store_true", help="without extras, and without what a small image may lack")
    parser.add_argument("--torch", help="a version in place of torch's floor")
    given = parser.parse_args()
    pins = {name: floor for name, floor in floors().items() if name not in dispensable()}
    pins = (pins if given.bare else floors(USERS_EXTRAS)) | {"torch": given.torch or pins["torch"]}
    print(*(f"{name}=={version}" for name, version in pins.items()))
