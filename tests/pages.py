"""Runs the Python in a page of the manual, from its top to its end."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOSTS = ROOT / "docs" / "hosts.md"


def code_of(page):
    """The page with all but its Python blanked, so that tracebacks give the page's lines."""
    parts = re.split(r"(?<=^```python\n)(.*?)(?=^```)", page.read_text(), flags=re.M | re.S)
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def run(page):
    """What the page defines."""
    code, names = code_of(page), {"__name__": "__main__"}
    assert "assert " in code, "A page's code should check what the page claims."
    exec(compile(code, str(page), "exec"), names)
    return names
