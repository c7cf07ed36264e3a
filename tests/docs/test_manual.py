"""The manual's examples, the doctests and the notebooks run, and the API page is complete."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import matplotlib
import pytest

import jaxcp

ROOT = Path(__file__).parents[2]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.py"))

matplotlib.use("agg")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text("utf-8"))],
    ids=lambda path: path.name,
)
def test_manual_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(
        "\n".join(EXAMPLE_PATTERN.findall(page.read_text("utf-8"))), "utf-8"
    )
    runpy.run_path("example.py")


@pytest.mark.slow
def test_doctests_pass():
    sources = (path for path in (ROOT / "jaxcp").rglob("*.py") if ">>>" in path.read_text("utf-8"))
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sources]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert not any(result.failed for result in results)
    assert all(result.attempted for result in results)


def test_api_page_names_resolve_and_cover_all_exports():
    names = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    assert all(pkgutil.resolve_name(name) for name in names)
    assert {f"jaxcp.{name}" for name in jaxcp.__all__} <= set(names)


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_run_and_match_committed_ipynb_with_images(notebook, monkeypatch):
    jupytext = pytest.importorskip("jupytext")
    monkeypatch.chdir(notebook.parent)
    monkeypatch.setenv("JAXCP_SMALL", "1")
    runpy.run_path(str(notebook))
    script, executed = jupytext.read(notebook), jupytext.read(notebook.with_suffix(".ipynb"))
    assert [cell.source for cell in executed.cells] == [cell.source for cell in script.cells]
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
