"""What all the recipes share: resuming, kinds of weights, chaining, and the commands."""

import json
from contextlib import suppress

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import train_sft
from conf_train import load_config
from grpokit import InputError
from grpokit.cli.main import main
from grpokit.config.earlier_runs import first_base
from grpokit.runs.trained_model import with_weights
from tests.recipes.keys import VARIANTS, pairs, recipe_of, run, write_rows
from tests.tiny import ROOT, assert_same_weights, make_model, make_tokenizer, read_lines, saved_weights, settings


def stop_after(keys, step):
    def stop(metrics):
        if metrics["step"] > step:
            raise KeyboardInterrupt

    recipe = recipe_of(keys)
    with pytest.raises(KeyboardInterrupt):
        recipe.train(*recipe.load_model(), recipe.load_data(recipe.config.train_data_path), stop)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_resumed_run_equals_an_unbroken_one(keys, tmp_path, variant):
    """It stops in the middle of a round, and for a file of 12 pairs, in the second epoch."""
    config = keys(variant, max_steps=5, save_steps=3, min_learning_rate=5e-3, use_adalora=variant == "dpo")
    unbroken = run(config | {"output_dir": str(tmp_path / "unbroken")})
    stop_after(config, 3)
    resumed = run(config)
    assert_same_weights(unbroken, resumed)
    assert [row["step"] for row in read_lines(resumed / "metrics.jsonl")] == [1, 2, 3, 4, 5]
    logs = [
        [(file.name, file.read_text()) for file in sorted(folder.glob("[sk]*.jsonl"))] for folder in (unbroken, resumed)
    ]
    assert logs[0] == logs[1]


def test_the_rate_warms_up_from_zero_and_decays_to_its_floor(keys):
    folder = run(keys("sft", max_steps=5, warmup_ratio=0.2, lr_scheduler_type="linear", min_learning_rate=0.002))
    rates = [row["learning_rate"] for row in read_lines(folder / "metrics.jsonl")]
    assert rates == pytest.approx([0, 0.01, 0.008, 0.006, 0.004])


@pytest.mark.parametrize(
    ("variant", "key"),
    [
        ("sft", "load_in_8bit"),
        ("ppo", "load_in_8bit"),
        ("dpo", "load_in_4bit"),
        ("distill", "load_in_4bit"),
        ("dpo", "full_finetuning"),
        ("ppo", "full_finetuning"),
        ("ppo", "use_adalora"),
    ],
)
def test_each_kind_of_weights_trains(keys, variant, key):
    weights, start = saved_weights(run(keys(variant, **{key: True}))), make_model().state_dict()
    changed = [(value - start.get(name, 0)).any() for name, value in weights.items() if "lora_E" not in name]
    assert all(changed)
    assert all(value.dtype == torch.float32 and value.isfinite().all() for value in weights.values())


def test_adalora_prunes_to_its_budget_under_grpo_and_the_next_run_starts_from_it(keys, tiny_model, tmp_path):
    first = run(settings(tiny_model, tmp_path, use_adalora=True, beta=0.1, max_steps=5))
    ranks = [int(value.count_nonzero()) for name, value in saved_weights(first).items() if "lora_E" in name]
    assert (sum(ranks), len(set(ranks)) > 1) == (4 * len(ranks), True)
    model, _ = recipe_of(keys("sft", model_name=str(first))).load_model()
    plain, ids = PeftModel.from_pretrained(make_model(), first / "adapter"), torch.tensor([[1, 50, 60, 70]])
    torch.testing.assert_close(model(ids).logits, plain(ids).logits, atol=1e-4, rtol=1e-4)
    assert (plain(ids).logits - make_model()(ids).logits).abs().max() > 0.01


def test_one_run_starts_the_next_by_its_folder_with_kl_0(keys, tiny_model, tmp_path):
    shape = {"from_scratch": True, "model_options": {"hidden_size": 32, "num_hidden_layers": 1}}
    pretrained = run(keys("pretrain", **shape, output_dir=str(tmp_path / "pre")))
    assert AutoModelForCausalLM.from_pretrained(pretrained / "adapter").config.head_dim == 8
    assert first_base(str(pretrained / "adapter")) == str(pretrained)
    tuned = run(keys("sft", model_name=str(pretrained), output_dir=str(tmp_path / "sft")))
    for following in (
        settings(str(tuned), tmp_path, beta=0.1),
        keys("ppo", model_name=str(tuned), steps_per_round=1, num_iterations=1),
    ):
        config = load_config(**following)
        assert (config.model_name, config.init_adapter) == (str(pretrained / "adapter"), str(tuned))
        first, second = read_lines(run(following | {"overwrite": True}) / "metrics.jsonl")
        assert (abs(first["kl"]) < 1e-7, abs(second["kl"]) > 1e-5) == (True, True)


def test_a_reward_model_scores_prompts_that_have_no_answer(keys, tmp_path):
    scorer = AutoModelForSequenceClassification.from_config(make_model(num_labels=1).config).eval()
    scorer.save_pretrained(tmp_path / "scorer")
    make_tokenizer().save_pretrained(tmp_path / "scorer")
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n}."} for n in range(16)])
    config = keys("ppo", train_data_path=data, reward_funcs=[], reward_model_name=str(tmp_path / "scorer"), max_steps=1)
    samples = read_lines((folder := run(config | {"eval_fraction": 0.25})) / "samples.jsonl")
    assert "the reward model&#39;s score went from" in (folder / "report.html").read_text()
    sample = next(row for row in samples if row["completion"] == row["completion"].strip())
    ids = make_tokenizer().apply_chat_template(
        [*sample["prompt"], {"role": "assistant", "content": sample["completion"]}], return_tensors="pt"
    )
    assert sample["reward"] == pytest.approx(scorer(**ids).logits.item(), abs=1e-5)
    with pytest.raises(InputError, match="not a sequence classifier"):
        run(config | {"reward_model_name": config["model_name"], "overwrite": True})


ABSTAINS = [f"{ROOT / 'tests/toy_rewards.py'}:abstains"]


def test_a_completion_that_could_not_be_scored_may_be_rejected_and_is_never_imitated(keys):
    for variant, more, side in (("dpo from rollouts", {}, "chosen"), ("rejection", {"min_reward": 1}, "completion")):
        folder = run(keys(variant, reward_funcs=ABSTAINS, max_steps=1, steps_per_round=4, overwrite=True, **more))
        samples, kept = read_lines(folder / "samples.jsonl"), read_lines(folder / "kept.jsonl")
        scored = {row["completion"] for row in samples if row["rewards"]["abstains"]}
        assert set() < {row[side][0]["content"] for row in kept} <= scored
        assert side == "completion" or {row["rejected"][0]["content"] for row in kept} - scored


def test_ppo_logs_its_sampler_gap_and_learns_nothing_from_completions_with_no_reward(keys):
    (row,) = read_lines(run(keys("ppo", reward_funcs=ABSTAINS, max_steps=1)) / "metrics.jsonl")
    assert row["sampling/sampling_logp_difference/mean"] < 1e-4 < row["grad_norm"]
    unscored = keys("ppo", reward_funcs=ABSTAINS, reward_options={"abstains": {"share": 1}}, overwrite=True)
    assert [row["grad_norm"] for row in read_lines(run(unscored) / "metrics.jsonl")] == [0, 0]


def test_ppo_refuses_dropout(keys):
    with pytest.raises(InputError, match="Set lora_dropout: 0"):
        load_config(**keys("ppo", lora_dropout=0.1))


def test_a_teacher_with_another_vocabulary_is_refused_before_any_weights_load(keys):
    config, tokenizer = keys("distill"), make_tokenizer()
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(config["teacher_model_name"])
    recipe = recipe_of(config)
    with pytest.raises(InputError, match=r"vocabulary \(385 tokens\) is not the student's \(384\), as for 'extra'"):
        recipe.check(recipe.load_data(config["train_data_path"]))


def test_a_recipe_refuses_another_recipes_config(keys, refusal):
    assert "for dpo, and this is train_sft.py" in refusal(train_sft.main, load_config(**keys("dpo")))


@pytest.mark.parametrize(("variant", "name"), [("sft", "alpaca"), ("sft", "sharegpt"), ("dpo", "sharegpt_preferences")])
def test_the_public_chat_files_train_as_they_are(keys, shared, variant, name, capsys):
    data = {"train_data_path": str(shared / f"data/chat/{name}.json"), "eval_fraction": 0.2}
    folder = run(keys(variant, **data, max_steps=1, gradient_accumulation_steps=1))
    assert read_lines(folder / "metrics.jsonl")[0]["grad_norm"] > 0
    assert " held-out rows" in capsys.readouterr().out


@pytest.mark.parametrize(("variant", "measure"), [("sft", "perplexity"), ("dpo", "margin"), ("pretrain", "perplexity")])
def test_check_train_eval_compare_report_and_export(keys, tmp_path, capsys, variant, measure):
    held_out = (
        {"eval_data_path": write_rows(tmp_path / "e.jsonl", pairs(8, 20))}
        if variant == "dpo"
        else {"eval_fraction": 0.05}
    )
    config = keys(variant, **held_out, max_steps=4, eval_steps=2, load_best_model_at_end=True)
    config |= {"eval_measure": "perplexity"} if variant == "sft" else {}
    (file := tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    folder, scores = tmp_path / "run", tmp_path / "scores.json"

    def output(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    assert json.loads(output("check", "--config", file, "--json", "--sample", 2))["sample"]["loss"] > 0
    assert "Better: on " in output("train", "--config", file)
    output("eval", "--config", file, "--adapter", folder, "--out", scores)
    after = json.loads((folder / "eval_after.json").read_text())
    assert json.loads(scores.read_text())[measure] == pytest.approx(after[measure], rel=1e-4)
    assert json.loads(output("compare", scores, folder / "eval_before.json", "--json"))["verdict"] == "worse"
    assert "Held-out scores" in (folder / "report.html").read_text()
    assert "at 100.0% of" in output("export", folder, "--out", tmp_path / "merged", "--problems", 2)


@pytest.mark.parametrize("variant", ["rejection", "dpo from rollouts", "ppo", "distill"])
def test_check_counts_the_steps_that_training_takes(keys, tmp_path, capsys, variant):
    data = write_rows(tmp_path / "p.jsonl", [{"question": f"Add {n}.", "answer": f"So.\n#### {n}"} for n in range(6)])
    config = keys(variant, train_data_path=data, max_steps=-1, eval_fraction=0.2)
    (file := tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    with suppress(SystemExit):  # the audit sees through a checksum
        main(["check", "--config", str(file), "--json"])
    steps = json.loads(capsys.readouterr().out)["batch"]["steps"]
    assert len(read_lines(run(config) / "metrics.jsonl")) == steps
    assert "held-out problems right" in capsys.readouterr().out


@pytest.mark.parametrize(("threshold", "message"), [(0.5, "a wrong answer is kept"), (3, "a right answer is not kept")])
def test_check_finds_a_threshold_that_keeps_the_wrong_completions(keys, tmp_path, capsys, threshold, message):
    config = keys(
        "rejection", reward_funcs=["correctness_reward_func", "strict_format_reward_func"], min_reward=threshold
    )
    (file := tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit):
        main(["check", "--config", str(file)])
    assert f"{message}. Set it above 0.5, and at most 2.5." in capsys.readouterr().out


def test_a_run_keeps_hold_of_what_it_started_from(keys, tiny_model, tmp_path):
    first = keys("sft", load_in_4bit=True, output_dir=str(tmp_path / "first"))
    second = keys("sft", model_name=str(run(first)))
    assert load_config(**second).load_in_4bit
    assert (
        with_weights(load_config(**keys("sft", model_name="another")), first["output_dir"], "-").model_name
        == tiny_model
    )
    run(second)
    run(first | {"max_steps": 3})
    with pytest.raises(InputError, match="that it began from have been trained again"):
        run(second | {"max_steps": 3})
    (kept := tmp_path / "run/kept.jsonl").write_text('{"prompt": "Q", "completion": "A reply."}')
    with pytest.raises(InputError, match="--overwrite would delete train_data_path"):
        run(keys("sft", train_data_path=str(kept), overwrite=True))
