"""Run the commands of docs/tutorial.md on a tiny model."""

import csv
import json
import os
import re
import shlex
import subprocess

import httpx

from grpokit.answers.format import AnswerFormat
from grpokit.cli.main import main
from tests import processes
from tests.service.server import serve, wait_for
from tests.tiny import ROOT, save_model

LABELS = {"card": "card_arrival", "charge": "transaction_charged_twice", "pin": "change_pin"}


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs/tutorial.md").read_text())


def test_the_page_leads_from_a_csv_to_predictions_and_a_served_model(tmp_path, monkeypatch, capsys, program):
    model = save_model(tmp_path / "model", max_position_embeddings=400)
    (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": 2}')
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"Ticket {n} is about my {thing},{label}\n" for n in range(30) for thing, label in LABELS.items())
    (tmp_path / "tickets.csv").write_text(blocks("csv")[0] + rows)
    (tmp_path / "new.csv").write_text("text\nWhere is my card?\nA charge, twice\n")
    config = re.sub("model_name: .*", f"model_name: {model}", blocks("yaml")[0])
    (tmp_path / "tickets.yaml").write_text(config + "max_steps: 4\nmax_completion_length: 64\n")

    *commands, serving, asking = blocks("sh")
    said = {}
    for words in map(shlex.split, commands):
        main(words[1:])
        said[words[1]] = capsys.readouterr().out
    assert said["check"].startswith("Nothing found would spoil this run.")
    assert len(said["check"].splitlines()) <= 40
    assert "held-out problems right" in said["train"]
    report = (tmp_path / said["report"].strip()).read_text()
    assert "Each label" in report
    assert "The commonest confusions" in report
    with (tmp_path / "labelled.csv").open(newline="") as file:
        assert [row["prediction"] in LABELS.values() for row in csv.DictReader(file)] == [True, True]

    key, log = re.search("GRPOKIT_API_KEY=(.*)", serving)[1], tmp_path / "log"
    run, *flags = shlex.split(serving.splitlines()[1].replace("8000", "0"))[2:]
    with processes.started(serve, [str(tmp_path / run), *flags], key, log=log) as (process,):
        wait_for(lambda: "Serving" in log.read_text() or not process.is_alive())
        assert "as the model tickets" in log.read_text().splitlines()[0]
        address = re.search(r"http://([\d.:]+)", log.read_text())[1]
        program("curl")
        environment = {"PATH": os.environ["PATH"], "GRPOKIT_API_KEY": key}
        reply = subprocess.check_output(["bash", "-c", asking.replace("127.0.0.1:8000", address)], env=environment)
        assert httpx.get(f"http://{address}/v1/models", trust_env=False).status_code == 401
    (answer,) = AnswerFormat().answers(json.loads(reply)["choices"][0]["message"]["content"])
    assert answer in LABELS.values()
