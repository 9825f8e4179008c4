"""Families of models, and vLLM, under Unsloth's GPU code on a simulated GPU."""

import json
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from grpokit.cli.main import main
from tests.images.tiny_vision import save_vision_model, write_pictured
from tests.recipes.keys import write_rows
from tests.stack.shared_vllm import BROKEN
from tests.stack.test_unsloth_gpu import launch
from tests.tiny import WRAPPERS, make_tokenizer, read_lines, save_model, saved_weights, settings

pytestmark = pytest.mark.slow  # over three minutes, in Triton's interpreter
ENGINES = {"qwen2": "native", "qwen3": "native", "qwen3_moe": "native"}
ENGINES |= {"gemma3_with_vision": "hf", "qwen3_5": "hf", "gpt_oss": "hf"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    rows = write_rows(folder / "rows.jsonl", [{"question": f"{n}?", "answer": n} for n in range(4)])

    def keys(name, architecture, **more):
        model = save_model(folder / f"{architecture}-model", architecture, vocab_size=400)  # Qwen2 adds a token
        make_tokenizer(chat_template="{{ bos_token }}{{ messages[-1].content }}").save_pretrained(model)
        short = {"max_steps": 1, "max_completion_length": 3, "gradient_accumulation_steps": 1}
        return settings(model, folder, train_data_path=rows, output_dir=str(folder / name), **short | more)

    pictured = write_pictured(tmp_path_factory.mktemp("pictures"), 2)
    dpo = {"recipe": "dpo", "pair_source": "rollouts", "max_steps": 2, "eval_data_path": rows, "eval_steps": 1}
    configs = [  # Unsloth goes back to its own Llama code only in a new process, so those come first
        keys("dpo", "llama", **dpo, ignore_checks="overlap", simulate=4096),
        keys("short", "llama", simulate=256, use_vllm=True),
        keys("broken", "llama", simulate=BROKEN),
        *(keys(name, name, **{"simulate": 4096} if name == "gpt_oss" else {}) for name in ENGINES),
        keys("images", "llama")
        | {"model_name": save_vision_model(folder / "vlm", "qwen2_5_vl"), "train_data_path": pictured},
        keys("images-short", "llama", simulate=256, use_vllm=True)
        | {"model_name": str(folder / "vlm"), "train_data_path": pictured},
        keys("experts", "qwen3_moe", use_vllm=True, load_in_4bit=True, simulate=4096),
        keys("demanded", "gpt_oss", use_vllm=True, simulate=4096),
    ]
    (folder / "log").write_text(launch([sys.executable], configs, folder))
    return folder


def seen(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ENGINES)
def test_it_trains_and_its_export_is_the_trained_model(folder, name, tmp_path):
    run = folder / name
    assert json.loads((run / "run.json").read_text())["chosen"]["rollout_engine"] == ENGINES[name]
    (metrics,) = read_lines(run / "metrics.jsonl")
    assert (metrics["sampling/sampling_logp_difference/mean"] < 0.01, "aux_loss" in metrics) == (True, False)
    assert all(value.any() and "vision" not in key for key, value in saved_weights(run).items())

    main(["export", str(run), "--out", str(tmp_path), "--problems", "1"])
    base = (AutoModelForImageTextToText if name in WRAPPERS else AutoModelForCausalLM).from_pretrained(f"{run}-model")
    ids = torch.arange(5, 35)[None]
    untrained, trained = base(ids).logits, PeftModel.from_pretrained(base, run / "adapter")(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    assert (merged - trained).abs().max() < 1e-3 < (untrained - trained).abs().max()


def test_vllm_gets_the_trained_adapter_alone_once_for_each_version_and_sleeps_in_between(folder):
    calls = seen(folder, "dpo")["vllm_calls"]
    asked = [call for call in calls if isinstance(call, dict)]
    assert all(call["tensors"] == sorted(saved_weights(folder / "dpo")) for call in asked)
    # Each version has a validation score, and the first two a rollout. The first and last have two held-out scores.
    assert [call["adapter"] - asked[0]["adapter"] for call in asked] == [0, 0, 0, 0, 1, 1, 2, 2, 2]
    assert all(calls[n - 1] == "wake" and calls[n + 1] == "sleep" for n, call in enumerate(calls) if call in asked)
    assert seen(folder, "dpo")["standby"] == "1"
    assert not list(folder.glob("*lora*"))


def test_vllm_is_told_the_end_tokens_that_only_the_generation_config_names(folder):
    assert {tuple(call["ends"]) for call in seen(folder, "dpo")["vllm_calls"] if "ends" in call} == {
        (2, *range(100, 130))
    }


def test_its_vision_loader_trains_on_pictures(folder):
    (metrics,) = read_lines(folder / "images/metrics.jsonl")
    assert metrics["sampling/sampling_logp_difference/mean"] < 0.01
    assert all(value.any() and "visual" not in key for key, value in saved_weights(folder / "images").items())


def test_a_limit_past_the_models_context_does_not_rescale_its_positions(folder):
    """DPO's default is 4,096 tokens, and the tiny Llama has 2,048."""
    assert "RoPE scaling" not in (folder / "log").read_text()


def test_a_context_that_unsloth_has_shortened_is_refused(folder):
    assert "room for 256 tokens a sequence, and needs 515" in seen(folder, "short")["refusal"]


def test_the_model_loads_again_without_a_vllm_that_does_not_start(folder):
    assert "vLLM fails here (RuntimeError: No available memory" in (folder / "log").read_text()
    assert json.loads((folder / "broken/run.json").read_text())["chosen"]["rollout_engine"] == "native"


def test_a_model_that_unsloth_cannot_run_in_vllm_goes_without_unless_vllm_is_demanded(folder):
    assert "cannot run gpt_oss models in vLLM, so auto leaves it out" in (folder / "log").read_text()
    assert "cannot run gpt_oss models in vLLM. To train without" in seen(folder, "demanded")["refusal"]
    assert "cannot run a 4-bit mixture of experts" in seen(folder, "experts")["refusal"]


def test_its_vision_loader_takes_our_adapter_beside_vllm(folder):
    """The run gets as far as starting the engine, whose stand-in knows no images."""
    assert "room for 256 tokens a sequence" in seen(folder, "images-short")["refusal"]
