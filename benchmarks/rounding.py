"""Run the demo as `dtype: auto` does on a CPU with bfloat16, on any CPU. It measures accuracy, and not speed.

Each product rounds its input and its output to bfloat16, and adds up in float32, as those CPUs do.
"""

from typing import Any
from unittest import mock

import torch
from torch import Tensor

import train_grpo
from grpokit.models import halved, head, plan
from grpokit.rollout import linear
from grpokit.rollout.kernels import load_kernels

_exact = halved.product


def product(rows: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype != torch.bfloat16:
        return _exact(rows, weight)
    return _exact(rows.bfloat16(), weight.float()).bfloat16().float()


def packed_product(weight: Tensor) -> Any:
    kernels: Any = load_kernels()
    matrix, down, up = kernels.pack(weight), weight[:0].float(), kernels.pack(weight[:, :0])
    return lambda rows: kernels.linear(rows.bfloat16(), matrix, down, up)[..., : len(weight)].bfloat16().float()


if __name__ == "__main__":
    with (
        mock.patch.object(plan, "_cpu_has_fast_bfloat16", return_value=True),
        mock.patch.object(halved, "product", product),
        mock.patch.object(head, "product", product),
        mock.patch.object(linear, "packed_product", packed_product),
    ):
        train_grpo.main()
