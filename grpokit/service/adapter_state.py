"""A run's adapter and its optimiser. Neither is ever changed in place: a step makes new ones.

So a call that fails has touched nothing, and a sampler can hold on to the weights that it was made from.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import torch
from peft import LoraConfig
from pydantic import BaseModel, ConfigDict, Field
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim.adamw import adamw

from grpokit.errors import InputError
from grpokit.files import share_weights
from grpokit.models.adapters import saved_options
from grpokit.storage.saved_weights import WEIGHTS

Tensors = dict[str, Tensor]
PREFIX = "base_model.model."  # starts each tensor's name in PEFT's files
OPTIMISER = "optimizer.safetensors"
_Rate = Annotated[float, Field(ge=0, le=1e30)]
_Decay = Annotated[float, Field(ge=0, lt=1)]


class AdamParams(BaseModel):
    """The settings of one AdamW step, as a client sends them."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    learning_rate: _Rate = 1e-4
    beta1: _Decay = 0.9
    beta2: _Decay = 0.95
    eps: _Rate = 1e-12
    weight_decay: _Rate = 0.0
    grad_clip_norm: _Rate = 0.0  # 0 turns clipping off


def are_finite(tensors: Tensors) -> bool:
    return bool(torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).all())


@dataclass(frozen=True, eq=False)
class Adapter:
    """The weights of a LoRA adapter, with its rank and alpha."""

    weights: Tensors  # under PEFT's names
    rank: int
    alpha: float

    def write(self, folder: Path, base_model: str) -> None:
        """Write the weights as a standard PEFT adapter."""
        layers = sorted({name.removeprefix(PREFIX).rpartition(".lora_")[0] for name in self.weights})
        shape = {"r": self.rank, "lora_alpha": self.alpha, "target_modules": layers}
        LoraConfig(**shape, task_type="CAUSAL_LM", base_model_name_or_path=base_model).save_pretrained(str(folder))
        save_file(self.weights, folder / WEIGHTS, {"format": "pt"})
        share_weights(folder)

    @classmethod
    def read(cls, folder: Path, device: torch.device) -> "Adapter":
        options = saved_options(str(folder))
        return cls(load_file(folder / WEIGHTS, str(device)), options["r"], options["lora_alpha"])


@dataclass(frozen=True, eq=False)
class Moments:
    """The state of AdamW: the running means of the gradients and of their squares, and the number of steps."""

    means: Tensors = field(default_factory=dict)
    squares: Tensors = field(default_factory=dict)
    steps: int = 0

    def write(self, folder: Path) -> None:
        named = {f"means.{name}": value for name, value in self.means.items()}
        named |= {f"squares.{name}": value for name, value in self.squares.items()}
        save_file(named | {"steps": torch.tensor(self.steps)}, folder / OPTIMISER)

    @classmethod
    def read(cls, folder: Path, device: torch.device) -> "Moments":
        named = load_file(folder / OPTIMISER, str(device))

        def under(prefix: str) -> Tensors:
            return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}

        return cls(under("means."), under("squares."), int(named["steps"]))


def adam_step(
    adapter: Adapter, moments: Moments, gradients: Tensors, params: AdamParams
) -> tuple[Adapter, Moments, float]:
    """Return the new weights and moments, and the gradient's norm before clipping."""
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    scale = min(1.0, params.grad_clip_norm / (norm + 1e-6)) if params.grad_clip_norm else 1.0

    def copy_or_zeros(old: Tensors) -> Tensors:
        return {name: old[name].clone() if old else torch.zeros_like(value) for name, value in adapter.weights.items()}

    # `adamw` works in place, so it gets copies. Before the first step, the moments are empty.
    weights = copy_or_zeros(adapter.weights)
    means = copy_or_zeros(moments.means)
    squares = copy_or_zeros(moments.squares)
    adamw(
        list(weights.values()),
        [gradients[name] * scale for name in weights],
        list(means.values()),
        list(squares.values()),
        [],
        [torch.tensor(float(moments.steps)) for _ in weights],
        amsgrad=False,
        maximize=False,
        lr=params.learning_rate,
        **params.model_dump(include={"beta1", "beta2", "eps", "weight_decay"}),
    )
    if not (are_finite(weights) and are_finite(squares)):
        raise InputError(
            "This step would make a weight infinite or NaN, so it was not taken. Check learning_rate and eps."
        )
    return replace(adapter, weights=weights), Moments(means, squares, moments.steps + 1), norm
