"""Plan the forward passes over a batch, and run one of them packed."""

from typing import Any

import torch
from torch import Tensor

from grpokit.models.packing import PackedRow, common_length
from grpokit.types import Model

Tokens = tuple[int, ...]
Batch = dict[str, Any]  # TRL's: padded tensors with one row a completion, and a few scalars


def unpad(ids: Tensor, mask: Tensor) -> list[Tokens]:
    return [
        tuple(token for token, kept in zip(*row, strict=True) if kept)
        for row in zip(ids.tolist(), mask.tolist(), strict=True)
    ]


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def join_batches(batches: list[Batch]) -> Batch:
    return {
        key: torch.cat([batch[key] for batch in batches]) if _has_rows(value) else value
        for key, value in batches[0].items()
    }


def select_rows(batch: Batch, rows: list[int]) -> Batch:
    return {key: value[rows] if _has_rows(value) else value for key, value in batch.items()}


def plan_passes(prompts: list[Tokens], completions: list[Tokens], rows: list[int], budget: int) -> list[list[int]]:
    """Split rows into passes of about `budget` packed tokens, keeping together the rows that start alike.

    The budget stretches to twice what rows share, so that repeating a prompt never costs more than its completions.
    """
    passes: list[list[int]] = []
    previous: Tokens = ()
    used = 0
    for sequence, row in sorted((prompts[row] + completions[row], row) for row in rows):
        shared = common_length([previous, sequence])
        used += len(sequence) - shared
        if not passes or used > max(budget, 2 * min(shared, len(prompts[row]))):
            passes.append([])
            used = len(sequence)
        passes[-1].append(row)
        previous = sequence
    return passes


def packed_logprobs(
    model: Model, prompts: list[Tokens], completions: list[Tokens], width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each completion token's log-probability and entropy, shaped (rows, width), with zeros as padding.

    Call it inside `layout_attention`, on a model with TRL's fused head.
    """
    pairs = list(zip(prompts, completions, strict=True))
    labels = [(-100,) * (len(prompt) - 1) + (completion or (-100,)) for prompt, completion in pairs]
    packed = PackedRow([prompt + completion[:-1] for prompt, completion in pairs], device, labels)
    output = model(
        input_ids=packed.input_ids,
        position_ids=packed.position_ids,
        shift_labels=packed.labels,
        fused_lm_head=True,
        grpokit_layout=packed,
    )
    slots = [
        slot
        for path, completion in zip(packed.slots, completions, strict=True)
        for slot in path[len(path) - len(completion) :]
    ]
    filled = torch.arange(width, device=device) < torch.tensor(list(map(len, completions)), device=device)[:, None]
    logprobs, entropy = (
        values.new_zeros(filled.shape).masked_scatter(filled, values[0, slots])
        for values in (output.log_probs, output.entropy)
    )
    return logprobs, entropy
