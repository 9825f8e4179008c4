"""Find out what hardware this machine has. This module needs no config, so that the engines run wherever torch does."""

import os
import platform
import shutil
import subprocess
import sysconfig
import timeit
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from grpokit.console import world_size
from grpokit.errors import InputError

DRIVER_FOR_CUDA = {12: 525, 13: 580}  # the oldest driver that each major release of CUDA runs on
_ON_THE_CPU = "To train on the CPU instead, set CUDA_VISIBLE_DEVICES=''."


def nvidia_gpus() -> list[tuple[str, str]]:
    """Return each NVIDIA GPU's name and driver, as the driver tells them, whether or not torch can use it."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
        return [(name, driver) for name, _, driver in (line.rpartition(", ") for line in lines) if name]
    return []


def _major_version(version: str) -> int:
    return int(version.partition(".")[0])


def _refuse_an_unusable_gpu() -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    gpus = nvidia_gpus()
    if not gpus:
        return
    name, driver = gpus[0]
    cuda = torch.version.cuda
    if cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build of the same release"
    elif _major_version(driver) < (needed := DRIVER_FOR_CUDA.get(_major_version(cuda), 0)):
        cause = (
            f"torch is built for CUDA {cuda}, which needs driver {needed}, and this is {driver}. Update the driver, "
            "or install a build of the same torch release for an older CUDA"
        )
    else:
        cause = "CUDA does not start. Check CUDA_VISIBLE_DEVICES, and that a container has been given the GPU"
    raise InputError(f"This machine has an {name}, and torch cannot use it: {cause}. {_ON_THE_CPU}")


def find_device() -> str:
    """Return the device to use. A GPU that torch cannot use is an error, because the CPU would take days."""
    if not torch.cuda.is_available():
        _refuse_an_unusable_gpu()
        return "cpu"
    built = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    major, minor = torch.cuda.get_device_capability()
    if built and 10 * major + minor < min(built):
        raise InputError(
            f"This GPU has compute capability {major}.{minor}, and this build of torch starts at {min(built) / 10}. "
            f"Install a build of the same torch release for an older CUDA. {_ON_THE_CPU}"
        )
    return "cuda"


def require_compiler() -> None:
    """Refuse a machine on which Triton, which every update on a GPU uses, could not build its launcher."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise InputError("Training on a GPU needs a C compiler, for Triton. Run apt install gcc, or name one in CC.")
    folders = [sysconfig.get_path("include"), *os.environ.get("CPATH", "").split(os.pathsep)]
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        package = f"python{sysconfig.get_python_version()}-dev"
        raise InputError(f"Training on a GPU needs Python's headers, for Triton. Run apt install {package}.")


@cache
def bfloat16_speedup() -> float:
    """Time a product of a layer's size in both types, and return how many times as fast bfloat16 is on this CPU."""
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # torch's fallback is so slow that timing it takes seconds
        return 0.0
    rows = torch.ones(256, 768)
    weight = torch.ones(2048, 768)

    def seconds(weight: torch.Tensor) -> float:
        def product() -> torch.Tensor:
            return torch.nn.functional.linear(rows.to(weight.dtype), weight).float()

        return min(timeit.repeat(product, number=1, repeat=8))

    return seconds(weight) / seconds(weight.bfloat16())


def free_memory(device: torch.device) -> int:
    """Return the free bytes of a device, with those that torch holds for reuse."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def describe_hardware(device: torch.device) -> dict[str, object]:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {"gpu": gpu, "cpu": cpu, "threads": torch.get_num_threads(), "ranks": world_size()}
