"""Unsloth for real, on a CPU. It patches other libraries on import, so every run gets its own process."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import processes
from tests.recipes.keys import recipe_keys
from tests.tiny import ROOT, TWO_RANKS, read_lines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(script, folder, config, ranks=1):
    folder.mkdir(exist_ok=True)
    (folder / "c.yaml").write_text(yaml.safe_dump(config | {"output_dir": "run"}))
    command = [*(TWO_RANKS if ranks == 2 else [sys.executable]), ROOT / script, "--config", "c.yaml"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_on_transformers(folder, config, ranks=1):
    folder.mkdir()
    keys = config | {"output_dir": folder / "run", "backend": "transformers"}
    processes.finished(processes.train, keys, log=folder / "log", ranks=ranks)


def adapter(folder):
    return load_file(folder / "run/adapter/adapter_model.safetensors")


def test_a_4bit_model_trains_on_gsm8k_under_torchrun_and_plain_peft_loads_the_adapter(shared, tmp_path):
    config = {
        "model_name": SMOL,
        "load_in_4bit": True,
        "dtype": "float32",
        "gradient_checkpointing": True,
        "train_data_path": str(shared / "data/gsm8k/train.jsonl"),
        "reward_funcs": ["correctness_reward_func", f"{ROOT}/tests/toy_rewards.py:checksum"],
        "num_generations": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "max_completion_length": 24,
        "max_steps": 2,
        "warm_start": False,
        "validation_rows": 0,
    }
    done = run("train_grpo.py", tmp_path, config, ranks=2)
    assert "backend unsloth, dtype float32, a 4-bit base and rollout_engine native" in done.stderr
    assert not done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.yaml", "run"]
    assert all(
        row["sampling/sampling_logp_difference/mean"] < 0.02 for row in read_lines(tmp_path / "run/metrics.jsonl")
    )
    assert all(value.dtype == torch.float32 and value.any() for value in adapter(tmp_path).values())
    assert json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == SMOL
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(SMOL), tmp_path / "run/adapter")
    assert all(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)


def test_a_config_means_the_same_on_both_backends(keys, tmp_path):
    config = keys(load_in_4bit=True, beta=0.1, loss_type="dr_grpo", num_iterations=2, max_steps=4, optim="sgd")
    run("train_grpo.py", tmp_path / "unsloth", config | {"backend": "unsloth"})
    run_on_transformers(tmp_path / "transformers", config)
    assert all(value.any() for value in adapter(tmp_path / "unsloth").values())
    torch.testing.assert_close(adapter(tmp_path / "unsloth"), adapter(tmp_path / "transformers"), atol=1e-6, rtol=1e-4)


def test_unsloth_still_needs_our_workarounds():
    """When this fails, look at `back_to_training` in grpokit/upstream/workarounds.py."""
    models = Path(find_spec("unsloth").origin).parent / "models"
    assert "FastLlamaModel.for_inference(self)" in (models / "llama.py").read_text()


@pytest.mark.slow
def test_the_other_recipes_learn_the_same_on_both_backends(tiny_model, tmp_path):
    """In one process, on Unsloth's CPU backend with a 4-bit base."""
    plain = {"load_in_4bit": True, "optim": "sgd", "gradient_checkpointing": True}
    configs = {name: recipe_keys(name, tiny_model, tmp_path, **plain) for name in ("sft", "dpo", "ppo")}
    runs = [keys | {"backend": "unsloth", "output_dir": f"{name}/run"} for name, keys in configs.items()]
    command = [sys.executable, "-m", "tests.stack.other_recipes", json.dumps(runs)]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.stderr.count("with backend unsloth") == 3, done.stdout + done.stderr
    for name, keys in configs.items():
        run_on_transformers(plain_folder := tmp_path / f"plain-{name}", keys)
        torch.testing.assert_close(adapter(tmp_path / name), adapter(plain_folder), atol=1e-6, rtol=1e-4)
