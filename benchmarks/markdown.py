"""Markdown for the benchmarks' reports."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table with its first column aligned left and the others right."""
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def write(name: str, text: str) -> None:
    """Prints a report, and saves it among the results."""
    print(text)
    (Path(__file__).parent / "results" / f"{name}.md").write_text(text)
