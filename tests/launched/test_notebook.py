import json

import nbformat
from nbclient import NotebookClient

from tests.tiny import ROOT


def test_the_notebook_runs_and_its_training_cell_runs_again(tiny_model, tmp_path):
    notebook = nbformat.read(ROOT / "examples/own_task.ipynb", 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source = f"MODEL, STEPS = {tiny_model!r}, 2"
    notebook.cells.append(nbformat.v4.new_code_cell(notebook.cells[-2].source))
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    assert "held-out problems, exact went from" in str(notebook.cells[-1].outputs)
    assert json.loads((tmp_path / "outputs/notebook/run.json").read_text())["state"] == "finished"
    assert (tmp_path / "outputs/notebook/adapter/adapter_model.safetensors").is_file()
