"""The recipe from end to end, on tiny models."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import train_grpo
from conf_train import load_config
from grpokit import RunError
from tests.tiny import ROOT, assert_same_weights, read_lines, save_model
from train_grpo import ModelTrainer

TOYS = ROOT / "tests/toy_rewards.py"


def adapter(run):
    return load_file(run / "adapter/adapter_model.safetensors")


def test_a_run_learns_and_fills_its_folder(train, capsys):
    run = train(
        reward_funcs=[f"{TOYS}:high_tokens"],
        max_steps=24,
        num_generations=32,
        per_device_train_batch_size=32,
        max_completion_length=2,
        eval_fraction=0.05,
        eval_split="shuffle",
        save_steps=10,
        validation_rows=None,
    )
    output = capsys.readouterr()
    names = "adapter checkpoint-20 checkpoint-24 config.yaml eval_after.json eval_before.json "
    names += "metrics.jsonl report.html run.json samples.jsonl split.json untouched validation.jsonl"
    assert sorted(path.name for path in run.glob("[!.]*")) == names.split()

    metrics = read_lines(run / "metrics.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, 25))
    assert all(row["step_time"] > row["time/rollout"] > 0 and row["completions/mean_length"] >= 1 for row in metrics)
    assert sum(row["reward"] for row in metrics[-5:]) / 5 > sum(row["reward"] for row in metrics[:5]) / 5 + 0.3

    assert metrics[0]["all_wrong_signal_rate"] == metrics[0]["signal_rate"] == 1

    samples = read_lines(run / "samples.jsonl")
    assert len(samples) == 24 * 64
    assert sum(sample["rewards"]["high_tokens"] for sample in samples[:64]) / 64 == pytest.approx(metrics[0]["reward"])
    before, after = (json.loads((run / f"eval_{when}.json").read_text()) for when in ("before", "after"))
    assert (before["n"], before["format_rate"], len(after["problems"])) == (10, 0, 10)
    assert not {p["question"] for p in after["problems"]} & {s["prompt"][-1]["content"] for s in samples}
    assert before["problems"][0]["completion"] != after["problems"][0]["completion"]

    record = json.loads((run / "run.json").read_text())
    assert (record["format_version"], record["state"], record["chosen"]["rollout_engine"]) == (3, "finished", "native")
    assert "No better than guessing: the model now gets 0.0%" in output.out
    assert record["verdict"] == "no_better_than_guessing"
    assert re.search(r"step 24/24 .* left  reward .* accuracy .* format ", output.err)
    assert "Sample at step 1," in output.err
    assert "\x1b" not in output.err


def test_the_stored_config_reproduces_the_run(train, tmp_path):
    first = train(num_generations=6, per_device_train_batch_size=1, gradient_accumulation_steps=1)
    assert yaml.safe_load((first / "config.yaml").read_text())["gradient_accumulation_steps"] == 6
    train_grpo.main(load_config(first / "config.yaml", output_dir=tmp_path / "again"))
    torch.testing.assert_close(adapter(first), adapter(tmp_path / "again"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        {"rollout_engine": "hf", "top_k": 50},
        {"load_in_4bit": True, "gradient_checkpointing": True},
        {"dtype": "bfloat16"},
        {"lora_dropout": 0.1, "num_iterations": 2, "loss_type": "cispo"},
        {"trl_options": {"repetition_penalty": 1.2}},
    ],
    ids=str,
)
def test_variants_train_a_float32_adapter(train, overrides, capsys):
    weights = adapter(train(**overrides))
    said = capsys.readouterr().err
    assert ("not the CPU kernels, because the dtype is not float32" in said) == ("dtype" in overrides)
    assert ("no gap is logged or corrected" in said) == ("lora_dropout" in overrides)
    assert all(value.dtype == torch.float32 and value.isfinite().all() and value.any() for value in weights.values())


def test_a_model_with_other_layer_names_and_a_short_context(train, tmp_path, capsys):
    run = train(model_name=save_model(tmp_path / "gpt2", "gpt2", n_positions=84), ignore_checks="all")
    errors = capsys.readouterr().err
    assert "these are used: c_attn, c_fc, c_proj" in errors
    assert re.search(r"Leaving out \d+ of 200 training prompts longer than 72 tokens", errors)
    assert read_lines(run / "metrics.jsonl")[-1]["sampling/sampling_logp_difference/mean"] < 1e-4  # so dropout is off


def test_a_models_functional_dropout_is_off_too(keys, tmp_path):
    folder = save_model(tmp_path / "llama", attention_dropout=0.5)
    model, ids = ModelTrainer(load_config(**keys(model_name=folder))).load_model()[0], torch.arange(20)[None]
    assert torch.equal(model.train()(ids).logits, model.eval()(ids).logits)


def test_the_keys_reach_the_trainer(keys):
    wanted = {
        "adam_beta1": 0.5,
        "adam_beta2": 0.6,
        "weight_decay": 0.3,
        "max_grad_norm": 0.2,
        "temperature": 0.7,
        "beta": 0.1,
    }
    recipe = ModelTrainer(
        load_config(**keys(**wanted, warmup_ratio=0.25, lora_alpha=7, trl_options={"adam_epsilon": 1e-5}))
    )
    args = recipe.trl_config()
    assert {key: getattr(args, key) for key in wanted} == wanted
    assert (args.get_warmup_steps(40), args.adam_epsilon) == (10, 1e-5)
    lora = recipe.load_model()[0].peft_config["default"]
    assert (lora.r, lora.lora_alpha, len(lora.target_modules)) == (4, 7, 7)


def test_before_training_the_model_is_the_pretrained_one(keys, tiny_model):
    model, _ = ModelTrainer(load_config(**keys())).load_model()
    ids = torch.arange(20)[None]
    assert torch.equal(model(ids).logits, AutoModelForCausalLM.from_pretrained(tiny_model)(ids).logits)


def test_a_run_starts_from_an_adapter_with_no_kl(train, keys, tmp_path):
    first = train()
    overrides = {"init_adapter": str(first), "output_dir": tmp_path / "second", "beta": 0.1, "lora_rank": 8}
    model, _ = ModelTrainer(load_config(**keys(**overrides))).load_model()
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_B"
    assert torch.equal(model.get_parameter(f"{name}.default.weight"), adapter(first)[f"{name}.weight"])
    second = train(**overrides)
    kl = [row["kl"] for row in read_lines(second / "metrics.jsonl")]
    assert abs(kl[0]) < 1e-7 < kl[1]
    assert not (second / "adapter/ref").exists()


def test_a_reward_gets_its_columns_and_options_and_tokens_are_suppressed(train, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import json\n"
        "def spy(prompts, completions, completion_ids, operation, answer, log, **kwargs):\n"
        "    open(log, 'w').write(json.dumps([prompts[0], completions[0], operation[0], answer[0], completion_ids]))\n"
        "    return [1.0] * len(prompts)\n"
    )
    run = train(
        reward_funcs=[f"{tmp_path}/mine.py:spy", f"{TOYS}:checksum"],
        reward_weights=[3, 0],
        reward_options={"spy": {"log": str(tmp_path / "log")}},
        suppress_tokens=list(range(200, 384)),
    )
    prompt, completion, operation, answer, ids = json.loads((tmp_path / "log").read_text())
    assert (prompt[0]["content"], completion[0]["role"]) == ("Count.", "assistant")
    assert operation in ("add", "subtract", "multiply", "divide")
    assert answer.isdigit()
    assert max(map(max, ids)) < 200
    assert read_lines(run / "metrics.jsonl")[-1]["reward"] == 3


def test_a_programs_own_data_set_with_plain_string_prompts(keys):
    from datasets import Dataset

    recipe = ModelTrainer(load_config(**keys(reward_funcs=["correctness_reward_func", f"{TOYS}:checksum"])))
    recipe.train(*recipe.load_model(), Dataset.from_dict({"prompt": ["One?", "T"] * 2, "answer": [1, 2] * 2}))
    assert {sample["prompt"] for sample in read_lines(Path(recipe.config.output_dir) / "samples.jsonl")} == {
        "One?",
        "T",
    }


def test_alarms_sound_once(train, capsys):
    train(
        reward_funcs=[f"{TOYS}:constant"],
        max_steps=5,
        gradient_accumulation_steps=8,
        suppress_tokens=[2, *range(100, 130)],
    )
    errors = capsys.readouterr().err
    assert errors.count("No group has had a learning signal") == errors.count("Raise max_completion_length") == 1
    assert errors.count("will end with no verdict") == 1


def test_a_gradient_that_is_not_finite_is_never_applied(keys):
    recipe = ModelTrainer(load_config(**keys()))
    model, tokenizer = recipe.load_model()
    weight = next(parameter for parameter in model.parameters() if parameter.requires_grad)
    weight.register_hook(lambda grad: grad * math.nan)
    with pytest.raises(RunError, match="step 1"):
        recipe.train(model, tokenizer, recipe.load_data(recipe.config.train_data_path))
    assert weight.isfinite().all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train_data_path": "missing.jsonl"}, "missing.jsonl: no such file"),
        ({"eval_data_path": "data/missing"}, "data/missing: no such file"),
        ({"model_name": "HuggingFaceTB/no-such-model"}, "cannot load HuggingFaceTB/no-such-model"),
        ({"model_name": "./no/such/folder"}, "there is no such folder"),
        ({"init_adapter": "nowhere"}, "nowhere holds no adapter_model.safetensors"),
        ({"reward_funcs": ["corectness_reward_func"]}, "Did you mean correctness_reward_func?"),
        ({"lora_target_modules": ["qproj"]}, "Did you mean q_proj?"),
        ({"trl_options": {"adam_eps": 1}}, "Did you mean adam_epsilon?"),
        ({"optim": "adamw_torc"}, "Did you mean adamw_torch?"),
        ({"report_to": "wandbb"}, "report_to: wandbb is not available"),
        ({"max_prompt_length": 5}, "200 prompts are longer than 5 tokens"),
        ({"gradient_accumulation_steps": 999}, "One step takes 999 prompts"),
        ({"output_dir": str(ROOT / "LICENSE/run")}, "not a folder that can be written to"),
    ],
    ids=str,
)
def test_bad_input_gives_one_message_and_status_2(train, refusal, overrides, message):
    assert message in refusal(train, **overrides)


def test_pickled_weights_need_an_opt_in(train, refusal, tmp_path):
    folder = Path(save_model(tmp_path / "pickled"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "set trust_remote_code: true" in refusal(train, model_name=folder)
    assert adapter(train(model_name=folder, trust_remote_code=True))


def test_lions_first_step_moves_each_weight_by_the_learning_rate(train):
    moved = torch.cat(
        [value.flatten() for name, value in adapter(train(optim="lion", max_steps=1)).items() if "B" in name]
    )
    assert moved.abs().unique().tolist() == pytest.approx([0.01])


def test_full_finetuning_resumes_and_saves_a_whole_model(train, tiny_model, tmp_path):
    keys = {"full_finetuning": True, "beta": 0.1, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    train(**keys, max_steps=1)
    run = train(**keys)
    assert_same_weights(run, train(**keys, output_dir=tmp_path / "unbroken"))
    kl = [row["kl"] for row in read_lines(run / "metrics.jsonl")]
    assert abs(kl[0]) < 1e-7 < kl[1]
    trained, base = (AutoModelForCausalLM.from_pretrained(folder) for folder in (run / "adapter", tiny_model))
    assert not any(map(torch.equal, trained.parameters(), base.parameters()))


def test_full_finetuning_in_mixed_precision_logs_its_last_step_and_its_time_for_each_step(train):
    run = train(
        full_finetuning=True, dtype="bfloat16", learning_rate=1e-4, num_iterations=2, max_steps=3, logging_steps=2
    )
    metrics = read_lines(run / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [2, 3]
    assert all(row["step_time"] > row["time/rollout"] + row["time/update"] for row in metrics)
