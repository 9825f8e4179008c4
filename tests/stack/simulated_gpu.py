"""Run recipes on Unsloth's GPU code, with a CPU standing in for the GPU. It takes a JSON list of configs.

A config may hold `simulate`: "fixed" for fixed completions, or the context of a stand-in for vLLM. With `padded`, the
update is not packed. With SIMULATE_COMPILING set, Unsloth compiles its layers, and their graphs run without Inductor.

The loader, the patches of TRL and transformers, the model's forward pass and `generate` are Unsloth's own, and Triton
interprets its kernels. This covers no 16-bit or 4-bit weights, and so no fused LoRA kernel, and no vLLM.
"""

import inspect
import json
import os
import sys
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

COMPILES = "SIMULATE_COMPILING" in os.environ
os.environ.update(UNSLOTH_ALLOW_CPU="1", TRITON_INTERPRET="1")
if not COMPILES:
    os.environ.update(UNSLOTH_COMPILE_DISABLE="1", TORCHDYNAMO_DISABLE="1")
os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_MIXED_PRECISION="bfloat16")  # as `set_up` does for float32
os.environ.update(UNSLOTH_ENABLE_FLEX_ATTENTION="0")  # it has no backward pass on a CPU
CUDA_ANSWERS = {
    "synchronize": None,
    "mem_get_info": (8 << 30, 8 << 30),
    "is_bf16_supported": False,
    "current_device": 0,
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(name="CPU", total_memory=8 << 30, major=8, minor=0),
}


class CudaToCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        args = map(moved, args) if function is torch.Tensor.to else args
        kwargs = {key: moved(value) for key, value in (kwargs or {}).items()}
        return function(*args, **kwargs | ({"device": "cpu"} if isinstance(kwargs.get("device"), int) else {}))


@contextmanager
def simulated_gpu():
    """Yields the arguments that Unsloth's loader gets and does not name."""
    from unsloth import FastLanguageModel, FastVisionModel
    from unsloth.models import llama, rl

    llama.DEVICE_COUNT = 1
    with mock.patch.dict(os.environ, UNSLOTH_ALLOW_CPU="0"):  # that switch would leave TRL as it is
        rl.PatchFastRL(FastLanguageModel=llama.FastLlamaModel)
    unknown = set()

    def watched(function, **forced):
        def call(*args, **kwargs):
            unknown.update(kwargs.keys() - inspect.signature(function).parameters.keys())
            checkpointing = {"use_gradient_checkpointing": bool(kwargs["use_gradient_checkpointing"])}  # no offload
            return function(*args, **kwargs | checkpointing | forced)

        return call

    load = watched(FastLanguageModel.from_pretrained, device_map={"": "cpu"})
    with (
        mock.patch.multiple(
            torch.cuda, **{name: mock.Mock(return_value=value) for name, value in CUDA_ANSWERS.items()}
        ),
        mock.patch.multiple(
            FastLanguageModel, from_pretrained=load, get_peft_model=watched(FastLanguageModel.get_peft_model)
        ),
        mock.patch.multiple(
            FastVisionModel,
            from_pretrained=watched(FastVisionModel.from_pretrained, device_map={"": "cpu"}),
            get_peft_model=watched(FastVisionModel.get_peft_model),
        ),
        CudaToCpu(),
    ):
        yield unknown


@contextmanager
def compiling():
    """Have Unsloth compile each layer, which it does only where torch finds a GPU."""
    from unsloth.models import _block_compile

    real = _block_compile.patch_block_compile
    # Compiled by itself, this frame would mistake one of a tensor's properties for another.
    torch._dynamo.eval_frame.skip_code(CudaToCpu.__torch_function__.__code__)

    def on_a_gpu(model):
        with mock.patch.object(torch.cuda, "is_available", return_value=True):
            return real(model)

    with (
        mock.patch.object(_block_compile, "patch_block_compile", on_a_gpu),
        torch.compiler.set_stance(force_backend="aot_eager"),
    ):
        yield


def main(configs):
    with simulated_gpu() as unknown, compiling() if COMPILES else nullcontext():
        import trl

        from conf_train import load_config
        from grpokit import InputError
        from tests.processes import fixed_completions
        from tests.stack.shared_vllm import shared_vllm

        for keys in configs:
            simulate, seen = keys.pop("simulate", None), {"trls_trainer_is": trl.GRPOTrainer.__name__}
            padding = mock.patch("grpokit.rollout.sampler.prove_packing", side_effect=ValueError("the test says so"))
            padding = padding if keys.pop("padded", False) else nullcontext()
            config = load_config(**keys | {"backend": "unsloth"})
            recipe = import_module(f"train_{config.recipe}").ModelTrainer(config)
            with (
                fixed_completions()
                if simulate == "fixed"
                else shared_vllm(simulate)
                if simulate
                else nullcontext() as vllm,
                padding,
            ):
                try:
                    recipe.main()
                    seen |= {"args": recipe.args.to_dict(), "vllm_calls": getattr(vllm, "calls", None)}
                except InputError as error:
                    seen["refusal"] = str(error)
            seen |= {"unknown_loader_arguments": sorted(unknown), "standby": os.environ.get("UNSLOTH_VLLM_STANDBY")}
            seen["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            Path(f"{config.output_dir}.json").write_text(json.dumps(seen, default=str))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
