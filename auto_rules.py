"""The rules by which a GRPO run sets what you left unset. Edit them here: a run prefers the working directory's file.

The library measures, and these functions decide. docs/auto.md explains the main ones. Every rank calls them with the
same values, so they must not draw random numbers.
"""

from __future__ import annotations

import math
from typing import Any

# The learning rate and the number of steps


def first_rate(width: int, lora_alpha: float | None, groups: int = 8) -> float:
    """Return GRPO's peak rate, for a model of this hidden size. Without an adapter, `lora_alpha` is None.

    The gradient of a step with few groups is mostly noise, so such a step may go less far.
    """
    rate = 3e-4 * 16 / lora_alpha if lora_alpha else 1e-5
    return rate * min(1, 1024 / width) * math.sqrt(min(groups, 16) / 8)


def groups_per_step(rows: int) -> int:
    """Return the groups of a step. On real problems most have no signal, so a step of a few would often be empty."""
    return 8 if rows >= 64 else 2


def momentum(steps: int) -> float:
    """Return Adam's beta1. In a short run, a long memory would keep pushing after a mistake has been mended."""
    return min(max(1 - 6 / steps, 0.6), 0.9)


def least_epochs(steps_per_epoch: int) -> int:
    """Return how often to go through the data at most, so that a small set still gives 60 steps."""
    return math.ceil(60 / steps_per_epoch)


# When GRPO ends


def steps_between_scores(validation_rows: int, rollouts_per_step: int) -> int:
    """Return the steps between two validation scores, so that those take about a tenth of the sampling."""
    return max(5, math.ceil(10 * validation_rows / rollouts_per_step))


def _share_with_signal(steps: list[dict[str, float]]) -> float:
    groups = sum(step["groups_sampled"] for step in steps)
    return sum(step["signal_rate"] * step["groups_sampled"] for step in steps) / groups if groups else 0.0


def is_solved(steps: list[dict[str, float]]) -> bool:
    """Say whether the latest 40 groups have had next to no signal, and nearly every answer right where known."""
    count = math.ceil(40 / steps[-1]["groups_sampled"]) if steps else 1
    if len(latest := steps[-count:]) < count:
        return False
    if "accuracy" in latest[-1]:
        return _share_with_signal(latest) < 0.1 and min(step["accuracy"] for step in latest) > 0.9
    return _share_with_signal(steps) == 0


def has_stopped_gaining(since_best: int, scores: int, steps: list[dict[str, float]]) -> bool:
    """Say whether to end, when so many of the validation scores have followed the best one.

    A reward that is still rare has had no chance to show a gain.
    """
    return since_best >= max(4, scores / 2) and _share_with_signal(steps) >= 0.1


# Whether there is a warm start, and on what

FIRST_GROUPS, FIRST_GROUP_SIZE = 16, 4  # the rollouts that show what the model can do
MIN_OWN_REPLIES = 4


def is_already_solved(score: Any) -> bool:
    """Say whether the untouched model needs no warm start, from its score on the validation rows."""
    return score.measure == "accuracy" and score.strict_value >= 0.97


def needs_warm_start(right: list[list[bool]]) -> bool:
    """Say whether too few first rollouts are right to learn from. `right` has a list for each group."""
    share = sum(map(sum, right)) / sum(map(len, right))
    mixed = sum(any(group) and not all(group) for group in right) / len(right)
    return share < 0.15 or (share < 0.6 and mixed < 0.2)  # one answer for every row is often right, and teaches nothing


def prefers_calculations(right_share: float) -> bool:
    """Say whether a model that is so often right, with tags ignored, learns more from calculations than from itself."""
    return right_share < 0.4


def should_sample_more(replies: int, rows_tried: int) -> bool:
    """Say whether to look for more of the model's own right replies. It gives up soon where there are next to none."""
    return replies < 32 and rows_tried < (256 if replies >= rows_tried / 16 else 48)


# The supervised steps

WARM_BATCH, RETAINED_BATCH = 8, 2  # a step's replies, and its ordinary prompts
WARM_UP_STEPS = 4
TRIAL_STEPS = 9  # a run with a lower max_steps is a trial, which takes few supervised steps and validation rows


def warm_rate(rate: float) -> float:
    """Return the peak rate of the supervised steps, from what `first_rate` gives for 8 groups."""
    return rate * 10 / 3


def fixed_warm_steps(steps_per_epoch: int) -> int:
    """Return the steps to take where no validation row has a reply to check them by, as with the model's own."""
    return max(30, 3 * steps_per_epoch)


def most_warm_steps(steps_per_epoch: int) -> int:
    return max(600, 12 * steps_per_epoch)


def warm_score_steps(steps_per_epoch: int, most: int, takes_working: bool) -> list[int]:
    """Return the steps that get a validation score. The gaps grow, so that a gain in one stands out from the noise."""
    steps = [gap := 20 if takes_working else min(max(steps_per_epoch, 16), 100)]
    while steps[-1] < most:
        steps.append(steps[-1] + max(gap, steps[-1] // 2))
    return steps


def plateau(scores: list[Any], takes_working: bool) -> int | None:
    """Return the step of the first validation score that had neither the best value nor a clearly lower loss.

    Where answers are worked out, the stage has done its job once GRPO has enough right ones to learn from.
    """
    for index, score in enumerate(scores[1:], 1):
        losses = [each.loss for each in scores[:index] if each.loss is not None]
        has_lower_loss = losses and score.loss is not None and 0.002 < score.loss < 0.98 * min(losses)
        has_signal = takes_working and (score.strict_value or 0) >= 0.25
        if has_signal or not (score.is_best or has_lower_loss):
            return score.step
    return None


def cooldown(plateau: int | None, most: int) -> tuple[int, int]:
    """Return the steps between which the rate falls to 0. Much of the gain comes then, so it follows any plateau."""
    if plateau is None or plateau > 2 * most // 3:
        return 2 * most // 3, most
    return plateau, plateau + max(8, plateau // 2)


# How max_minutes is shared out


def rows_in_budget(seconds: float, seconds_per_row: float) -> tuple[int, int]:
    """Return how many held-out rows and how many validation rows one score may take, in a run of so many seconds."""
    return max(32, int(0.15 * seconds / seconds_per_row)), max(24, int(0.05 * seconds / seconds_per_row))


def warm_start_share(takes_working: bool) -> float:
    """Return the share of the spare time that the warm start may take. On labels and spans it gives nearly all."""
    return 0.5 if takes_working else 1.0
