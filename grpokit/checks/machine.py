"""Describe the machine for `grpokit doctor`. This imports no transformers, because Unsloth must be imported first."""

import json
import os
import platform
from pathlib import Path
from typing import Any

import psutil
import torch

from grpokit.models.hardware import describe_hardware, nvidia_gpus
from grpokit.sandbox.bubblewrap import OPT_OUT, SandboxError, require_sandbox
from grpokit.versions import installed_versions, mismatches


def _sandbox() -> str:
    try:
        require_sandbox()
    except SandboxError as error:
        return f"none, which only code rewards and tools need. {error}"
    return f"turned off by {OPT_OUT}" if os.environ.get(OPT_OUT) == "1" else "works"


def describe_machine() -> dict[str, str]:
    hardware = describe_hardware(torch.device("cpu"))
    gpus = nvidia_gpus()
    memory = f"{psutil.virtual_memory().total / 1e9:.0f} GB of memory"
    return {
        "system": f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
        "cpu": f"{hardware['cpu']}, {hardware['threads']} threads, {memory}",
        "gpu": "; ".join(f"{name}, driver {driver}" for name, driver in gpus) or "no NVIDIA driver found",
        "cuda": f"torch is built for {torch.version.cuda or 'no GPU'}, and sees {torch.cuda.device_count()}",
        "sandbox": _sandbox(),
        "versions": ", ".join(f"{name} {version}" for name, version in installed_versions().items()),
        "untested": ", ".join(mismatches()) or "none",
    }


def trial_keys(folder: Path) -> dict[str, Any]:
    """Return the config keys for a two-step trial run, on a model that the caller writes into the folder."""
    rows = (json.dumps({"question": f"What is {n} + {n}?", "answer": 2 * n}) for n in range(8))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    return {
        "model_name": str(folder / "model"),
        "train_data_path": str(folder / "rows.jsonl"),
        "output_dir": str(folder / "run"),
        "system_prompt": None,
        "max_prompt_length": 64,
        "max_completion_length": 24,
        "max_steps": 2,
        "warm_start": False,
        "warmup_ratio": 0,
        "learning_rate": 1e-2,  # so high that stale weights in the sampler would show as a gap
    }


def describe_choices(chosen: dict[str, Any]) -> str:
    return ", ".join(f"{key} {chosen[key]}" for key in ("device", "backend", "dtype", "rollout_engine", "optim"))
