"""Runs the Python in a page of the manual, from its top to its end."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOSTS = ROOT / "docs" / "hosts.md"


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def run(page):
    """What the page defines."""
    code, names = code_of(page), {"__name__": "__main__"}
    assert "assert " in code, "A page's code should check what the page claims."
    exec(compile(code, str(page), "exec"), names)
    return names
