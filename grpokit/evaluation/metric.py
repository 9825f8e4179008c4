"""Score held-out problems by a reward: `eval_metric`, or the total where the rows have no gold answers."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter

from grpokit.console import warn
from grpokit.evaluation.estimates import score_estimate
from grpokit.evaluation.problem_results import Result, breakdowns, lowest_score, per_problem
from grpokit.evaluation.score_file import Scores
from grpokit.rollout.groups import Group, Rollout, rollouts_of
from grpokit.scoring.loading import index_among
from grpokit.scoring.rewards import Reward, RewardError, missing_columns, weighted_total
from grpokit.scoring.scorer import Scorer

COMMON_SHARE = 0.2  # of the problems; a model with no reply that is so common is not just guessing one


def _summary(rows: list[Result], floor: float) -> Scores:
    values = per_problem(rows, lambda row: floor if row["value"] is None else row["value"])
    mean, interval = score_estimate(values, per_problem(rows, itemgetter("weight")))
    return {"n": len(values), "score": mean, "interval": interval}


def _blamed(reward: Reward, index: int, groups: list[Group]) -> set[int]:
    """Return the problems on which the reward's None is the completion's fault, and not the row's.

    Each is tried again with a completion that the reward did score. A row to which the reward does not apply gets
    None again. `index` is the reward's position in each rollout's rewards.
    """
    rollouts = rollouts_of(groups)
    unscored = [
        row for row, rollout in enumerate(rollouts) if math.isnan(rollout.rewards[index]) and not rollout.failed
    ]
    scored = next((rollout for rollout in rollouts if not math.isnan(rollout.rewards[index])), None)
    if not (unscored and scored):
        return set()
    if {"environments", "environment_reward"} & reward.parameters:  # it reads the episode, which cannot be swapped
        return set(unscored)
    completion: Result = {"text": scored.text, "sequences": scored.sequences, "messages": scored.messages}
    columns = {name: None for group in groups for name in group.problem}  # as in the whole batch
    swapped = [Group(columns | groups[row].problem, [replace(rollouts[row], **completion)]) for row in unscored]
    with suppress(RewardError):
        retried = rollouts_of(Scorer([reward]).score(swapped))
        return {
            row
            for row, rollout in zip(unscored, retried, strict=True)
            if rollout.failed or not math.isnan(rollout.rewards[0])
        }
    return set(unscored)


def _why_none(rollout: Rollout, value: float | None, is_blamed: bool) -> str | None:
    """Name what is at fault where a rollout has no value."""
    if rollout.never_began:
        return "agent"
    if value is not None:
        return None
    if rollout.failed:
        return "call"
    return "completion" if is_blamed else "row"


def metric_results(groups: list[Group], metric: Reward | None, trained: Scorer) -> list[Result]:
    """Score a greedy rollout for each problem, by the metric or else the total of the rewards that are `trained` on."""
    problems = [group.problem for group in groups]
    # The total of the trained rewards is kept beside the metric, to show a reward that rises alone.
    lacks_columns = metric and any(missing_columns(reward, problems) for reward in trained.rewards)
    rewards = [] if lacks_columns else trained.rewards
    called = [*rewards, metric] if metric and index_among(rewards, metric) is None else rewards
    metric_index = index_among(called, metric)
    groups = Scorer(called).score(groups)
    indices = range(len(rewards)) if metric_index is None else [metric_index]
    blamed = {row for index in indices for row in _blamed(called[index], index, groups)}
    blamed |= {row for row, rollout in enumerate(rollouts_of(groups)) if rollout.fault}
    results: list[Result] = []
    for row, rollout in enumerate(rollouts_of(groups)):
        total = None if rollout.failed else weighted_total(rollout.rewards[: len(rewards)], trained.weights)
        value: float | None
        if row in blamed:
            value = None
        elif metric_index is None:
            value = total
        else:
            value = weighted_total([rollout.rewards[metric_index]], None)
        results.append({"value": value, "why_none": _why_none(rollout, value, row in blamed), "reward": total})
    return results


def constant_results(groups: list[Group], metric: Reward | None, trained: Scorer) -> tuple[str, list[Result]] | None:
    """Score the model's commonest reply on every problem, if it gives that reply to many. Episodes have none."""
    rollouts = rollouts_of(groups)
    text, count = Counter(rollout.text for rollout in rollouts).most_common(1)[0]
    has_episodes = any(rollout.messages is not None for rollout in rollouts)
    if count < max(2, COMMON_SHARE * len(rollouts)) or has_episodes:
        return None
    common = next(rollout for rollout in rollouts if rollout.text == text)
    results = metric_results([Group(group.problem, [common]) for group in groups], metric, trained)
    return text, [{"constant_value": result["value"]} for result in results]


def summarise_metric(results: list[Result], name: str, columns: list[str] | None) -> Scores:
    values = [result["value"] for result in results]
    counted = [result for result in results if result["why_none"] in (None, "completion")]
    if not counted:
        warn(f"{name} is None for every held-out problem, which counts as 0.")
    summary = partial(_summary, floor=lowest_score(values))
    overall = summary(counted or results)
    scores: Scores = {
        "measure": "score",
        "metric": name,
        "unscored": values.count(None),
        "score": overall["score"],
        "intervals": {"score": overall["interval"]},
    }
    return scores | breakdowns(counted, columns, summary)
