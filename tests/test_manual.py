"""The examples in the README and in docs/, and the notebooks, run as they are written."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def examples(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)


def test_links_between_pages_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def notebooks():
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        needs_data = "JAXEMU_REFERENCE_DATA" in path.read_text(encoding="utf-8")
        yield pytest.param(path, id=path.stem, marks=[pytest.mark.reference] * needs_data)


@pytest.mark.slow
@pytest.mark.parametrize("path", [*notebooks()])
@pytest.mark.thorough
def test_notebooks_are_stored_without_output_and_run(path, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")  # notebooks then shorten their chains
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
