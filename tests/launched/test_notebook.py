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


AGENT = """
import train_grpo
from conf_train import load_config

GREETING = "Hello."

def solve(client):
    reply = client.chat.completions.create(model="-", messages=[{"role": "user", "content": GREETING}])
    return 1 / (sum(reply.choices[0].message.content.encode()) % 3)
"""


def test_an_agent_from_a_cell_trains_and_its_traceback_shows_its_line(keys, tmp_path):
    cells = [AGENT, f"train_grpo.main(load_config(**{keys(reward_funcs=[])!r}, agent=solve))"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": ROOT}}).execute()
    printed = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert "return 1 / (sum(" in printed, printed
    assert json.loads((tmp_path / "run/run.json").read_text())["state"] == "finished"
