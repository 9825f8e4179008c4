import csv
import json
import math
import re
from itertools import dropwhile

import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import grpokit
import train_grpo
from conf_train import load_config
from grpokit.cli.main import main
from grpokit.evaluation import greedy
from grpokit.prediction import answering as answers
from grpokit.prediction import tables
from tests.tiny import ROOT, colour_keys, read_lines, save_model, settings, write_lines

THINGS = ["sky", "grass", "blood", "sky, or not"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on labels, from a table whose two columns have names that say nothing."""
    folder = tmp_path_factory.mktemp("predict")
    model, keys = save_model(folder / "model"), colour_keys(folder)
    (folder / "model/generation_config.json").write_text('{"eos_token_id": 2}')
    rows = pandas.DataFrame(read_lines(keys["train_data_path"])).set_axis(["Seen thing", "hue"], axis=1)
    rows["Seen thing"] += " today"
    rows.to_csv(folder / "rows.csv", index=False)
    keys |= {"train_data_path": str(folder / "rows.csv"), "warm_start_steps": 30, "max_steps": 1}
    train_grpo.main(load_config(**settings(model, folder, **keys)))
    return folder / "run"


def predicted(run, file, out, *flags):
    main(["predict", str(run), str(file), "--out", str(out), *flags])
    with open(out, newline="") as written:
        return list(csv.DictReader(written)) if out.suffix == ".csv" else read_lines(out)


def tickets(path, count=10):
    rows = [{"id": f"{n:03}", "Seen thing": f"{n} {THINGS[n % 4]} today", "by": "=me"} for n in range(count)]
    pandas.DataFrame(rows).to_csv(path, index=False)
    return rows


def test_it_agrees_with_eval_on_every_row(run, tmp_path):
    rows, scores = run.parent / "rows.csv", tmp_path / "scores.json"
    flags = ["--config", run / "config.yaml", "--adapter", run, "--eval_data_path", rows, "--out", scores]
    main(["eval", *map(str, flags)])
    results = [(each["prediction"], each["completion"]) for each in json.loads(scores.read_text())["problems"]]
    assert [(row["prediction"], row["completion"]) for row in predicted(run, rows, tmp_path / "out.csv")] == results
    assert {"green", "red"} <= {prediction for prediction, _ in results} <= {"blue", "green", "red"}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_the_columns_and_their_order_stay(run, tmp_path, suffix):
    rows = tickets(tmp_path / "new.csv")
    out = grpokit.predict(run, tmp_path / "new.csv", tmp_path / f"out{suffix}")
    read = {".csv": lambda: pandas.read_csv(out, dtype={"id": str}), ".parquet": lambda: pandas.read_parquet(out)}
    table = read.get(suffix, lambda: pandas.DataFrame(read_lines(out)))()
    assert list(table) == ["id", "Seen thing", "by", "prediction", "completion", "confidence"]
    assert table[list(rows[0])].to_dict("records") == rows
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.csv", out.name]


def test_the_confidence_is_the_probability_of_the_label_under_plain_peft(run, tmp_path, monkeypatch):
    tickets(tmp_path / "new.csv", 4)
    model, rollouts = AutoPeftModelForCausalLM.from_pretrained(run / "adapter"), []
    tokenizer, confidence = AutoTokenizer.from_pretrained(run / "adapter"), answers.confidence
    monkeypatch.setattr(answers, "confidence", lambda *given: rollouts.append(given[1]) or confidence(*given))
    rows = predicted(run, tmp_path / "new.csv", tmp_path / "out.jsonl")
    for row, rollout in zip(rows, rollouts, strict=True):
        assert row["completion"].strip() == row["prediction"]
        label = list(dropwhile(lambda token: tokenizer.decode([token]).isspace(), rollout.token_ids))
        ids = torch.tensor([rollout.prompt_ids + rollout.token_ids])
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-len(label) :]
        assert row["confidence"] == pytest.approx(math.exp(logprobs.sum().item()), abs=2e-4)
    assert max(row["confidence"] for row in rows) > 1e-2


def test_a_file_of_one_column_and_one_with_other_names(run, tmp_path, refusal):
    (file := tmp_path / "new.csv").write_text('seen thing\n1 sky, today\n"2 grass, today"\n')
    assert [row["seen thing"] for row in predicted(run, file, tmp_path / "a.csv")] == ["1 sky, today", "2 grass, today"]
    file.write_text("id,note,by,prediction\n1,1 sky today,me,old\n")
    assert "question_column" in refusal(predicted, run, file, tmp_path / "b.csv")
    (row,) = predicted(run, file, tmp_path / "b.csv", "--question_column", "note")
    assert (row["data_prediction"], row["prediction"] in ("blue", "green", "red")) == ("old", True)


def test_a_stop_loses_one_batch_and_no_file_is_replaced(run, tmp_path, monkeypatch, refusal, capsys):
    tickets(file := tmp_path / "new.csv")
    monkeypatch.setattr(greedy, "CPU_BATCH", 3)
    whole, out, sizes = predicted(run, file, tmp_path / "whole.csv"), tmp_path / "out.csv", []

    def stopping(sampler, rows, progress):
        sizes.append(len(rows))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return greedy.greedy_batch(sampler, rows, progress)

    monkeypatch.setattr(answers, "greedy_batch", stopping)
    with pytest.raises(SystemExit):
        predicted(run, file, out)
    assert ("Stopped after row 6." in capsys.readouterr().err, out.exists()) == (True, False)
    with (tmp_path / ".out.csv.unfinished").open("a") as journal:
        journal.write('[{"predi')
    assert (predicted(run, file, out), sizes) == (whole, [3, 3, 3, 3, 1])
    assert "Pass --overwrite" in refusal(predicted, run, file, out)
    tickets(file, 2)
    assert len(predicted(run, file, out, "--overwrite")) == 2


def test_a_bad_row_stops_it_before_any_work_or_keeps_its_place(run, tmp_path, refusal, capsys):
    things = ["1 sky today", "", "sky " * 9000, "2 grass today"]
    file = write_lines(tmp_path / "new.jsonl", [{"Seen thing": thing} for thing in things])
    assert "line 2: the question is empty" in refusal(predicted, run, file, tmp_path / "out.jsonl")
    rows = predicted(run, file, tmp_path / "out.jsonl", "--skip_bad_rows")
    assert [row["prediction"] is None for row in rows] == [False, True, True, False]
    assert "2 of 4 rows have no prediction" in capsys.readouterr().err


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"context": f"A story of {n}.", "question": f"Who is {n}?", "answer": f"person {n}"},
        lambda n: {"question": f"Which is {n}?", "choices": [f"a{n}", f"b{n}"], "answer": f"b{n}"},
        lambda n: {"question": f"Which is {n}?", "choice0": f"a{n}", "choice1": f"b{n}", "label": n % 2},
        lambda n: {"prompt": [{"role": "user", "content": f"What is {n}?"}], "answer": str(n)},
    ],
)
def test_a_row_with_no_answer_is_asked_as_in_training(train, tmp_path, monkeypatch, row):
    path = write_lines(tmp_path / "rows.jsonl", list(map(row, range(2))))
    trained = train(train_data_path=path, max_steps=1, ignore_checks=["all"])
    bare = [dict(list(row(n).items())[:-1]) for n in range(2)]
    asked = []
    monkeypatch.setattr(
        answers, "greedy_batch", lambda s, rows, p: asked.extend(rows) or greedy.greedy_batch(s, rows, p)
    )
    rows = predicted(trained, write_lines(tmp_path / "new.jsonl", bare), tmp_path / "out.jsonl")
    assert {str(each["prompt"]) for each in asked} == {str(s["prompt"]) for s in read_lines(trained / "samples.jsonl")}
    assert list(rows[0]) == [*bare[0], "prediction", "completion"]
    if "context" in bare[0]:
        with pytest.raises(grpokit.InputError, match="questions were made of context, question"):
            grpokit.predict(trained, write_lines(tmp_path / "half.jsonl", [{"question": "Who?"}]), tmp_path / "no.csv")


def test_the_runs_tools_are_offered_and_the_transcript_is_the_completion(train, tmp_path):
    trained = train(tools=["calculator"], max_turns=2, max_steps=1)
    file = write_lines(tmp_path / "new.jsonl", [{"question": read_lines(ROOT / "data/test.jsonl")[0]["question"]}])
    (row,) = predicted(trained, file, tmp_path / "out.jsonl")
    assert row["completion"][0]["role"] == "assistant"


@given(st.text(st.sampled_from("=+-@\t\r\n 1.,aA(\"'"), max_size=6))
def test_what_the_model_wrote_is_never_a_formula_in_a_csv(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "formula.csv"
    tables.write_csv(path, lambda: iter([{"own": "=A1", "prediction": text}]), ["prediction"])
    with path.open(newline="") as file:
        ((own, cell),) = list(csv.reader(file))[1:]
    assert (own, cell in (text, f"'{text}")) == ("=A1", True)
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) or re.fullmatch(r"[+-][\d.,]+", cell)


def test_parquet_takes_columns_that_change_their_type_or_come_late(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PARQUET_BATCH", 1)
    rows = [{"a": 1, "b": 1, "c": {}, "prediction": None}, {"a": 2.5, "b": "x", "d": [1], "prediction": "p"}]
    tables.write_parquet(tmp_path / "out.parquet", lambda: iter(rows), ["prediction"])
    table = pandas.read_parquet(tmp_path / "out.parquet")
    assert (list(table), list(table.a), list(table.b)) == (["a", "b", "c", "d", "prediction"], [1, 2.5], ["1", "x"])
