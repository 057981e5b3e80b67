from typing import Annotated

import typer


def command(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the bundled recipes, or print one to copy."""
    from truestep.recipes.load import bundled_names, bundled_text

    if name:
        print(bundled_text(name), end="")
        return
    for known in bundled_names():
        print(f"{known:28}{bundled_text(known).splitlines()[0].removeprefix('# ')}")
