"""Use a model whose weights FSDP2 or ZeRO-3 has split between the ranks, with one layer whole at a time."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from grpokit.types import Model
from grpokit.upstream.model_parts import base_of, is_sharded


def layers_of(model: Model) -> dict[str, nn.Module]:
    """Return the repeated blocks, by their paths."""
    kinds = getattr(model, "_no_split_modules", None) or ()
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if type(module).__name__.removeprefix("FSDP") not in kinds:
            continue
        is_nested = any(path.startswith(f"{outer}.") for outer in found)
        if not is_nested:
            found[path] = module
    return found


def parts_of(model: Model) -> list[list[nn.Module]]:
    """Return the modules outside the layers, and then those of each layer."""
    layers = [list(layer.modules()) for layer in layers_of(model).values()]
    inside = {module for layer in layers for module in layer}
    return [[module for module in model.modules() if module not in inside], *layers]


def _zero_gathered(parameters: Iterable[nn.Parameter], stack: ExitStack, writer: int | None = None) -> None:
    """Gather the parameters that ZeRO-3 has split, until `stack` closes. The changes of rank `writer` are kept."""
    split = [parameter for parameter in dict.fromkeys(parameters) if hasattr(parameter, "ds_id")]
    if split:
        from deepspeed import zero

        stack.enter_context(zero.GatheredParameters(split, modifier_rank=writer))


@contextmanager
def gathered(modules: list[nn.Module]) -> Iterator[None]:
    """Make the modules' own weights whole inside the block. Every rank enters it together."""
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, FSDPModule):
                module.unshard()
                stack.callback(module.reshard)
        _zero_gathered((parameter for module in modules for parameter in module.parameters(recurse=False)), stack)
        yield


def has_float32_copy(parameter: nn.Parameter) -> bool:
    """Say whether DeepSpeed's optimiser holds the true value of a weight."""
    return hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping")


@torch.no_grad()
def set_weight(parameter: nn.Parameter, value: Tensor) -> None:
    """Keep this rank's part of a whole value. Every rank calls this."""
    if isinstance(parameter, DTensor):
        own = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.to_local().copy_(own.to_local())
    else:
        with ExitStack() as stack:
            _zero_gathered([parameter], stack, writer=0)
            parameter.copy_(value)
        if has_float32_copy(parameter):
            from deepspeed.utils import safe_set_full_fp32_param

            safe_set_full_fp32_param(parameter, value.to(parameter.device, torch.float32))


@contextmanager
def _without_forward_hooks(model: Model) -> Iterator[None]:
    saved = [(module, module._forward_pre_hooks, module._forward_hooks) for module in model.modules()]
    for module, _, _ in saved:
        module._forward_pre_hooks = OrderedDict()
        module._forward_hooks = OrderedDict()
    try:
        yield
    finally:
        for module, pre_hooks, hooks in saved:
            module._forward_pre_hooks = pre_hooks
            module._forward_hooks = hooks


def _any_rank(goes_on: bool, device: torch.device) -> bool:
    """Say whether any rank has another forward pass to run. This waits for every rank."""
    count = torch.tensor(int(goes_on), device=device)
    torch.distributed.all_reduce(count)
    return bool(count)


@contextmanager
def sharded_inference(model: Model) -> Iterator[None]:
    """Let each rank run the model without gradients, as often as it needs. Every rank enters this together.

    A layer is gathered as it runs, which takes all the ranks. So a rank that has finished runs idle forward passes.
    """
    if not is_sharded(model):
        yield
        return
    embedding = model.get_input_embeddings()
    outside, *layers = parts_of(model)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    def announce(*_: object) -> None:
        _any_rank(True, device)

    # The libraries' own hooks expect training's order of calls, from the outermost module down.
    with _without_forward_hooks(model), gathered(outside), ExitStack() as in_use:
        for modules in layers:
            modules[0].register_forward_pre_hook(lambda *_, own=modules: in_use.enter_context(gathered(own)))
            modules[0].register_forward_hook(lambda *_: in_use.close(), always_call=True)
        with embedding.register_forward_pre_hook(announce):
            yield
        while _any_rank(False, device):
            with torch.no_grad():
                base_of(model)(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)
