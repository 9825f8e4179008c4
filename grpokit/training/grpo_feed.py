"""GRPO's feed. It turns a round of scored groups into examples with advantages, and deals them out as TRL does."""

import math
from collections.abc import Callable
from itertools import compress, groupby
from operator import itemgetter
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from grpokit.data.examples import OLD, SAMPLER, Example
from grpokit.errors import InputError
from grpokit.models.forward import IGNORED
from grpokit.ranks import rank_slice
from grpokit.rollout.groups import Group, Rollout, rollouts_of
from grpokit.training.feeds import Feed
from grpokit.training.group_feed import GroupFeed
from grpokit.training.metrics import token_metrics
from grpokit.training.update import Lesson, measured

if TYPE_CHECKING:
    from grpokit.training.grpo import GroupTrainer

Keep = Callable[[Group], bool]
Advantages = Callable[[Tensor, Tensor], Tensor]


class AdvantageFeed(Feed):
    """Its state is the number of batches that were dealt, and the batches of the round in hand."""

    _trainer: "GroupTrainer"

    def __init__(self, groups: GroupFeed, keep: Keep, advantages: Advantages) -> None:
        super().__init__(groups.trainer, 0)
        self._groups, self._keep, self._advantages = groups, keep, advantages
        self.batches_per_epoch = groups.selector.rounds_per_epoch * groups.stride
        self.state = {"dealt": 0, "batches": []}

    def lessons(self, step: int) -> list[Lesson]:
        trainer, stride, lessons = self._trainer, self._groups.stride, []
        dealt, batches = self.state["dealt"], self.state["batches"]
        end = dealt + trainer.current_gradient_accumulation_steps
        total = trainer.args.per_device_train_batch_size * trainer.current_gradient_accumulation_steps
        while dealt < end:  # mostly once; a step may also span several rounds, or go through one again
            if dealt % stride == 0:
                batches = self._next_round(dealt // stride)
            taken = batches[dealt % len(batches) :][: end - dealt if trainer.regroups else 1]
            examples = [example for batch in taken for example in batch]
            lessons.append(Lesson(examples, examples, total))
            dealt += len(taken)
        self.state = {"dealt": dealt, "batches": batches if dealt % stride else []}
        return lessons

    def _next_round(self, number: int) -> list[list[Example]]:
        trainer, args, size = self._trainer, self._trainer.args, self._groups.selector.size
        groups, is_kept = self._groups.take(number, self._keep)
        advantages = self._weigh(groups, is_kept)
        # Groups that were dropped make up the number where too few were kept. They count only in normalisers.
        places = sorted(range(len(groups)), key=lambda n: len(groups) > size and not is_kept[n])[:size]
        used, by_rollout = [groups[n] for n in places], [value for n in places for value in advantages[n]]
        self._groups.log(groups, used, advantages)
        trainer.log_for_trl(used, by_rollout)
        trainer.record(token_metrics(groups, used, by_rollout, args.mask_truncated_completions))
        signal = fmean(group.has_signal for group in groups)
        trainer.record(
            {"signal_rate": signal, "groups_sampled": len(groups), "prompts_skipped": self._groups.selector.skipped}
        )

        rollouts = rollouts_of(used)
        mean_length = max(1, sum(map(self._length, rollouts))) / len(rollouts)
        own = [self._examples(rollouts[n], by_rollout[n], mean_length) for n in rank_slice(list(range(len(rollouts))))]
        examples = [example | {"row": n} for n, sequences in enumerate(own) for example in sequences]
        examples = measured(trainer, examples, trainer.measure) if trainer.needs_columns else examples
        shuffled = torch.randperm(len(own)).split(args.per_device_train_batch_size)
        by_row = [list(sequences) for _, sequences in groupby(examples, itemgetter("row"))]
        return [[example for n in batch.tolist() for example in by_row[n]] for batch in shuffled]

    def _length(self, rollout: Rollout) -> int:
        """Return the tokens that a rollout adds to a normaliser, which it does even where its group was dropped."""
        return 0 if rollout.cut_off and self._trainer.args.mask_truncated_completions else rollout.length

    def _examples(self, rollout: Rollout, advantage: float | None, mean_length: float) -> list[Example]:
        """Return an example for each of a rollout's sequences. They share its advantage and its length."""
        examples, length = rollout.examples(), self._length(rollout)
        for example in examples:
            example["numbers"] = {"advantage": advantage or 0.0, "length": length, "mean_length": mean_length}
            example["numbers"]["share"] = 1 / len(examples)
            if advantage is None or not length:
                example["labels"], example["columns"] = [IGNORED] * len(example["labels"]), {SAMPLER: []}
            if self._groups.ahead:  # the weights that sampled are gone
                example["columns"] = {OLD: [0.0 if math.isnan(v) else v for v in example["columns"][SAMPLER]]}
        return examples

    def _weigh(self, groups: list[Group], is_kept: list[bool]) -> list[list[float | None]]:
        """Return each rollout's advantage, and None in a group that is not kept."""
        found: list[list[float | None]] = []
        if kept := [group.rollouts for group in compress(groups, is_kept)]:
            # Single-precision values in double precision, so that the mean of equal rewards is exactly that reward.
            rewards = torch.tensor([[each.counted for each in group] for group in kept]).double()
            totals = torch.tensor([[each.reward if each.is_scored else math.nan for each in g] for g in kept]).double()
            advantages = self._advantages(rewards, totals)
            if advantages.shape != totals.shape or not advantages.isfinite().all():
                raise InputError(
                    f"The recipe's advantages must be finite and shaped {tuple(totals.shape)}, as (groups, rollouts). "
                    f"At step {self._trainer.state.global_step + 1} they are {advantages}. Mend that method."
                )
            found = advantages.tolist()
        return [found.pop(0) if verdict else [None] * self._groups.group_size for verdict in is_kept]
