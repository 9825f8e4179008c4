"""Run the recipe on Unsloth's GPU trainer, with a CPU standing in for the GPU.

This covers the trainer's rewritten Python. It covers no fused kernel, no 4-bit weights and no vLLM.
"""

import inspect
import json
import os
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

os.environ.update(UNSLOTH_ALLOW_CPU="1", UNSLOTH_COMPILE_DISABLE="1", TORCHDYNAMO_DISABLE="1", TRITON_INTERPRET="1")
os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_MIXED_PRECISION="bfloat16")  # as `set_up` does for float32


class CudaToCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        args = map(moved, args) if function is torch.Tensor.to else args
        return function(*args, **{key: moved(value) for key, value in (kwargs or {}).items()})


def unknown_loader_arguments(config, plan, model):
    """What we would pass on a GPU with vLLM that the real GPU loader does not name."""
    from unsloth import FastLanguageModel

    from grpokit.models import backends

    gpu_plan = type(plan)(**vars(plan) | {"device": "cuda", "rollout_engine": "vllm"})
    base = mock.Mock(wraps=model.get_base_model(), vllm_engine=None)
    with (
        mock.patch.object(FastLanguageModel, "from_pretrained", return_value=(base, mock.Mock())) as load,
        mock.patch.object(FastLanguageModel, "get_peft_model") as add_lora,
        mock.patch("grpokit.models.adapters._target_modules"),
    ):
        backends._load_with_unsloth(config, gpu_plan)
    assert load.call_args.kwargs["fast_inference"]
    unknown = set(load.call_args.kwargs) - set(inspect.signature(FastLanguageModel.from_pretrained).parameters)
    unknown |= set(add_lora.call_args.kwargs) - set(inspect.signature(FastLanguageModel.get_peft_model).parameters)
    return sorted(unknown - {"use_safetensors"})  # which it hands on to transformers


def main():
    from unsloth.models.rl import _patch_trl_rl_trainers

    _patch_trl_rl_trainers("grpo_trainer")
    import grpokit
    from conf_train import load_config
    from train_grpo import ModelTrainer

    recipe = ModelTrainer(load_config())
    model, tokenizer = recipe.load_model()  # through transformers: Unsloth's loader needs a real GPU
    model.for_training = lambda **kwargs: model.train()
    model.for_inference = model.eval
    train = grpokit.Run.train

    def train_and_record(run):
        train(run)
        seen = {
            "loss_from": type(run._trainer).compute_loss.__module__,
            "has_reference_adapter": "ref" in model.peft_config,
            "args": run._trainer.args.to_dict(),
            "unknown_loader_arguments": unknown_loader_arguments(recipe.config, recipe.plan, model),
        }
        Path("seen.json").write_text(json.dumps(seen, default=str))

    queries = {"synchronize": None, "mem_get_info": (8 << 30, 8 << 30), "is_bf16_supported": False, "current_device": 0}
    stubs = {name: mock.Mock(return_value=value) for name, value in queries.items()}
    with (
        mock.patch.multiple(torch.cuda, **stubs),
        mock.patch.object(grpokit.Run, "train", train_and_record),
        CudaToCpu(),
    ):
        recipe.train(model, tokenizer, recipe.load_data(recipe.config.train_data_path))
    recipe.save_model(model, tokenizer, recipe.config.save_path)


if __name__ == "__main__":
    main()
