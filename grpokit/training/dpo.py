"""TRL's `DPOTrainer`, on pairs from a file or from rollouts."""

from typing import Any

import torch
from torch import Tensor

from grpokit.data.problems import Problem
from grpokit.forward.micro_batches import padded
from grpokit.rollout.groups import Group
from grpokit.tokens.examples import Example, example_of, learnt_tokens, side_example
from grpokit.tokens.token_ids import IGNORED
from grpokit.training.recipe_trainer import RecipeTrainer
from grpokit.training.update import Minibatch
from grpokit.types import Model
from grpokit.upstream.workarounds import stock_trainer

DPOTrainer: Any = stock_trainer("dpo_trainer", "DPOTrainer")
SIDES = ("chosen", "rejected")


def _pair(chosen: Example, rejected: Example) -> Example:
    """Join the two sides in one example. Its own tokens only say how much room the pair needs in a micro-batch."""
    start = chosen["prompt_length"]
    ids = chosen["input_ids"] + rejected["input_ids"][rejected["prompt_length"] :]
    return example_of(ids[:start], ids[start:]) | {"pair": [chosen, rejected]}


def _starting_at(start: int, side: Example) -> Example:
    """Return one side of a pair with its prompt ending at `start`. The tokens that leave the prompt are learnt."""
    ids, prompt_length = side["input_ids"], side["prompt_length"]
    labels = ids[start:prompt_length] + side["labels"][prompt_length:]
    return side | example_of(ids[:start], ids[start:], labels)


class PreferenceTrainer(RecipeTrainer, DPOTrainer):
    """The trainer of DPO. It takes a config and a plan, and then the arguments of TRL's `DPOTrainer`.

    With `reward_funcs`, the data holds problems, and `choose` picks a chosen and a rejected completion from each group.
    """

    filler = _pair(RecipeTrainer.filler, RecipeTrainer.filler)

    def from_rows(self, rows: list[Problem]) -> list[Example]:
        pairs = []
        for row in rows:
            sides = [side_example(self.sampler.codec, row["prompt"], row[side]) for side in SIDES]
            start = min(side["prompt_length"] for side in sides)
            pairs.append(_pair(*(_starting_at(start, side) for side in sides)))
        return pairs

    def from_groups(self, groups: list[Group]) -> list[Example]:
        return [_pair(*(side.examples()[-1] for side in pair)) for pair in self.chosen(groups, SIDES)]

    def size(self, example: Example) -> int:
        return 1

    def micro_batch_loss(self, model: Model, examples: list[Example], weight: float, minibatch: Minibatch) -> Tensor:
        sides = [example["pair"][side] for side in (0, 1) for example in examples]
        batch = padded(sides, self.sampler.codec, self.args.device, self.args.pad_to_multiple_of or 1)
        image_batch = batch.pop("image_batch", None)
        # TRL's own way to run the reference would add a hook to the model at each call, under gradient checkpointing.
        with torch.no_grad(), self.reference() as reference, self.accelerator.autocast():
            reference_logprobs = self.stand_in(reference, image_batch)(**batch).log_probs.sum(1)
            batch["ref_chosen_logps"], batch["ref_rejected_logps"] = reference_logprobs.chunk(2)
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        self.precompute_ref_logps = True

        def mean_length(pairs: list[Example]) -> float:
            return sum(learnt_tokens(example["pair"][0]) for example in pairs) / len(pairs)

        # TRL's likelihood term is a mean over the micro-batch's tokens. This makes it a mean over the step's.
        correction = mean_length(examples) / mean_length(minibatch.global_examples or examples)
        loss_weights = self.args.loss_weights or [1.0] * len(self.loss_types)
        terms = zip(self.loss_types, loss_weights, strict=True)
        self.loss_weights = [share * (correction if name == "sft" else 1) for name, share in terms]
        return self.compute_loss(self.stand_in(model, image_batch), batch) * weight
