"""The notebooks run, and are stored with their outputs so that they can be read without running."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    stored = [bool(cell.outputs) for cell in cells]
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert any(stored) and [bool(cell.outputs) for cell in cells] == stored
