"""Prove the GPU paths on this machine: each trains SmolLM2-135M for two steps, and is then continued for a third."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from conf_train import Config
from grpokit.config.reading import recipe_classes
from tests.tiny import ROOT, read_lines, saved_weights

PATHS = {  # the number of GPUs, and the keys
    "transformers": (1, {}),
    "transformers, vLLM": (1, {"rollout_engine": "vllm"}),
    "Unsloth, 4-bit": (1, {"backend": "unsloth", "load_in_4bit": True, "rollout_engine": "auto", "use_vllm": False}),
    "Unsloth, 4-bit, vLLM": (1, {"backend": "unsloth", "load_in_4bit": True, "rollout_engine": "vllm"}),
    "SFT, Unsloth, 4-bit": (1, {"recipe": "sft", "backend": "unsloth", "load_in_4bit": True, "rollout_engine": "auto"}),
    "DPO, 8-bit": (1, {"recipe": "dpo", "pair_source": "rollouts", "load_in_8bit": True, "rollout_engine": "auto"}),
    "PPO, Unsloth, vLLM": (1, {"recipe": "ppo", "backend": "unsloth", "rollout_engine": "vllm"}),
    "distillation": (1, {"recipe": "distill", "teacher_model_name": "HuggingFaceTB/SmolLM2-360M-Instruct"}),
    "two GPUs, Unsloth, 4-bit, vLLM": (2, {"backend": "unsloth", "load_in_4bit": True, "rollout_engine": "vllm"}),
    "two GPUs, FSDP2": (2, {"sharding": "fsdp2"}),
    "two GPUs, ZeRO-3": (2, {"sharding": "zero3"}),
}
PACKAGES = {"unsloth": "unsloth", "vllm": "vllm", "zero3": "deepspeed"}
KEYS = {
    "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "backend": "transformers",
    "rollout_engine": "native",
    "train_data_path": ROOT / "data/train.jsonl",
    "reward_funcs": f"{ROOT}/tests/toy_rewards.py:checksum",
    "gpu_memory_utilization": 0.3,
    "gradient_accumulation_steps": 1,
    "max_completion_length": 16,
    "learning_rate": 1e-3,  # so high that stale weights would show as a gap
    "warmup_ratio": 0,
}


def attempt(ranks, keys, run):
    """What went wrong, or None, and the largest gap between the sampler and the trainer."""
    known = recipe_classes(Config)[keys.get("recipe", "grpo")].model_fields
    flags = [f"--{key}={value}" for key, value in (KEYS | keys | {"output_dir": run}).items() if key in known]
    for steps in (2, 3):
        command = [sys.executable, "-m", "grpokit", "train", *flags, f"--max_steps={steps}"]
        done = subprocess.run([*command, *["--nproc=2"] * (ranks > 1)], cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            print(done.stderr[-3000:], file=sys.stderr)
            return f"exit status {done.returncode}", None
    metrics = read_lines(run / "metrics.jsonl")
    gap = max(row.get("sampling/sampling_logp_difference/mean") or 0 for row in metrics) or None
    faults = {
        "the steps are not 1, 2, 3": [row["step"] for row in metrics] != [1, 2, 3],
        "the adapter did not train": not all(w.any() and w.isfinite().all() for w in saved_weights(run).values()),
        "the sampler's gap is above 0.1": (gap or 0) > 0.1,
        "it ran on other ranks": json.loads((run / "run.json").read_text())["ranks"] != ranks,
    }
    return next(filter(faults.get, faults), None), gap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", metavar="PATH", help=f"default: all of {list(PATHS)}")
    parser.add_argument("--cpu", action="store_true", help="let CPU ranks stand in, to try this script")
    options, results = parser.parse_args(), []
    print("| path | result | sampler's gap | seconds |\n|---|---|---|---|")
    for name in options.paths or PATHS:
        (ranks, keys), started, gap = PATHS[name], time.perf_counter(), None
        missing = [package for value, package in PACKAGES.items() if value in keys.values() and not find_spec(package)]
        if torch.cuda.device_count() < ranks and not options.cpu:
            result = f"skipped: this machine has {torch.cuda.device_count()} GPUs"
        elif missing:
            result = f"skipped: {missing[0]} is not installed"
        else:
            with tempfile.TemporaryDirectory() as folder:
                fault, gap = attempt(ranks, keys, Path(folder))
            result = f"FAILED: {fault}" if fault else "passed" + " on a CPU" * options.cpu
            results.append(fault)
        print(
            f"| {name} | {result} | {f'{gap:.2g}' if gap else ''} | {time.perf_counter() - started:.0f} |", flush=True
        )
    sys.exit(any(results) if results else "Nothing ran, so nothing is proven.")


if __name__ == "__main__":
    main()
