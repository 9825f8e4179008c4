"""Load a model for FSDP2 or ZeRO-3 so that no rank ever holds all of it.

`load_deferred` builds it with weights that take no memory, which is enough for PEFT and TRL to set it up. The trainer
then calls `shard`, which reads the weights one layer at a time and keeps this rank's part of each.
"""

import mmap
import re
from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

import torch
from accelerate import Accelerator, init_empty_weights
from accelerate.utils import fsdp2_prepare_model
from torch import Tensor, nn

from grpokit.config.key_groups import ModelKeys
from grpokit.models.shards import layers_of, set_weight
from grpokit.models.source import load_pretrained, model_class, read_model_config, restore_description
from grpokit.types import Model
from grpokit.upstream.model_parts import base_of
from grpokit.upstream.workarounds import loading_in_part, unsharded_loading

# For each model whose weights are still to be read, this holds a function that reads those in a device map.
_unread: WeakKeyDictionary[nn.Module, Callable[[dict[str, str]], Model]] = WeakKeyDictionary()


def _lazy_zeros(like: Tensor) -> Tensor:
    """Return zeros in pages of their own, which take no memory until they are written, and go back when freed."""
    pages = mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)


def _read(config: ModelKeys, dtype: torch.dtype, device_map: dict[str, str]) -> Model:
    """Read weights through transformers, which knows how the files lay them out. What is on "meta" is not read."""
    with loading_in_part():
        return load_pretrained(config, dtype=dtype, device_map=device_map)


def load_deferred(config: ModelKeys, dtype: torch.dtype) -> Model:
    """Load a model whose weights are read later. If a program runs it before training, it is read whole."""
    with init_empty_weights(include_buffers=False), unsharded_loading():
        options = {"dtype": dtype, "trust_remote_code": config.trust_remote_code}
        model = model_class(config).from_config(read_model_config(config), **options)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_lazy_zeros(parameter)))
    model.tie_weights()
    restore_description(model, config)
    _unread[model] = partial(_read, config, dtype)
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: read_whole(model))
    return model.eval()


def _read_parts(base: Model) -> Iterator[nn.Module]:
    """Read each layer's weights, and then the rest, and yield the module that has just become complete."""
    load = _unread.pop(base, None)
    if not load:
        return
    layers = layers_of(base)
    # PEFT's wrappers add parts to a weight's name, which the files do not have.
    own = {
        re.sub(r"\.(base_layer|original_module)\.", ".", name): value
        for name, value in base.state_dict(keep_vars=True).items()
    }
    layer_prefixes = tuple(f"{path}." for path in layers)
    outside = [name for name in own if not name.startswith(layer_prefixes)]
    for wanted, module in [*layers.items(), (None, base)]:
        device_map = {path: "cpu" if path == wanted else "meta" for path in layers}
        device_map |= dict.fromkeys(outside, "meta" if wanted else "cpu")
        part = load(device_map)
        base._weight_conversions = part._weight_conversions  # how the files name the weights, for vLLM
        read = {name: value for name, value in part.state_dict(keep_vars=True).items() if not value.is_meta}
        for name, value in read.items():
            set_weight(own[name], value)
        # Free the weights at once, without waiting for the garbage collector to reach the model that holds them.
        for value in read.values():
            value.data = value.new_empty(0)
        yield module


def read_whole(model: Model) -> None:
    for _ in _read_parts(base_of(model)):
        pass


def shard(model: Model, accelerator: Accelerator, dtype: torch.dtype) -> None:
    """Shard a deferred model and read its weights, before accelerate would shard it. Every rank calls this."""
    if base_of(model) not in _unread:
        return
    if accelerator.is_fsdp2:
        fsdp2_prepare_model(accelerator, model)
        read_whole(model)
        return
    from deepspeed import zero

    offload = accelerator.state.deepspeed_plugin.offload_param_device
    for module in _read_parts(base_of(model)):
        for parameter in module.parameters():
            parameter.data = parameter.data.to(dtype)  # DeepSpeed computes in one type, and keeps a float32 copy
        zero.Init(module=module, dtype=dtype, remote_device=offload if offload == "cpu" else None)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(accelerator.device))
