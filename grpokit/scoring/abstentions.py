"""Decide what a reward's None counts as in training, so that a model gains nothing by causing one.

- None for a whole group says that the reward does not apply to the row. It adds nothing to any of the completions.
- None beside scored completions says that this one could not be scored. It counts just below the worst of them.
- A call that failed says nothing about the completion, which is left out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat

from grpokit.rollout.groups import Group, Rollout, rollouts_of
from grpokit.scoring.rewards import weighted_total

MARGIN = 0.01  # so that being unscored loses even where all the others earn the same


def _worst(values: Sequence[float], weight: float) -> float:
    """Return a value just worse than all of these, which is higher where the weight is negative. NaNs are ignored."""
    given = [value for value in values if not math.isnan(value)]
    if not given:
        return math.nan
    return min(given) - MARGIN if weight >= 0 else max(given) + MARGIN


def _counted(rollouts: list[Rollout], weights: Sequence[float] | None) -> list[Rollout]:
    """Fill in `counted` and `reward` for rollouts that are compared with each other."""
    columns = zip(*(rollout.rewards for rollout in rollouts), strict=True)
    worst = list(map(_worst, columns, chain(weights or (), repeat(1.0))))

    def count(rollout: Rollout) -> Rollout:
        pairs = zip(rollout.rewards, worst, strict=True)
        values = [fallback if math.isnan(value) else value for value, fallback in pairs]
        if rollout.failed:
            values = [math.nan] * len(values)
        return replace(rollout, counted=values, reward=weighted_total(values, weights) or 0.0)

    return list(map(count, rollouts))


def with_totals(groups: list[Group], weights: Sequence[float] | None) -> list[Group]:
    """Give each rollout its `counted` values and their total. Groups of one are compared across the whole batch."""
    batch = rollouts_of(groups)
    if len(batch) == len(groups):
        counted = _counted(batch, weights)
        return [Group(group.problem, [rollout]) for group, rollout in zip(groups, counted, strict=True)]
    return [Group(group.problem, _counted(group.rollouts, weights)) for group in groups]


def ranked_last(group: Group, are_barred: list[bool], weights: Sequence[float] | None) -> Group:
    """Lower each barred rollout that would count above an unbarred one to just below all the unbarred ones.

    Where every scored rollout is barred, they are all lowered to the lowest.
    """
    pairs = [
        (rollout, is_barred and rollout.is_scored)
        for rollout, is_barred in zip(group.rollouts, are_barred, strict=True)
    ]
    others = [rollout for rollout, is_barred in pairs if rollout.is_scored and not is_barred]
    if not any(is_barred for _, is_barred in pairs):
        return group
    lowest = min(others or group.scored, key=lambda rollout: rollout.reward)
    columns = zip(lowest.counted, chain(weights or (), repeat(1.0)), strict=False)
    counted = [_worst([value], weight) for value, weight in columns] if others else lowest.counted
    total = weighted_total(counted, weights) or 0.0
    rollouts = []
    for rollout, is_barred in pairs:
        if is_barred and rollout.reward > lowest.reward:
            rollouts.append(replace(rollout, counted=counted, reward=total))
        else:
            rollouts.append(rollout)
    return Group(group.problem, rollouts)
