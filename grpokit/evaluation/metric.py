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
from grpokit.rollout.groups import Group, rollouts_of
from grpokit.scoring.loading import index_among
from grpokit.scoring.rewards import Reward, RewardError, missing_columns, weighted_total
from grpokit.scoring.scorer import Scorer

COMMON_SHARE = 0.2  # of the problems; a model with no reply that is so common is not just guessing one


def _summary(rows: list[Result], floor: float) -> Scores:
    values = per_problem(rows, lambda row: floor if row["value"] is None else row["value"])
    mean, interval = score_estimate(values, per_problem(rows, itemgetter("weight")))
    return {"n": len(values), "score": mean, "interval": interval}


def _blamed(reward: Reward, place: int, groups: list[Group]) -> set[int]:
    """Return the problems on which the reward's None is the completion's fault, and not the row's.

    Each is tried again with a completion that the reward did score. A row that is not its business gets None again.
    """
    rollouts = rollouts_of(groups)
    unscored = [row for row, each in enumerate(rollouts) if math.isnan(each.rewards[place]) and not each.failed]
    if not (unscored and (lent := next((each for each in rollouts if not math.isnan(each.rewards[place])), None))):
        return set()
    if {"environments", "environment_reward"} & reward.parameters:  # it reads the episode, which cannot be lent
        return set(unscored)
    said: Result = {"text": lent.text, "sequences": lent.sequences, "messages": lent.messages}
    columns = {name: None for group in groups for name in group.problem}  # as in the whole batch
    again = [Group(columns | groups[row].problem, [replace(rollouts[row], **said)]) for row in unscored]
    with suppress(RewardError):
        tried = rollouts_of(Scorer([reward]).score(again))
        return {
            row for row, each in zip(unscored, tried, strict=True) if each.failed or not math.isnan(each.rewards[0])
        }
    return set(unscored)


def metric_results(groups: list[Group], metric: Reward | None, trained: Scorer) -> list[Result]:
    """Score a greedy rollout for each problem, by the metric or else the total of the rewards that are `trained` on."""
    problems = [group.problem for group in groups]
    # Their total is kept beside the metric, to show a reward that rises alone.
    rewards = [] if metric and any(missing_columns(each, problems) for each in trained.rewards) else trained.rewards
    called = [*rewards, metric] if metric and index_among(rewards, metric) is None else rewards
    own = index_among(called, metric)
    groups, places = Scorer(called).score(groups), range(len(rewards)) if own is None else [own]
    blamed = {row for place in places for row in _blamed(called[place], place, groups)}
    blamed |= {row for row, rollout in enumerate(rollouts_of(groups)) if rollout.fault}
    results: list[Result] = []
    for row, rollout in enumerate(rollouts_of(groups)):
        total = None if rollout.failed else weighted_total(rollout.rewards[: len(rewards)], trained.weights)
        value = None if row in blamed else total if own is None else weighted_total([rollout.rewards[own]], None)
        why = None if value is not None else "call" if rollout.failed else "completion" if row in blamed else "row"
        results.append({"value": value, "why_none": "agent" if rollout.never_began else why, "reward": total})
    return results


def constant_results(groups: list[Group], metric: Reward | None, trained: Scorer) -> tuple[str, list[Result]] | None:
    """Score the model's commonest reply on every problem, if it gives that reply to many. Episodes have none."""
    rollouts = rollouts_of(groups)
    text, count = Counter(rollout.text for rollout in rollouts).most_common(1)[0]
    if count < max(2, COMMON_SHARE * len(rollouts)) or any(rollout.messages is not None for rollout in rollouts):
        return None
    common = next(rollout for rollout in rollouts if rollout.text == text)
    results = metric_results([Group(group.problem, [common]) for group in groups], metric, trained)
    return text, [{"constant_value": result["value"]} for result in results]


def summarise_metric(results: list[Result], name: str, columns: list[str] | None) -> Scores:
    values = [result["value"] for result in results]
    if not (counted := [result for result in results if result["why_none"] in (None, "completion")]):
        warn(f"{name} is None for every held-out problem, which counts as 0.")
    summary = partial(_summary, floor=lowest_score(values))
    whole, found = summary(counted or results), {"measure": "score", "metric": name, "unscored": values.count(None)}
    found |= {"score": whole["score"], "intervals": {"score": whole["interval"]}}
    return found | breakdowns(counted, columns, summary)
