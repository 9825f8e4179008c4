import pytest
import torch

from conf_train import load_config
from grpokit import InputError
from grpokit.models import plan
from grpokit.versions import KNOWN_GOOD
from tests.tiny import ROOT


@pytest.fixture
def choose(monkeypatch):
    """Make a plan for a described machine."""

    def on(machine, **keys):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: "gpu" in machine)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: "old" not in machine)
        capability = (6, 1) if "pascal" in machine else (7, 5) if "old" in machine else (9, 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: machine)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a"] if "cuda13" in machine else [])
        monkeypatch.setattr(plan, "bfloat16_speedup", lambda: 3.0 * ("amx" in machine))
        monkeypatch.setattr(plan, "_installed", lambda package: package in machine)
        chosen = plan.make_plan(load_config(model_name="m", train_data_path="d", **keys))
        return f"{chosen.backend} {chosen.dtype} {chosen.rollout_engine}"

    return on


@pytest.mark.parametrize(
    ("machine", "keys", "expected"),
    [
        ("cpu", {}, "transformers float32 native"),
        ("cpu amx", {}, "transformers float32 native"),
        ("cpu amx", {"dtype": "bfloat16"}, "transformers bfloat16 native"),
        ("cpu amx unsloth vllm", {"dtype": "float16"}, "unsloth float32 native"),
        ("gpu unsloth vllm_bnb_plugin", {"load_in_4bit": True}, "unsloth bfloat16 vllm"),
        ("gpu unsloth vllm", {"load_in_4bit": True}, "unsloth bfloat16 native"),
        ("gpu unsloth vllm", {"dtype": "float32"}, "unsloth float32 native"),
        ("gpu unsloth vllm", {"lora_rank": 1024}, "unsloth bfloat16 native"),
        ("gpu unsloth vllm", {"trust_remote_code": True}, "unsloth bfloat16 native"),
        ("gb10 gpu unsloth vllm", {}, "unsloth bfloat16 native"),
        ("old pascal gpu unsloth vllm", {}, "unsloth float16 native"),
        ("gpu unsloth vllm", {"use_vllm": False}, "unsloth bfloat16 native"),
        ("old gpu vllm", {"use_vllm": True}, "transformers float16 vllm"),
        ("gpu vllm", {}, "transformers bfloat16 vllm"),
        ("gpu vllm_bnb_plugin", {"load_in_4bit": True}, "transformers bfloat16 vllm"),
        ("gpu vllm", {"dtype": "float32"}, "transformers float32 vllm"),
        ("gpu vllm", {"full_finetuning": True}, "transformers bfloat16 vllm"),
        ("gpu vllm", {"load_in_4bit": True}, "transformers bfloat16 native"),
        ("gpu vllm", {"rollout_engine": "hf"}, "transformers bfloat16 hf"),
    ],
)
def test_what_auto_means(choose, machine, keys, expected):
    assert choose(machine, **keys) == expected


@pytest.mark.parametrize(
    ("machine", "keys", "message"),
    [
        ("cpu vllm", {"use_vllm": True}, "needs a GPU.*--use_vllm false"),
        ("gpu", {"rollout_engine": "vllm"}, "not installed"),
        ("gpu vllm", {"use_vllm": True, "load_in_4bit": True}, "needs vllm-bnb-plugin"),
        ("gpu vllm", {"use_vllm": True, "use_adalora": True}, "takes no AdaLoRA"),
        ("gpu", {"backend": "unsloth"}, "set backend: transformers"),
        ("gpu unsloth vllm", {"use_vllm": True, "dtype": "float32"}, "only in 16 bits.*--use_vllm false"),
        ("pascal gpu cuda13", {}, "compute capability 6.1, and this build of torch starts at 7.5"),
        ("old gpu", {"dtype": "bfloat16"}, "has no bfloat16"),
    ],
)
def test_what_was_asked_for_and_cannot_work_is_refused(choose, machine, keys, message):
    with pytest.raises(InputError, match=message):
        choose(machine, **keys)


@pytest.mark.parametrize(
    ("cuda", "driver", "message"),
    [
        ("13.0", "550.54", "needs driver 580, and this is 550.54"),
        (None, "580.1", "without CUDA"),
        ("13.0", "590", "does not start"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(choose, monkeypatch, tmp_path, cuda, driver, message):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 'NVIDIA A10, {driver}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose("cpu") == "transformers float32 native"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(InputError, match=f"NVIDIA A10.*{message}.*CUDA_VISIBLE_DEVICES=''"):
        choose("cpu")


def test_the_known_good_versions_are_the_pinned_ones():
    pins = (ROOT / "constraints.txt").read_text().split()
    assert all(f"{package}=={version}" in pins for package, version in KNOWN_GOOD.items())
