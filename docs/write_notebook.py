"""Rewrites examples/tutorial.ipynb from tutorial.md."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("tutorial.md")
NOTEBOOK = PAGE.parent.parent / "examples/tutorial.ipynb"
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def code(language: str, block: str) -> str:
    """A block that begins with a file's name is saved there. `%%bash`, unlike `!`, fails when its command does."""
    if file := re.match(r"# (\w+\.\w+)\n", block):
        return f"%%writefile {file[1]}\n{block[file.end() :]}"
    return f"%%bash\n{block.strip()} 2>&1" if language == "sh" else block


def cells() -> Iterator[tuple[str, str]]:
    parts = re.split(r"^```(python|sh|yaml)\n(.*?)^```\n", PAGE.read_text(encoding="utf-8"), flags=re.M | re.S)
    for start in range(0, len(parts), 3):
        prose = re.sub(r"\]\(([\w-]+\.md)", r"](../docs/\1", parts[start])
        yield "markdown", re.sub(r"\A\s*(?=```text)", "In the tutorial's run, that printed:\n\n", prose)
        if start + 1 < len(parts):
            yield "code", code(*parts[start + 1 : start + 3])


def notebook() -> str:
    written: list[dict[str, Any]] = [
        {"cell_type": kind, "id": f"cell-{number}", "metadata": {}, "source": text.strip().splitlines(keepends=True)}
        | ({"execution_count": None, "outputs": []} if kind == "code" else {})
        for number, (kind, text) in enumerate(cells())
    ]
    whole = {"cells": written, "metadata": {"kernelspec": KERNEL}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, indent=1) + "\n"


if __name__ == "__main__":
    NOTEBOOK.write_text(notebook(), encoding="utf-8")
