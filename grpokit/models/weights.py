"""Gather, save and reload the trained weights, whether each rank holds them whole or in shards."""

import shutil
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from grpokit.console import is_main_rank, note
from grpokit.files import explained_writing, flush
from grpokit.models.adapters import load_adapter_weights
from grpokit.storage.weights import WEIGHT_FILES
from grpokit.types import Model, Tokenizer


def is_sharded(model: Model) -> bool:
    """Whether FSDP2 or ZeRO-3 has split the weights. The other kinds of sharding leave them whole."""
    return isinstance(model, FSDPModule) or hasattr(next(model.parameters()), "ds_id")


def _fsdp_modules(model: Model) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


@contextmanager
def _without_forward_hooks(model: Model) -> Iterator[None]:
    saved = [(module, module._forward_pre_hooks, module._forward_hooks) for module in model.modules()]
    for module, _, _ in saved:
        module._forward_pre_hooks, module._forward_hooks = OrderedDict(), OrderedDict()
    try:
        yield
    finally:
        for module, before, after in saved:
            module._forward_pre_hooks, module._forward_hooks = before, after


@contextmanager
def whole_weights(model: Model) -> Iterator[None]:
    """Every rank enters this together. Inside, each can run the model on its own, as often as it needs."""
    with ExitStack() as stack:
        if modules := _fsdp_modules(model):
            for module in modules:
                module.unshard()
                stack.callback(module.reshard)
        elif is_sharded(model):
            from deepspeed import zero

            stack.enter_context(zero.GatheredParameters(list(model.parameters())))
        if is_sharded(model):
            stack.enter_context(_without_forward_hooks(model))  # they would gather and split at every token
        yield


def _whole(parameter: Any) -> Tensor:
    if isinstance(parameter, DTensor):
        return cast(DTensor, parameter.detach().to(parameter.device_mesh.device_type)).full_tensor().cpu()
    if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):  # DeepSpeed keeps the float32 copy
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter).cpu()
    return parameter.detach()


def gather_trained(model: Model) -> dict[str, Tensor]:
    """Every rank takes part, and the first gets the result."""
    for module in _fsdp_modules(model):
        module.reshard()  # the shards are in full precision, and a gathered copy may not be
    is_adapter = hasattr(model, "peft_config")  # otherwise frozen parts are saved too
    whole = ((name, _whole(value)) for name, value in model.named_parameters() if value.requires_grad or not is_adapter)
    return {name: value for name, value in whole if is_main_rank()}


def write_weights(model: Model, weights: dict[str, Tensor], folder: Path) -> None:
    if hasattr(model, "peft_config"):  # not the frozen copy that serves as the KL reference
        model.save_pretrained(folder, state_dict=weights, selected_adapters=["default"], save_embedding_layers=False)
    else:
        names = dict(model.named_buffers())
        buffers = {name: value for name, value in model.state_dict().items() if name in names}
        model.save_pretrained(folder, state_dict=weights | buffers, save_original_format=False)


def load_weights(model: Model, folder: Path) -> None:
    """Load what `write_weights` wrote, into a model that is not sharded."""
    if hasattr(model, "peft_config"):
        load_adapter_weights(model, folder)
    else:
        for file in folder.glob("model*.safetensors"):
            model.load_state_dict(load_file(file), strict=False)


def save_adapter(model: Model, tokenizer: Tokenizer, path: str | Path) -> None:
    """Save the trained adapter for plain PEFT, or the whole model where it has none. Every rank calls this."""
    weights = gather_trained(model)
    if not is_main_rank():
        return
    partial = Path(path) / ".partial"
    try:
        with explained_writing(Path(path)):
            write_weights(model, weights, partial)
            tokenizer.save_pretrained(partial)
            for file in sorted(partial.iterdir(), key=lambda file: file.name in WEIGHT_FILES):  # the weights last
                if file.is_dir():
                    shutil.rmtree(Path(path) / file.name, ignore_errors=True)
                flush(file)
                file.replace(Path(path) / file.name)
            flush(Path(path))
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    note(f"Saved the {'adapter' if hasattr(model, 'peft_config') else 'model'} to {path}.")
