"""The Python in the README and the docs runs. `test_hosts` runs that page's."""

import pytest

from tests import pages

PAGES = [pages.ROOT / "README.md", *sorted((pages.ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if pages.code_of(page).strip() and page != pages.HOSTS],
    ids=lambda page: page.name,
)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run(page)
