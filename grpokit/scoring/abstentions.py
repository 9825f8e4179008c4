"""Decide what a reward's None counts as in training, so that a model gains nothing by causing one.

- None for a whole group says that the row is not the reward's business. It adds nothing to any of them.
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
    given = [value for value in values if not math.isnan(value)]
    return math.nan if not given else min(given) - MARGIN if weight >= 0 else max(given) + MARGIN


def _counted(rollouts: list[Rollout], peers: list[Rollout], weights: Sequence[float] | None) -> list[Rollout]:
    columns = zip(*(peer.rewards for peer in peers), strict=True)
    worst = list(map(_worst, columns, chain(weights or (), repeat(1.0))))

    def count(rollout: Rollout) -> Rollout:
        pairs = zip(rollout.rewards, worst, strict=True)
        values = [math.nan if rollout.failed else low if math.isnan(own) else own for own, low in pairs]
        return replace(rollout, counted=values, reward=weighted_total(values, weights) or 0.0)

    return list(map(count, rollouts))


def with_totals(groups: list[Group], weights: Sequence[float] | None) -> list[Group]:
    """Give each rollout its `counted` values and their total. One with no group is compared with its whole batch."""
    batch = rollouts_of(groups)
    if len(batch) == len(groups):
        return [Group(each.problem, [one]) for each, one in zip(groups, _counted(batch, batch, weights), strict=True)]
    return [Group(group.problem, _counted(group.rollouts, group.rollouts, weights)) for group in groups]


def ranked_last(group: Group, are_barred: list[bool], weights: Sequence[float] | None) -> Group:
    """Have each barred rollout that would count above another one count just below them all.

    Where all are barred, none counts above another.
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
    lowered = (
        replace(each, counted=counted, reward=total) if is_barred and each.reward > lowest.reward else each
        for each, is_barred in pairs
    )
    return Group(group.problem, list(lowered))
