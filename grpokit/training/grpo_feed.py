"""GRPO's feed. It turns a round of scored groups into examples with advantages, and deals them out as TRL does."""

import math
from collections.abc import Callable
from itertools import compress, groupby
from operator import itemgetter
from statistics import fmean

import torch
from torch import Tensor

from grpokit.errors import InputError
from grpokit.ranks import rank_slice
from grpokit.rollout.groups import Group, Rollout, rollouts_of
from grpokit.tokens.examples import OLD, SAMPLER, Example
from grpokit.tokens.token_ids import IGNORED
from grpokit.training.feeds import Feed, StepInfo
from grpokit.training.group_feed import GroupFeed
from grpokit.training.metrics import token_metrics
from grpokit.training.update import Minibatch
from grpokit.types import State, TrlConfig

Keep = Callable[[Group], bool]
Advantages = Callable[[Tensor, Tensor], Tensor]


class AdvantageFeed(Feed):
    """The feed of GRPO. Its state has the number of batches that were dealt, and the batches of the current round."""

    def __init__(
        self,
        args: TrlConfig,
        groups: GroupFeed,
        *,
        keep: Keep,
        advantages: Advantages,
        add_columns: Callable[[list[Example]], list[Example]],
        log_for_trl: Callable[[list[Group], list[float | None]], None],
        is_separable: bool,
    ) -> None:
        """`add_columns` adds the log-probabilities of the other policies that the loss compares with."""
        super().__init__(args, 0)
        self.batches_per_epoch = groups.selector.rounds_per_epoch * groups.stride
        self.first_state = {"dealt": 0, "batches": []}
        self._groups, self._keep, self._advantages = groups, keep, advantages
        self._add_columns, self._log_for_trl, self._is_separable = add_columns, log_for_trl, is_separable

    def minibatches(self, step: StepInfo, state: State) -> tuple[list[Minibatch], State]:
        stride = self._groups.stride
        minibatches = []
        dealt, batches = state["dealt"], state["batches"]
        end = dealt + step.batches
        normaliser = self._args.per_device_train_batch_size * step.batches
        while dealt < end:  # mostly once; a step may also span several rounds, or go through one again
            if dealt % stride == 0:
                batches = self._next_round(dealt // stride, step)
            most_batches = end - dealt if self._is_separable else 1
            taken = batches[dealt % len(batches) :][:most_batches]
            examples = [example for batch in taken for example in batch]
            minibatches.append(Minibatch(examples, examples, normaliser))
            dealt += len(taken)
        return minibatches, {"dealt": dealt, "batches": batches if dealt % stride else []}

    def end_step(self) -> None:
        if self._groups.prefetcher:
            self._groups.prefetcher.wait()

    def _next_round(self, number: int, step: StepInfo) -> list[list[Example]]:
        """Return this rank's batches of a new round."""
        # Choose the problems, sample and score a group for each, and ask the recipe which groups to keep.
        groups, is_kept = self._groups.take(number, step.progress, self._keep)

        # Ask the recipe for the advantages. Where too few groups were kept, dropped ones count in the normalisers.
        advantages = self._advantages_of(groups, is_kept, step)
        size = self._groups.selector.size
        indices = list(range(len(groups)))
        if len(groups) > size:  # dynamic sampling added some, so the kept groups go first
            indices = sorted(indices, key=lambda index: not is_kept[index])[:size]
        used = [groups[index] for index in indices]
        used_advantages = [value for index in indices for value in advantages[index]]
        self._groups.log(groups, used, step.number, advantages)
        self._log_round(groups, used, used_advantages)

        # Turn this rank's rollouts into examples.
        rollouts = rollouts_of(used)
        mean_length = max(1, sum(map(self._length, rollouts))) / len(rollouts)
        local_indices = rank_slice(list(range(len(rollouts))))
        examples = [
            example | {"row": row}
            for row, index in enumerate(local_indices)
            for example in self._examples(rollouts[index], used_advantages[index], mean_length)
        ]
        examples = self._add_columns(examples)

        # Shuffle the rollouts into batches, as TRL does.
        by_rollout = [list(sequences) for _, sequences in groupby(examples, itemgetter("row"))]
        batches = torch.randperm(len(local_indices)).split(self._args.per_device_train_batch_size)
        return [[example for row in batch.tolist() for example in by_rollout[row]] for batch in batches]

    def _log_round(self, groups: list[Group], used: list[Group], advantages: list[float | None]) -> None:
        log = self._groups.collector.log
        self._log_for_trl(used, advantages)
        log.record(token_metrics(groups, used, advantages, self._args.mask_truncated_completions))
        log.record({"signal_rate": fmean(group.has_signal for group in groups), "groups_sampled": len(groups)})
        log.record({"prompts_skipped": self._groups.selector.skipped})

    def _length(self, rollout: Rollout) -> int:
        """Return the tokens that a rollout adds to a normaliser, which it does even where its group was dropped."""
        return 0 if rollout.cut_off and self._args.mask_truncated_completions else rollout.length

    def _examples(self, rollout: Rollout, advantage: float | None, mean_length: float) -> list[Example]:
        """Return an example for each of a rollout's sequences. They share its advantage and its length."""
        examples = rollout.examples()
        length = self._length(rollout)
        for example in examples:
            example["numbers"] = {
                "advantage": advantage or 0.0,
                "length": length,
                "mean_length": mean_length,
                "share": 1 / len(examples),
            }
            if advantage is None or not length:
                example["labels"] = [IGNORED] * len(example["labels"])
                example["columns"] = {SAMPLER: []}
            if self._groups.prefetcher:  # the weights that sampled are gone, so the sampler's values stand in
                reported = example["columns"][SAMPLER]
                example["columns"] = {OLD: [0.0 if math.isnan(logprob) else logprob for logprob in reported]}
        return examples

    def _advantages_of(self, groups: list[Group], is_kept: list[bool], step: StepInfo) -> list[list[float | None]]:
        """Return each rollout's advantage, and None in a group that is not kept."""
        kept_advantages: list[list[float | None]] = []
        kept = [group.rollouts for group in compress(groups, is_kept)]
        if kept:
            # Single-precision values in double precision, so that the mean of equal rewards is exactly that reward.
            rewards = torch.tensor([[rollout.counted for rollout in group] for group in kept]).double()
            totals = torch.tensor(
                [[rollout.reward if rollout.is_scored else math.nan for rollout in group] for group in kept]
            ).double()
            advantages = self._advantages(rewards, totals)
            if advantages.shape != totals.shape or not advantages.isfinite().all():
                raise InputError(
                    f"The recipe's advantages must be finite and shaped {tuple(totals.shape)}, as (groups, rollouts). "
                    f"At step {step.number + 1} they are {advantages}. Mend that method."
                )
            kept_advantages = advantages.tolist()
        group_size = self._groups.collector.group_size
        return [kept_advantages.pop(0) if verdict else [None] * group_size for verdict in is_kept]
