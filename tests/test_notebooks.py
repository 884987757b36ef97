"""The notebooks run from top to bottom in their short mode, and show their plots."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in NOTEBOOKS.glob("*.ipynb")))
def test_notebook_runs_and_shows_each_plot_once(name, monkeypatch):
    monkeypatch.setenv("BAYES_MMTR_SHORT", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # as in a user's kernel
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code), "commit notebooks without their outputs"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": NOTEBOOKS}}).execute()
    images = [sum("image/png" in output.get("data", {}) for output in cell.outputs) for cell in code]
    assert images == [cell.source.count("plots.") for cell in code]
    assert any(images)
