"""Import the heavy libraries in the order that they need, and keep them quiet."""

import contextlib
import logging
import os
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator
from functools import cache
from typing import IO

import psutil
import torch

from grpokit.config.base_keys import BaseKeys
from grpokit.config.key_groups import ModelKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.console import note, warn
from grpokit.cpu.heap import keep_freed_memory
from grpokit.errors import InputError, first_line
from grpokit.files import cache_folder
from grpokit.models.hardware import require_compiler
from grpokit.models.plan import Plan, keep_failed_proofs, make_plan, without_vllm

_LIBRARIES = "transformers|trl|peft|torch|torchao|accelerate|datasets|bitsandbytes|huggingface_hub|unsloth|unsloth_zoo"


@cache
def _output_file() -> IO[str]:
    """Open a real file, because vLLM asks for its descriptor. It stays open, because loggers keep hold of it."""
    return tempfile.TemporaryFile("a+", errors="replace")


@contextlib.contextmanager
def captured_output(verbose: bool) -> Iterator[None]:
    """Hold back what libraries print. If the block fails unexpectedly, their output may say why, so show it."""
    output = _output_file()
    output.seek(0)
    output.truncate()
    try:
        with contextlib.redirect_stdout(sys.stderr if verbose else output):
            yield
    except InputError:
        raise
    except Exception:
        output.seek(0)
        note(output.read())
        raise


def quieten(config: BaseKeys) -> None:
    if config.verbose:
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    warnings.filterwarnings("ignore", module=rf"({_LIBRARIES})(\.|$)")
    for name in _LIBRARIES.split("|"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _share_threads() -> None:
    """Give each rank its share of the cores. torchrun gives it one thread, unless the user set a number."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    with contextlib.suppress(psutil.Error):
        launcher = psutil.Process().parent()
        if ranks > 1 and launcher and "OMP_NUM_THREADS" not in launcher.environ():
            cores = min(psutil.cpu_count(logical=False) or 1, torch._utils.cpu_count() or 1)
            torch.set_num_threads(max(1, cores // ranks))


def _why_no_vllm_for_model(config: ModelKeys) -> str | None:
    from grpokit.models.source import read_model_config
    from grpokit.upstream.workarounds import why_unsloth_refuses_vllm

    return why_unsloth_refuses_vllm(read_model_config(config), config.load_in_4bit)


def prepare_for_gpu() -> None:
    """Keep the libraries from kernels that a plain machine cannot build, or that are slow for our shapes."""
    # FlashInfer's sampler needs nvcc, and refuses a T4. Unsloth turns it on again unless it is told not to.
    if os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0") == "0":
        os.environ.setdefault("UNSLOTH_VLLM_NO_FLASHINFER", "1")
    scripts = sysconfig.get_path("scripts")
    if scripts not in os.get_exec_path():  # FlashInfer starts ninja by its name
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts])
    # cuDNN's attention plans anew for each shape, and ours change with every micro-batch.
    torch.backends.cuda.enable_cudnn_sdp(False)


def import_backend(config: BaseKeys, plan: Plan) -> None:
    """Call this before importing transformers, peft and trl, which Unsloth patches."""
    quieten(config)
    if plan.device == "cuda":
        prepare_for_gpu()
    if plan.backend != "unsloth":
        return
    if plan.dtype == "float32":  # Unsloth would turn autocast on; this value, oddly, leaves it off
        os.environ.setdefault("UNSLOTH_MIXED_PRECISION", "bfloat16")
    if plan.rollout_engine == "vllm":
        # Standby frees vLLM's cache during the update. Without the override, it would choose its own share of memory.
        os.environ.setdefault("UNSLOTH_VLLM_STANDBY", "1")
        os.environ.setdefault("UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE", "1")
        os.environ.setdefault("UNSLOTH_VLLM_MERGED_ROLLOUT", "0")  # a merge into 16 bits rounds an adapter away
    if "unsloth" not in sys.modules and "trl" in sys.modules:
        warn("trl was imported before Unsloth, which may miss its speed-ups. Import trl after loading the model.")
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(cache_folder() / "unsloth_compiled_cache"))
    os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
    os.environ.setdefault("UNSLOTH_AUTO_INSTALL", "0")
    try:
        with captured_output(config.verbose):
            import unsloth  # noqa: F401
    except Exception as error:
        raise InputError(
            f"backend: Unsloth fails to import ({first_line(error)}). "
            "Install the versions in constraints.txt, or set backend: transformers."
        ) from None


def set_up(config: SharedConfig) -> Plan:
    """Choose the backend, type and engine for this machine, and import the libraries that they need."""
    plan = make_plan(config)
    if plan.device == "cuda":
        require_compiler()
    carry_out(plan, config)
    keep_failed_proofs(plan, config)
    return plan


def carry_out(plan: Plan, config: SharedConfig) -> Plan:
    """Import what a plan needs. Unsloth may then turn out to have no vLLM for this model."""
    import_backend(config, plan)
    if plan.backend == "unsloth" and plan.rollout_engine == "vllm":
        reason = _why_no_vllm_for_model(config)
        if reason:
            plan.rollout_engine = without_vllm(config, reason, plan.notes)
    if plan.device == "cpu":
        keep_freed_memory(not plan.shards_weights)
        _share_threads()
    else:
        torch.cuda.set_device(plan.torch_device)
    if not config.verbose:
        import datasets
        import transformers

        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
        quieten(config)  # some libraries reset their level on import
    for line in plan.notes:
        note(line)
    return plan
