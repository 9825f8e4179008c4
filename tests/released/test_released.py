"""What users wrote and stored with each release still works. `store.py` made the folders beside this file."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import train_grpo
from conf_train import load_config
from grpokit.checks.finding import Finding
from grpokit.cli.main import main
from grpokit.evaluation.score_file import read_scores
from tests.released.store import OTHERS
from tests.tiny import read_lines, saved_weights


@pytest.fixture(autouse=True, params=["v1", "v1-36ffbf7", "v2"])
def release(request, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "made-up-for-a-test")  # a stored config names the variable, and not the secret
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "project"))


def assert_it_ends_as_the_release_did(run):
    for name in ("completion", "reward", "advantage"):
        ours, theirs = ([row[name] for row in read_lines(f"{side}/samples.jsonl")] for side in (run, "finished"))
        assert ours == pytest.approx(theirs, abs=1e-5)
    ours, theirs = (read_lines(f"{side}/metrics.jsonl") for side in (run, "finished"))
    for now, then in zip(ours, theirs, strict=True):
        stable = {name: value for name, value in then.items() if "time" not in name}
        assert {name: now.get(name) for name in stable} == pytest.approx(stable, rel=1e-3, abs=1e-4)
    for name in ("eval_before.json", "eval_after.json"):
        now, then = (read_scores(Path(side, name)) for side in (run, "finished"))
        for result, earlier in zip(now["problems"], then["problems"], strict=True):
            assert earlier.items() <= result.items()
    torch.testing.assert_close(saved_weights(run), saved_weights("finished"), atol=1e-4, rtol=0)


def test_a_stored_config_repeats_its_run():
    train_grpo.main(load_config("finished/config.yaml", output_dir="run"))
    assert_it_ends_as_the_release_did("run")


def test_the_users_own_config_continues_a_run_with_its_split_and_its_prompts():
    train_grpo.main(load_config("config.yaml", output_dir="unfinished"))
    assert_it_ends_as_the_release_did("unfinished")
    assert "made-up" not in Path("unfinished/config.yaml").read_text()
    train_grpo.main(load_config("config.yaml", output_dir="unfinished", max_steps=5))


def test_a_run_is_evaluated_on_the_problems_that_it_held_out(capsys):
    main(["eval", "--config", "config.yaml", "--adapter", "finished", "--out", "again.json"])
    capsys.readouterr()
    main(["compare", "finished/eval_after.json", "again.json", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found.get("lenient_accuracy", found)["difference"] == 0


def test_a_run_that_began_under_a_warning_may_finish(monkeypatch, capsys):
    monkeypatch.setattr("grpokit.checks.survey.check_format", lambda *_: [Finding("think_tag", "Wrong.", True)])
    train_grpo.main(load_config("unfinished/config.yaml"))
    assert "think_tag" in capsys.readouterr().out.partition("The run waived these checks:")[2]


def test_an_unfinished_run_goes_on_from_its_buffered_rollout(capsys):
    state = torch.load("unfinished/checkpoint-1/loop_state_0.pt")
    assert state.get("_buffered_inputs") or state["feed"]["batches"]
    train_grpo.main(load_config("unfinished/config.yaml"))
    assert "from step 1" in capsys.readouterr().err
    assert_it_ends_as_the_release_did("unfinished")


def test_a_finished_run_trains_further(capsys):
    train_grpo.main(load_config("finished/config.yaml", max_steps=6))
    assert "from step 4" in capsys.readouterr().err
    assert [row["step"] for row in read_lines("finished/metrics.jsonl")] == [1, 2, 3, 4, 5, 6]


def test_runs_report_and_their_scores_compare(capsys):
    for run, verdict in (("finished", "held-out problems"), ("unfinished", "this run has not finished")):
        main(["report", run])
        assert verdict in Path(run, "report.html").read_text()
    capsys.readouterr()
    main(["compare", "finished/eval_before.json", "finished/eval_after.json", "--json"])
    assert json.loads(capsys.readouterr().out)["verdict"] in ("no_clear_change", "no_better_than_guessing")


@pytest.mark.parametrize(("run", "adapter"), [("finished", "finished/adapter"), ("unfinished/checkpoint-1",) * 2])
def test_runs_export(run, adapter):
    main(["export", run, "--format", "merged", "--out", "merged"])
    adapted, ids = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), adapter), torch.arange(30)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(ids[None]).logits, adapted(ids[None]).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("release", ["v1-36ffbf7"], indirect=True)
def test_a_round_of_another_recipe_goes_on_from_its_checkpoint(name, release, capsys):
    main(["train", "--config", f"{name}-unfinished/config.yaml"])
    assert "from step 1" in capsys.readouterr().err
    ours, theirs = (
        load_file(f"{name}-{side}/adapter/adapter_model.safetensors") for side in ("unfinished", "finished")
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", ["auto.yaml", "auto-unfinished/config.yaml"])
@pytest.mark.parametrize("release", ["v2"], indirect=True)
def test_a_run_that_set_its_own_keys_continues_under_todays_rules_and_says_so(config, release, capsys):
    """Its rows have near copies on both sides, and a column of sentences that a new run would ask about."""
    held_out = [each["question"] for each in read_scores(Path("auto-unfinished/eval_before.json"))["problems"]]
    train_grpo.main(load_config(config, output_dir="auto-unfinished"))
    said = capsys.readouterr().err
    assert "from step 1" in said
    assert said.index("An earlier release began this run") < said.index("step 2/9")
    assert "Supervised step" not in said
    assert [each["question"] for each in read_scores(Path("auto-unfinished/eval_after.json"))["problems"]] == held_out
    assert [line["stage"] for line in read_lines("auto-unfinished/validation.jsonl")][:2] == ["untouched", "warm_start"]
    assert read_lines("auto-unfinished/metrics.jsonl")[1]["kl"] < 1e-3  # from the stored warm start
    main(["compare", "auto-finished", "auto-unfinished"])


@pytest.mark.parametrize("release", ["v2"], indirect=True)
def test_the_keys_that_were_dropped_still_load(release):
    config = load_config("auto.yaml", collapse_returns=0, auto_length=False)
    assert (config.validation_rows, config.max_completion_length) == (0, 256)
