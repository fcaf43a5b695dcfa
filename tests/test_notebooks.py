"""The notebooks run, and are stored with their outputs so that they can be read without running.

`make notebooks` runs this file as a script, which stores new outputs.
"""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
jupyter = pytest.importorskip("jupyter_client.manager")
nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")


@contextmanager
def python_kernel():
    manager = jupyter.AsyncKernelManager()
    run = nbclient.util.run_sync
    run(manager.start_kernel)(env=os.environ | {"PYTHONPATH": str(ROOT)})
    try:
        yield manager
    finally:
        run(manager.shutdown_kernel)(now=True)


def executed(path, manager):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("%reset -f"))
    client = nbclient.NotebookClient(notebook, manager, timeout=300, record_timing=False)
    client.coalesce_streams = True
    client.execute()
    client.kc.stop_channels()
    notebook.cells.pop()
    return notebook


def kinds_of_output(notebook):
    """For each cell, such as {"stdout", "image/svg+xml", "text/plain"}."""
    return [
        {kind for x in cell.outputs for kind in x.get("data", [x.get("name", x.output_type)])}
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.fixture(scope="module")
def manager():
    """One for all notebooks, to import torch once."""
    with python_kernel() as manager:
        yield manager


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_runs_and_shows_what_is_stored(path, manager):
    stored = nbformat.read(path, as_version=4)
    kinds = kinds_of_output(stored)
    assert any(kinds) and not set().union(*kinds) & {"stderr", "error"}
    assert "site-packages" not in json.dumps(stored)
    assert [found - {"stderr"} for found in kinds_of_output(executed(path, manager))] == kinds


if __name__ == "__main__":
    for path in NOTEBOOKS:
        with python_kernel() as fresh:
            nbformat.write(executed(path, fresh), path)
