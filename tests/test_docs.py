"""The documentation's examples run, and its relative links resolve."""

import doctest
import importlib
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
DOCTEST_SOURCES = [
    path for path in sorted((ROOT / "jcaffe").rglob("*.py")) if ">>> " in path.read_text()
]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text())],
    ids=lambda page: page.stem,
)
def test_page_examples_run_in_order(page, workdir):
    (workdir / "page.py").write_text("\n".join(EXAMPLE_PATTERN.findall(page.read_text())))
    process = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("path", DOCTEST_SOURCES, ids=lambda path: path.stem)
def test_module_doctests_pass(path, workdir):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted
    assert not result.failed


def test_links_resolve_and_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(
            r"\]\((?!https?:|#)([^)#]+)", EXAMPLE_PATTERN.sub("", page.read_text())
        ):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []
