"""TRL's `DPOTrainer`, on pairs from a file or from rollouts."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import use_adapter

from grpokit.data.examples import Example, example_of, reply_example
from grpokit.data.problems import Problem
from grpokit.models.forward import IGNORED
from grpokit.rollout.groups import Group
from grpokit.training.examples import ExampleTrainer
from grpokit.types import Model
from grpokit.upstream.workarounds import stock_trainer

DPOTrainer: Any = stock_trainer("dpo_trainer", "DPOTrainer")
SIDES = ("chosen", "rejected")


def _pair(prompt_ids: list[int], chosen_ids: list[int], rejected_ids: list[int]) -> Example:
    """As TRL's collator takes it. `input_ids` and `labels` only say how much room it needs in a pass."""
    example = example_of(prompt_ids, chosen_ids + rejected_ids)
    return example | {"prompt_ids": prompt_ids, "chosen_ids": chosen_ids, "rejected_ids": rejected_ids}


class PreferenceTrainer(ExampleTrainer, DPOTrainer):
    """Takes a config and a plan, and then the arguments of TRL's trainer.

    With `reward_funcs`, the data holds problems, and `choose` picks a chosen and a rejected completion from each group.
    """

    filler = _pair([0], [0], [0])

    def from_rows(self, rows: list[Problem]) -> list[Example]:
        pairs = []
        for row in rows:
            chosen, rejected = (reply_example(self.sampler.codec, row["prompt"], row[side][0]) for side in SIDES)
            start = min(chosen["labels"].count(IGNORED), rejected["labels"].count(IGNORED))
            pairs.append(_pair(chosen["input_ids"][:start], chosen["input_ids"][start:], rejected["input_ids"][start:]))
        return pairs

    def from_groups(self, groups: list[Group]) -> list[Example]:
        pairs = self.chosen(groups, SIDES)
        return [_pair(best.prompt_ids, best.token_ids, worst.token_ids) for best, worst in pairs]

    def size(self, example: Example) -> int:
        return 1

    @torch.no_grad()
    def _reference_logprobs(self, input_ids: Tensor, attention_mask: Tensor, completion_mask: Tensor) -> Tensor:
        """TRL's own method would add a hook to the model at each call, under gradient checkpointing."""
        has_copy, labels = self.ref_model is not None, input_ids.masked_fill(completion_mask == 0, IGNORED)
        run = self.stand_in(self.ref_model if has_copy else self.model)
        with nullcontext() if has_copy else use_adapter(self.model, "ref"), self.accelerator.autocast():
            return run(input_ids=input_ids, attention_mask=attention_mask, labels=labels).log_probs.sum(1)

    def pass_loss(self, model: Model, examples: list[Example], weight: float, step: list[Example]) -> Tensor:
        batch = {name: value.to(self.args.device) for name, value in self.data_collator(examples).items()}
        batch["ref_chosen_logps"], batch["ref_rejected_logps"] = self._reference_logprobs(**batch).chunk(2)
        self.precompute_ref_logps = True

        def mean_length(pairs: list[Example]) -> float:
            return sum(len(pair["chosen_ids"]) for pair in pairs) / len(pairs)

        # TRL's likelihood term is a mean over the pass's tokens. This makes it one over the step's.
        correction = mean_length(examples) / mean_length(step or examples)
        terms = zip(self.loss_types, self.args.loss_weights or [1.0] * len(self.loss_types), strict=True)
        self.loss_weights = [share * (correction if name == "sft" else 1) for name, share in terms]
        return self.compute_loss(self.stand_in(model), batch) * weight
