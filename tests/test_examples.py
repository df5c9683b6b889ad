"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import jaxmap

ROOT = Path(__file__).resolve().parents[1]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if CODE.search(p.read_text())
]
MODULES = [
    importlib.import_module(m.name) for m in pkgutil.walk_packages(jaxmap.__path__, "jaxmap.")
]
DOCSTRINGS = [test for m in MODULES for test in doctest.DocTestFinder().find(m) if test.examples]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("error::jaxmap.PrecisionWarning", "error::ResourceWarning")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile("\n".join(CODE.findall(page.read_text())), page.name, "exec"), names)
    names.clear()  # what the page left open warns now, and not in a test that counts warnings


@pytest.mark.parametrize("example", DOCSTRINGS, ids=lambda example: example.name)
def test_a_docstring_prints_what_it_says(example):
    assert doctest.DocTestRunner().run(example).failed == 0
