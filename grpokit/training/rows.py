"""Rollouts as tensors: one row each, padded to one width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from grpokit.data.examples import Example
from grpokit.models.forward import IGNORED, pad
from grpokit.rollout.groups import Rollout


@dataclass(frozen=True)
class Rows:
    """What a recipe's `loss` gets for one forward pass. A tensor is (rows, tokens), unless its comment says (rows,)."""

    completion_ids: Tensor
    mask: Tensor  # 1 for a sampled token that is learnt from, and 0 for padding and inserted tokens
    lengths: Tensor  # (rows,): the number of those tokens, and at least 1
    advantages: Tensor  # (rows,)
    entropy: Tensor  # of the policy, with its gradient
    old_logprobs: Tensor  # under the weights that sampled
    sampler_logprobs: Tensor  # as the engine reported them; where it did not, `old_logprobs`
    reference_logprobs: Tensor | None  # under the policy that the run started from, where beta is set
    mean_length: float  # over the whole rollout, on all ranks
    local_mean_length: float  # over the rows of it that this rank learns from in this step
    trl_loss: Callable[[Tensor], Tensor]  # TRL's own loss for these rows, from their log-probabilities


_TRL_NAMES = {
    "mask": "tool_mask",
    "rollout_tokens": "num_items_in_batch",
    "sampler_logprobs": "sampling_per_token_logps",
    "old_logprobs": "old_per_token_logps",
    "reference_logprobs": "ref_per_token_logps",
}


def _has_rows(value: Tensor | None) -> bool:
    return value is not None and value.ndim > 0


def _unpadded(values: Tensor, mask: Tensor) -> list[list[int]]:
    return [row[kept].tolist() for row, kept in zip(values.cpu(), mask.cpu().bool(), strict=True)]


@dataclass(frozen=True)
class Batch:
    """A rank's rollouts, from their sampling until their last update. Checkpoints hold it in TRL's form."""

    prompt_ids: Tensor
    prompt_mask: Tensor
    completion_ids: Tensor
    completion_mask: Tensor  # what is seen
    mask: Tensor  # what is learnt from
    lengths: Tensor  # the tokens that a row adds to a normaliser, even where its group was dropped
    advantages: Tensor
    rollout_tokens: Tensor  # the sum of `lengths` over the whole rollout, on all ranks
    sampler_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None  # None where the weights do not change before the last update
    reference_logprobs: Tensor | None = None

    @classmethod
    def of(
        cls, rollouts: list[Rollout], advantages: list[float | None], mask_cut_off: bool, device: torch.device
    ) -> Self:
        """A rollout whose advantage is None is not learnt from."""
        counted = pad([[m and not (mask_cut_off and r.cut_off) for m in r.loss_mask] for r in rollouts], 0, device)
        is_kept = torch.tensor([advantage is not None for advantage in advantages], device=device)
        sampler_logprobs = pad([rollout.logprobs for rollout in rollouts], torch.nan, device)
        return cls(
            prompt_ids=pad([rollout.prompt_ids for rollout in rollouts], 0, device),
            prompt_mask=pad([[1] * len(rollout.prompt_ids) for rollout in rollouts], 0, device),
            completion_ids=pad([rollout.token_ids for rollout in rollouts], 0, device),
            completion_mask=pad([[1] * len(rollout.token_ids) for rollout in rollouts], 0, device),
            mask=(counted & is_kept[:, None]).long(),
            lengths=counted.sum(1),
            advantages=torch.tensor([advantage or 0.0 for advantage in advantages], device=device),
            rollout_tokens=counted.sum(),
            sampler_logprobs=None if sampler_logprobs.isnan().all() else sampler_logprobs,
        )

    @classmethod
    def joined(cls, batches: list[Self]) -> Self:
        """Parts of one rollout."""
        first = vars(batches[0])
        return cls(**first | {k: torch.cat([vars(each)[k] for each in batches]) for k in first if _has_rows(first[k])})

    @classmethod
    def from_trl(cls, batch: dict[str, Any]) -> Self:
        """Without `tool_mask` and `lengths`, every token of a completion is learnt from."""
        whole = {"tool_mask": batch["completion_mask"], "lengths": batch["completion_mask"].sum(1)} | batch
        names = {name: _TRL_NAMES.get(name, name) for name in cls.__dataclass_fields__}
        return cls(**{ours: whole[theirs] for ours, theirs in names.items() if theirs in whole})

    def to_trl(self) -> dict[str, Tensor]:
        return {_TRL_NAMES.get(name, name): value for name, value in vars(self).items() if value is not None}

    def __len__(self) -> int:
        return len(self.advantages)

    def select(self, rows: Sequence[int]) -> Self:
        return type(self)(**{k: value[list(rows)] if _has_rows(value) else value for k, value in vars(self).items()})

    def examples(self) -> list[Example]:
        labels = self.completion_ids.masked_fill(self.mask == 0, IGNORED)
        prompts = _unpadded(self.prompt_ids, self.prompt_mask)
        ends = zip(*(_unpadded(each, self.completion_mask) for each in (self.completion_ids, labels)), strict=True)
        return [
            {"input_ids": prompt + ids, "labels": [IGNORED] * len(prompt) + learnt, "row": row}
            for row, (prompt, (ids, learnt)) in enumerate(zip(prompts, ends, strict=True))
        ]

    def of_completions(self, values: Tensor) -> Tensor:
        """From a value for each next token of `examples`, those of the completions, shaped as `mask`."""
        columns = self.prompt_mask.sum(1, keepdim=True) - 1 + torch.arange(self.mask.shape[1], device=values.device)
        return values.gather(1, columns.clamp(max=values.shape[1] - 1)) * self.mask
