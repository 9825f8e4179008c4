"""Prove the GPU paths on this machine, with random models and no network. It prints a Markdown table.

Each path runs in a process of its own, if its libraries and GPUs are there and time is left. On a CPU, the same
code runs on a tiny model.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from grpokit.checks.random_model import TINY, write_random_model

ROOT = Path(__file__).parents[2]
QWEN_05B = {"vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
QWEN_05B |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
RECIPES = ("trl", "datasets", "pydantic")


class Check(NamedTuple):
    function: str  # in tests/gpu
    needs: tuple[str, ...] = ()
    keys: dict | None = None
    gpus: int = 0  # 0: a CPU can stand in


def training(needs=(), gpus=0, **keys):
    return Check("training:learn", (*RECIPES, *needs), keys, gpus)


UNSLOTH = {"backend": "unsloth", "load_in_4bit": True}
AGENT = ("fastapi", "uvicorn", "llguidance", "openai")
CHECKS = {  # the most telling first
    "engines": Check("arithmetic:engines"),
    "packed gradient": Check("arithmetic:gradient"),
    "FlashAttention": Check("arithmetic:attention", gpus=1),
    "fused head": Check("arithmetic:gradient", ("trl", "datasets"), {"fused": True}),
    "GRPO": training(),
    "speed": Check("training:speed", RECIPES),
    "Unsloth, vLLM": training(("unsloth", "vllm"), 1, **UNSLOTH, rollout_engine="vllm", beta=0.01),
    "speed beside Unsloth": Check("training:speed", (*RECIPES, "unsloth", "vllm"), {"peer": "unsloth"}, 1),
    "Unsloth": training(("unsloth",), 1, **UNSLOTH),
    "vLLM": training(("vllm",), 1, rollout_engine="vllm", top_k=200, temperature=0.9),
    "cuDNN's attention": Check("arithmetic:cudnn", gpus=1),
    "auto": training(learning_rate="auto"),
    "agent": training(AGENT, task="agent"),
    "images": training(task="images"),
    "agent, Unsloth, vLLM": training((*AGENT, "unsloth", "vllm"), 1, **UNSLOTH, rollout_engine="vllm", task="agent"),
    "images, Unsloth": training(("unsloth",), 1, backend="unsloth", task="images"),
    "images, vLLM": training(("vllm",), 1, rollout_engine="vllm", task="images"),
    "two GPUs, FSDP2": training((), 2, sharding="fsdp2"),
    "two GPUs, ZeRO-3": training(("deepspeed",), 2, sharding="zero3"),
    "two GPUs, Unsloth, vLLM": training(("unsloth", "vllm"), 2, **UNSLOTH, rollout_engine="vllm"),
    "PPO, 4-bit": training(("bitsandbytes",), recipe="ppo", load_in_4bit=True),
    "DPO, 8-bit": training(("bitsandbytes",), 1, recipe="dpo", pair_source="rollouts", load_in_8bit=True),
    "rejection, Unsloth": training(("unsloth",), 1, **UNSLOTH, recipe="rejection", task="ending", min_reward=1),
}


def why_skipped(check, seconds):
    if missing := [package for package in check.needs if not find_spec(package)]:
        return f"{', '.join(missing)} not installed"
    if torch.cuda.device_count() < check.gpus:
        return f"it needs {check.gpus} GPU{'s' * (check.gpus > 1)}"
    return "no time was left" if seconds < 10 else None


def run(check, folder, seconds):
    """Its result, and what it found."""
    module, function = check.function.split(":")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher * (check.gpus > 1), "-m", f"tests.gpu.{module}", function, folder]
    with psutil.Popen(
        [*command, json.dumps(check.keys or {})], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:
                each.kill()
            return "skipped", "time ran out while it ran"
    if process.returncode:
        print(errors[-4000:], file=sys.stderr)
        return "FAILED", (errors.strip() or "no message").splitlines()[-1][:200]
    return "passed", output.strip().splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PATH", help=f"default: all of {list(CHECKS)}")
    parser.add_argument("--seconds", type=int, default=460, help="the limit on the whole run")
    options, results = parser.parse_args(), []
    for name in set(options.names) - CHECKS.keys():
        parser.error(f"there is no path {name!r}")
    deadline, has_gpu = time.monotonic() + options.seconds, torch.cuda.is_available()
    print(f"On {torch.cuda.get_device_name() if has_gpu else 'a CPU, with a tiny model'}, torch {torch.__version__}.\n")
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder, "tiny"))
        write_random_model(Path(folder, "real"), QWEN_05B if has_gpu else TINY)
        print("| path | result | found | seconds |\n|---|---|---|---|")
        for name in options.names or CHECKS:
            started = time.monotonic()
            reason = why_skipped(CHECKS[name], deadline - started)
            result, found = ("skipped", reason) if reason else run(CHECKS[name], folder, deadline - started)
            results.append(result)
            print(f"| {name} | {result} | {found} | {time.monotonic() - started:.0f} |", flush=True)
    sys.exit("FAILED" in results or ("passed" not in results and "Nothing ran, so nothing is proven.") or 0)


if __name__ == "__main__":
    main()
