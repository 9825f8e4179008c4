"""The losses that a client may name. Only the server's owner adds to them."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from grpokit.errors import InputError, suggest

if TYPE_CHECKING:
    from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., "Tensor"])


class Loss:
    """A registered loss function, with the inputs and the options that its signature declares."""

    def __init__(self, function: Callable[..., "Tensor"]) -> None:
        self._function = function
        self.name = function.__name__
        _, *parameters = inspect.signature(function).parameters.values()
        hints = get_type_hints(function, include_extras=True)
        self._is_required: dict[str, bool] = {}  # for each input tensor, by its name
        fields: Any = {}
        for parameter in parameters:
            is_required = parameter.default is parameter.empty
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                self._is_required[parameter.name] = is_required
            elif parameter.kind is parameter.KEYWORD_ONLY:
                default = ... if is_required else parameter.default
                fields[parameter.name] = (hints.get(parameter.name, float), default)
        self._options = create_model(self.name, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)

    def check_inputs(self, inputs: Mapping[str, object], place: str) -> None:
        known = list(dict.fromkeys(["target_tokens", *self._is_required]))
        missing = [name for name, required in self._is_required.items() if required and name not in inputs]
        faults = [f"lacks {name}" for name in missing]
        faults += [f"has {name!r:.60}" for name in inputs if name not in known]
        if faults:
            raise InputError(f"{place}: loss_fn_inputs {faults[0]}. {self.name} takes {', '.join(known)}.")

    def with_options(self, given: Mapping[str, float | str]) -> Callable[["Tensor", Mapping[str, "Tensor"]], "Tensor"]:
        """Return a function that computes one datum's loss from its log-probabilities and its inputs."""
        try:
            options = dict(self._options(**given))
        except ValidationError as failure:
            error = failure.errors()[0]
            known = ", ".join(self._options.model_fields) or "nothing"
            raise InputError(
                f"loss_fn_config: {error['loc'][0]!s:.60}: {error['msg']}. {self.name} takes {known}."
            ) from None

        def loss(logprobs: "Tensor", inputs: Mapping[str, "Tensor"]) -> "Tensor":
            wanted = {name: value.to(logprobs.device) for name, value in inputs.items() if name in self._is_required}
            values = self._function(logprobs, **wanted, **options)
            if values.numel() > logprobs.numel():  # an input of the wrong shape was broadcast
                raise InputError(f"{self.name} needs its inputs shaped like target_tokens. Reshape them.")
            return values.sum()

        return loss


LOSSES: dict[str, Loss] = {}


def register_loss(function: Function) -> Function:
    """Offer a function as a `loss_fn` of `grpokit serve`, under its name. What it returns is summed.

    It gets one datum at a time. Its first parameter is the model's log-probabilities of `target_tokens`. The next are
    tensors of `loss_fn_inputs`, by name. Keyword-only ones come from `loss_fn_config`, checked by their annotations.
    """
    if function.__name__ in LOSSES:
        raise InputError(f"There is already a loss called {function.__name__}. Rename this one.")
    LOSSES[function.__name__] = Loss(function)
    return function


def find_loss(name: str) -> Loss:
    if name not in LOSSES:
        hint = suggest(name[:60], LOSSES) or f" Choose among {', '.join(LOSSES)}, or use forward_backward_custom."
        raise InputError(f"loss_fn: this server has no loss {name!r:.60}.{hint}")
    return LOSSES[name]
