"""The inputs of a loss: a micro-batch's sequences, with named columns that hold a value for each learnt token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from grpokit.forward.logprobs import pad
from grpokit.tokens.examples import Example
from grpokit.tokens.token_ids import IGNORED


@dataclass
class Batch:
    """A micro-batch of examples, as tensors on one device."""

    examples: list[Example]
    device: torch.device

    def _after_the_prompt(self, rows: list[list[int]], padding: int) -> Tensor:
        starts = (example["prompt_length"] for example in self.examples)
        completions = [row[start:] for row, start in zip(rows, starts, strict=True)]
        return pad(completions, padding, self.device).long()

    @cached_property
    def completion_ids(self) -> Tensor:
        return self._after_the_prompt([example["input_ids"] for example in self.examples], 0)

    @cached_property
    def mask(self) -> Tensor:
        """Return a tensor that is True for each of `completion_ids` that is learnt."""
        return self._after_the_prompt([example["labels"] for example in self.examples], IGNORED) != IGNORED

    @cached_property
    def columns(self) -> dict[str, Tensor]:
        """Each column's values for the learnt tokens, one example after another."""
        columns = {}
        for name in self.examples[0].get("columns", ()):
            values = [value for example in self.examples for value in example.get("columns", {})[name]]
            columns[name] = torch.tensor(values, device=self.device)
        return columns

    def numbers(self, name: str) -> Tensor:
        return torch.tensor([example["numbers"][name] for example in self.examples], device=self.device)

    def by_row(self, values: Tensor) -> Tensor:
        """Lay out one value for each learnt token in the shape of `mask`, with zeros between them."""
        return values.new_zeros(self.mask.shape).masked_scatter(self.mask, values)


@dataclass(frozen=True)
class Rows:
    """The inputs of GRPO's `loss` for one micro-batch. A tensor is (rows, tokens), unless its comment says (rows,)."""

    completion_ids: Tensor
    mask: Tensor  # 1 for a sampled token that is learnt from, and 0 for padding and inserted tokens
    lengths: Tensor  # (rows,): the number of those tokens in the row's rollout, and at least 1
    advantages: Tensor  # (rows,)
    entropy: Tensor  # of the policy, with its gradient
    old_logprobs: Tensor  # under the weights that sampled
    sampler_logprobs: Tensor  # as the engine reported them; where it did not, `old_logprobs`
    reference_logprobs: Tensor | None  # under the policy that the run started from, where beta is set
    columns: Mapping[str, Tensor]  # by name, with those that the recipe asked for
    mean_length: float  # over the whole round, on all ranks
    local_mean_length: float  # over the part of it that this rank learns from in this step
    trl_loss: Callable[[Tensor], Tensor]  # TRL's own loss for these rows, from their log-probabilities
