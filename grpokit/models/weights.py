"""Gather, save and reload the trained weights, whether each rank holds them whole or in shards."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import PartialState
from safetensors import safe_open
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from grpokit.console import is_main_rank
from grpokit.errors import InputError
from grpokit.files import explained_writing, flush, share_weights
from grpokit.models.adapters import load_adapter_weights
from grpokit.models.deferred import read_whole
from grpokit.models.shards import gathered, has_float32_copy, parts_of, set_weight
from grpokit.storage.saved_weights import WEIGHT_FILES
from grpokit.types import Model


def _whole(parameter: Any) -> Tensor:
    """Return the full value of a weight, which is gathered to the CPU if it is sharded."""
    if isinstance(parameter, DTensor):
        return cast(DTensor, parameter.detach().to(parameter.device_mesh.device_type)).full_tensor().cpu()
    if has_float32_copy(parameter):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter).cpu()
    if hasattr(parameter, "ds_id"):  # before training has begun
        with gathered([torch.nn.ParameterList([parameter])]):
            return parameter.detach().to("cpu", torch.float32, copy=True)
    return parameter.detach()


def gather_trained(model: Model, on_every_rank: bool = False) -> dict[str, Tensor]:
    """Gather the trained weights on the first rank, or on each. Every rank takes part."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # the shards are in full precision, and a gathered copy may not be
    is_adapter = hasattr(model, "peft_config")  # without an adapter, the frozen weights are saved too
    if not is_adapter:
        read_whole(model)
    whole = ((name, _whole(value)) for name, value in model.named_parameters() if value.requires_grad or not is_adapter)
    return {name: value for name, value in whole if on_every_rank or is_main_rank()}


def write_weights(model: Model, weights: dict[str, Tensor], folder: Path) -> None:
    if hasattr(model, "peft_config"):  # not the frozen copy that serves as the KL reference
        model.save_pretrained(folder, state_dict=weights, selected_adapters=["default"], save_embedding_layers=False)
    else:
        names = dict(model.named_buffers())
        buffers = {name: value for name, value in model.state_dict().items() if name in names}
        model.save_pretrained(folder, state_dict=weights | buffers, save_original_format=False)
    share_weights(folder)


def load_weights(model: Model, folder: Path) -> None:
    """Load what `write_weights` wrote. Every rank calls this."""
    if hasattr(model, "peft_config"):
        load_adapter_weights(model, folder)
    else:
        own = model.state_dict(keep_vars=True)
        read = set()
        for file in sorted(folder.glob("model*.safetensors")):
            with safe_open(file, "pt") as saved:
                for name in sorted(own.keys() & saved.keys()):
                    set_weight(own[name], saved.get_tensor(name))
                    read.add(own[name])
        for name, parameter in model.named_parameters():
            if parameter not in read:
                raise InputError(f"{folder} lacks the weight {name}. Use a whole checkpoint of this model.")


def save_trained(model: Model, folder: Path, add: Callable[[Path], None] = lambda _: None) -> None:
    """Write the trained weights into a folder, which shows them only once they are whole. Every rank calls this.

    `add` writes further files beside them.
    """
    weights = gather_trained(model)

    def write(partial: Path) -> None:
        write_weights(model, weights, partial)
        add(partial)

    if is_main_rank():
        _write_in_one_move(folder, write)
    PartialState().wait_for_everyone()


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in WEIGHT_FILES)


def copy_to_reference(model: Model) -> None:
    """Give the frozen copy of the adapter, against which KL is measured, the trained weights. Every rank calls this."""
    own = dict(model.named_parameters())
    for name, parameter in own.items():
        if ".default." not in name:
            continue
        copy = own.get(name.replace(".default.", ".ref."))
        if copy is not None:
            set_weight(copy, _whole(parameter))


def weights_version(model: Model) -> list[int]:
    """Return a checksum of each trained weight."""
    return checksums(parameter for parameter in model.parameters() if parameter.requires_grad)


def checksums(weights: Iterable[Tensor]) -> list[int]:
    """Return a checksum of this rank's part of each weight, which changes when any bit does."""
    parts = (getattr(weight, "ds_tensor", weight) for weight in weights)
    local = (part.to_local() if isinstance(part, DTensor) else part for part in parts)
    as_integers = (part.detach().view(getattr(torch, f"int{8 * part.element_size()}")) for part in local)
    return torch.stack([bits.sum(dtype=bits.dtype).long() for bits in as_integers]).tolist()


def checkpoint_weights(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of a model that has no adapter, under the names in its files, which vLLM knows."""
    paths = {module: path for path, module in model.named_modules()}
    seen = set()
    for modules in parts_of(model):
        with gathered(modules):
            weights = {}
            for module in modules:
                for leaf, parameter in module.named_parameters(recurse=False):
                    if parameter not in seen:  # a tied head is sent once
                        seen.add(parameter)
                        weights[f"{paths[module]}.{leaf}"] = parameter.data
            for name, value in revert_weight_conversion(model, weights).items():
                yield name, value.clone()  # a server's client holds several layers, and FSDP2 frees each as we go on


def _write_in_one_move(folder: Path, write: Callable[[Path], object]) -> None:
    """Have files written into a hidden folder, and then move them into place, the weights last."""
    partial = folder / ".partial"
    try:
        with explained_writing(folder):
            write(partial)
            for file in sorted(partial.iterdir(), key=lambda file: file.name in WEIGHT_FILES):
                if file.is_dir():
                    shutil.rmtree(folder / file.name, ignore_errors=True)
                flush(file)
                file.replace(folder / file.name)
            flush(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
