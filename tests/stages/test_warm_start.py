"""The supervised stage, under the rules that ship."""

import io
import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import train_grpo
from conf_train import load_config
from grpokit import signals
from grpokit.answers.format import AnswerFormat
from grpokit.cli.main import main
from grpokit.training.stages import run as run_module
from grpokit.training.stages import warm_start
from grpokit.training.stages.warm_start import kl_from_untouched
from tests.tiny import ROOT, assert_same_weights, colour_keys, read_lines, save_model, settings, write_lines

TOYS = ROOT / "tests/toy_rewards.py"


def read(run, name):
    return json.loads((run / name).read_text())


def taught(run):
    return [text for _, text in read(run, "warm_start/replies.json")["taught"]]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A run of three keys, on a model with a short context and no further end tokens."""
    folder = tmp_path_factory.mktemp("defaults")
    model = save_model(folder / "model", max_position_embeddings=600)
    (folder / "model/generation_config.json").write_text('{"eos_token_id": 2}')
    keys = {"model_name": model, "train_data_path": colour_keys(folder)["train_data_path"], "eval_fraction": 0.25}
    train_grpo.main(load_config(**keys, output_dir=str(folder / "run"), max_completion_length=48, dtype="float32"))
    return folder / "run"


def test_all_the_defaults_together_learn_labels_and_end_by_themselves(whole):
    record, scores = read(whole, "run.json"), read(whole, "eval_after.json")
    assert (record["state"], record["verdict"], scores["accuracy"]) == ("finished", "better", 1)
    assert record["auto"]["warm_start"]["source"] == "the column answer"
    assert read_lines(whole / "metrics.jsonl")[-1]["step"] < record["steps"]
    assert "The supervised warm start took it from" in (whole / "report.html").read_text()


def test_no_stage_learns_from_a_held_out_row_or_a_validation_row(whole):
    held_out = {row["question"] for row in read(whole, "eval_before.json")["problems"]}
    sampled = {row["prompt"][-1]["content"] for row in read_lines(whole / "samples.jsonl")}
    validated = read(whole, "run.json")["auto"]["validation_rows"]
    assert not held_out & sampled
    assert len(sampled) <= len(taught(whole)) == 108 - len(held_out) - validated < 108 - len(held_out)


def test_evaluation_and_chat_give_no_label_that_does_not_exist(whole, monkeypatch, capsys):
    labels = {"blue", "green", "red"}
    assert {row["prediction"] for row in read(whole, "eval_before.json")["problems"]} <= labels
    untrained = shutil.copytree(whole, whole.with_name("untrained"))
    shutil.copy(untrained / "untouched/adapter_model.safetensors", untrained / "adapter")
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\n7 sky\n"))
    main(["chat", str(untrained), "--sample"])
    answers = AnswerFormat().answers(capsys.readouterr().out)
    assert len(answers) == 2
    assert set(answers) <= labels


def test_the_kl_keeps_the_model_as_it_was_on_prompts_that_the_stage_never_saw(train, colours, tmp_path, monkeypatch):
    def drift(run):
        model = AutoModelForCausalLM.from_pretrained(
            base := read(run, "adapter/adapter_config.json")["base_model_name_or_path"]
        )
        model, tokenizer = PeftModel.from_pretrained(model, run / "warm_start"), AutoTokenizer.from_pretrained(base)
        total = 0
        for row in read(run, "eval_before.json")["ordinary"][:16]:
            ids = tokenizer(
                f"<s>user: {row['question']}</s>assistant:{row['completion']}", return_tensors="pt"
            ).input_ids
            with torch.no_grad(), model.disable_adapter():
                before = model(ids).logits.log_softmax(-1)
            total += torch.nn.functional.kl_div(model(ids).logits.log_softmax(-1), before, log_target=True).item()
        return total

    keys = colours | {"warm_start_steps": 30, "max_steps": 1}
    held = drift(train(**keys))
    monkeypatch.setattr(warm_start, "kl_from_untouched", lambda logits, *_: 0 * logits.sum(1))
    assert held < 0.75 * drift(train(**keys, output_dir=str(tmp_path / "free")))


def test_the_kl_over_the_likeliest_tokens_is_the_whole_one_where_only_one_is_left_out():
    own, theirs = torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    top = theirs.topk(8)
    torch.testing.assert_close(kl_from_untouched(own, top.indices, top.values), (theirs.exp() * (theirs - own)).sum(1))


def test_the_column_that_the_reward_names_is_taught_and_shown(train, colours, tmp_path, capsys):
    rows = [
        {"question": row["question"], "old_output": f"{row['answer']}?", "fixed": row["answer"]}
        for row in read_lines(colours["train_data_path"])
    ]

    def alike(completions, fixed, **_):
        return [float(gold in each[-1]["content"]) for each, gold in zip(completions, fixed, strict=True)]

    own = {"train_data_path": write_lines(tmp_path / "own.jsonl", rows), "reward_funcs": [alike], "max_steps": 1}
    assert set(taught(train(**colours | own))) == {"blue", "green", "red"}
    assert "from the column fixed, such as:\n  | " in capsys.readouterr().err


def test_the_stage_takes_the_runs_optimiser(train, colours, monkeypatch):
    kinds, step = set(), warm_start.WarmStartTrainer.take_step
    monkeypatch.setattr(
        warm_start.WarmStartTrainer,
        "take_step",
        lambda self, m: kinds.add(type(self.optimizer.optimizer)) or step(self, m),
    )
    train(**colours | {"max_steps": 1}, optim="sgd")
    assert kinds == {torch.optim.SGD}


def test_there_is_none_where_the_rewards_do_not_pay_for_the_answer(train, refusal):
    run = train()
    assert read(run, "run.json")["auto"]["warm_start"]["steps"] == 0
    assert not (run / "warm_start").exists()
    assert "there can be none, because no column" in refusal(train, warm_start=True, overwrite=True)


def test_a_reply_that_the_prompt_has_begun_is_not_taught_again(train, colours, tmp_path, refusal):
    begun = {"role": "assistant", "content": "<answer>"}
    rows = read_lines(colours["train_data_path"])
    rows = [{"prompt": [{"role": "user", "content": row["question"]}, begun], "answer": row["answer"]} for row in rows]
    keys = colours | {"train_data_path": write_lines(tmp_path / "begun.jsonl", rows), "warm_start": True}
    assert "the prompts begin the reply" in refusal(train, **keys)


def test_a_run_that_is_stopped_in_any_stage_ends_as_an_unbroken_one(tiny_model, colours, tmp_path, monkeypatch):
    """A signal comes in every few calls of the sampler or of an update, so it meets each stage and each score."""
    keys = colours | {"reward_funcs": ["correctness_reward_func", f"{TOYS}:checksum"], "reward_weights": [1, 0.01]}
    keys = settings(tiny_model, tmp_path, **keys | {"beta": 0.1, "max_steps": 6, "eval_steps": 3})
    train_grpo.main(load_config(**keys | {"output_dir": str(tmp_path / "whole")}))
    first, *_, last = read_lines(tmp_path / "whole/metrics.jsonl")
    assert first["kl"] < 1e-10 < last["kl"]

    def stopping(function, after):
        calls = iter(range(10**6))

        def call(*args, **kwargs):
            if next(calls) in after:
                signals._asked_at.append(0.0)
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(
        warm_start.WarmStartTrainer, "take_step", stopping(warm_start.WarmStartTrainer.take_step, {7, 20})
    )
    monkeypatch.setattr(run_module, "score_rows", stopping(run_module.score_rows, {4, 6, 8, 10}))
    stops = 0
    while read(run := tmp_path / "run", "run.json")["state"] != "finished" if stops else True:
        try:
            train_grpo.main(load_config(**keys))
        except SystemExit:
            stops += 1
    assert stops == 6
    assert_same_weights(run, tmp_path / "whole")
    for name in ("validation.jsonl", "warm_start/validation.jsonl", "eval_warm_start.json", "eval_after.json"):
        assert (run / name).read_text() == (tmp_path / "whole" / name).read_text()
