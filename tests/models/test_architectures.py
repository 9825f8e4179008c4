"""Each family that users bring, as a tiny random model, from training to its export."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from trl import SFTConfig

from conf_train import load_config
from grpokit.cli.main import main
from grpokit.config.key_groups import DEFAULT_TARGET_MODULES
from grpokit.models import adapters
from grpokit.models.deferred import load_deferred, read_whole
from grpokit.models.weights import checkpoint_weights
from grpokit.training.arguments import training_arguments
from tests.tiny import ROOT, assert_same_weights, make_model, read_lines, save_model, saved_weights
from train_grpo import ModelTrainer

FAMILIES = {
    "Llama": "llama",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3-MoE": "qwen3_moe",
    "Qwen3.5": "qwen3_5",
    "Gemma 3": "gemma3_with_vision",
    "gpt-oss": "gpt_oss",
    "Phi-3 and Phi-4": "phi3",
}
IDS = torch.arange(5, 35)[None]


def load(keys, model, **overrides):
    return ModelTrainer(load_config(**keys(model_name=model, **overrides))).load_model()[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_resumes_evaluates_and_exports_as_the_manual_says(family, train, tmp_path):
    model = save_model(tmp_path / "model", FAMILIES[family])
    keys = {"model_name": model, "lr_scheduler_type": "constant", "eval_fraction": 0.02, "max_completion_length": 6}
    train(**keys, max_steps=1)
    assert_same_weights(run := train(**keys), train(**keys, output_dir=tmp_path / "unbroken"))
    assert all(value.any() for value in saved_weights(run).values())
    for row in read_lines(run / "metrics.jsonl"):
        assert (row["sampling/sampling_logp_difference/mean"] < 1e-3, "aux_loss" in row) == (True, False)

    chosen = json.loads((run / "run.json").read_text())["chosen"]
    layout = "packed" if chosen["token_budget"] else "padded"
    assert f"| {family} | `{chosen['rollout_engine']}` | {layout} |" in (ROOT / "docs/models.md").read_text()

    main(["eval", "--config", str(run / "config.yaml"), "--adapter", str(run), "--out", str(tmp_path / "scores.json")])
    scored, after = (
        json.loads(file.read_text())["problems"] for file in (tmp_path / "scores.json", run / "eval_after.json")
    )
    assert scored == after

    main(["export", str(run), "--out", str(tmp_path / "merged"), "--problems", "2"])
    base, merged = (AutoModelForCausalLM.from_pretrained(folder) for folder in (model, tmp_path / "merged"))
    untrained, trained = base(IDS).logits, PeftModel.from_pretrained(base, run / "adapter")(IDS).logits
    assert (merged(IDS).logits - trained).abs().max() < 1e-3 < (untrained - trained).abs().max()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "qwen3_5", "gemma3_with_vision", "gpt_oss"])
def test_vllm_gets_the_weights_under_the_names_of_the_models_files(architecture, keys, tmp_path):
    model = save_model(tmp_path / "model", architecture)
    sent, saved = (
        dict(checkpoint_weights(load(keys, model, full_finetuning=True))),
        load_file(tmp_path / "model/model.safetensors"),
    )
    assert [name for name in saved.keys() - sent.keys() if "visual" not in name] == []
    torch.testing.assert_close(sent, {name: saved[name] for name in sent}, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_5"])
def test_a_model_that_is_read_in_parts_has_the_same_name_and_sends_the_same_weights(architecture, keys, tmp_path):
    model = save_model(tmp_path / "model", architecture)
    deferred = load_deferred(load_config(**keys(model_name=model)), torch.float32)
    read_whole(deferred)
    assert deferred.name_or_path == deferred.config.name_or_path == str(model)
    sent = dict(checkpoint_weights(deferred))
    for parameter in deferred.parameters():
        parameter.data.zero_()  # what was sent outlives the model's own memory, which FSDP2 frees
    torch.testing.assert_close(sent, dict(checkpoint_weights(load(keys, model, full_finetuning=True))), rtol=0, atol=0)


def test_an_adapter_on_the_experts_as_unsloth_makes_it_loads(tmp_path):
    options = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"], "init_lora_weights": False}
    trained = get_peft_model(make_model("qwen3_moe"), LoraConfig(**options, task_type="CAUSAL_LM")).eval()
    trained.save_pretrained(tmp_path)
    loaded = adapters.with_saved_adapter(make_model("qwen3_moe"), tmp_path)
    torch.testing.assert_close(loaded(IDS).logits, trained(IDS).logits)


def test_float16_is_not_used_for_a_model_that_unsloth_keeps_out_of_it(keys, monkeypatch):
    config = load_config(**keys())
    plan = replace(ModelTrainer(config).plan, dtype="float16")
    asked = [training_arguments(SFTConfig, config, plan).fp16]
    monkeypatch.setenv("UNSLOTH_FORCE_FLOAT32", "1")
    assert [*asked, training_arguments(SFTConfig, config, plan).fp16] == [True, False]


def test_default_targets_take_in_linear_attention_and_leave_out_a_vision_tower(keys, tmp_path):
    hybrid, with_images = (
        [name for name, _ in load(keys, save_model(tmp_path / kind, kind)).named_parameters() if "lora_A" in name]
        for kind in ("qwen3_5", "gemma3_with_vision")
    )
    assert any("linear_attn.in_proj_qkv" in name for name in hybrid)
    assert (len(with_images), all("language_model" in name for name in with_images)) == (14, True)


def test_a_run_that_began_with_other_default_targets_goes_on_with_them(train, tmp_path, monkeypatch):
    keys = {"model_name": save_model(tmp_path / "model", "gemma3_with_vision")}

    def with_the_tower(model, wanted):
        return [path for path, _ in model.named_modules() if adapters.is_target(path, DEFAULT_TARGET_MODULES)]

    with monkeypatch.context() as patch:
        patch.setattr(adapters, "_language_targets", with_the_tower)
        train(**keys, max_steps=1)
    run = train(**keys)
    assert any("vision_tower" in name for name in saved_weights(run))
    main(["export", str(run), "--out", str(tmp_path / "merged"), "--problems", "1"])


def test_an_adapter_of_the_wrapper_class_applies_to_the_text_model(keys, train, tmp_path):
    """Unsloth trains Qwen3.5's wrapper, and names its targets by a pattern."""
    model = save_model(tmp_path / "model", "qwen3_5")
    lora = LoraConfig(r=4, target_modules=r".*language_model.*\.(q|up)_proj", init_lora_weights=False)
    wrapper = get_peft_model(AutoModelForImageTextToText.from_pretrained(model), lora)
    shutil.rmtree((run := train(model_name=model, max_steps=1)) / "adapter")
    wrapper.save_pretrained(run / "adapter")
    main(["export", str(run), "--out", str(tmp_path / "merged"), "--problems", "1"])
    for loaded in (load(keys, model, init_adapter=str(run)), AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(loaded(IDS).logits, wrapper(IDS).logits, atol=1e-3, rtol=0)


def test_a_pattern_chooses_the_targets_in_check_and_in_training(keys, train, refusal, tmp_path, capsys):
    config = keys(lora_target_modules=r".*layers\.1\..*\.[qv]{1,2}_proj", reward_funcs=["correctness_reward_func"])
    run = train(**config)
    assert len(saved_weights(run)) == 4
    described = run / "adapter/adapter_config.json"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"target_modules": ".*1.*[qv]_proj"}))
    for start in ({}, {"init_adapter": str(run)}):
        (file := tmp_path / "c.yaml").write_text(
            yaml.safe_dump(config | start | {"output_dir": str(tmp_path / "next")})
        )
        capsys.readouterr()
        main(["check", "--config", str(file), "--json"])
        assert json.loads(capsys.readouterr().out)["model"]["trainable_parameters"] == 4 * (64 + 64 + 64 + 32)
    assert "matches no layer" in refusal(train, lora_target_modules="(q", overwrite=True)
