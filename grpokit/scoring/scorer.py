"""Score groups of rollouts: against the gold answer, and by each reward. Each rank scores its part."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerState

from grpokit.answers.format import AnswerFormat
from grpokit.answers.judge import is_correct, is_leniently_correct
from grpokit.data.problems import Problem
from grpokit.ranks import map_over_ranks
from grpokit.rollout.groups import Group, Rollout
from grpokit.scoring.rewards import Reward, RewardError, reward_arguments, weighted_total

Attempts = list[tuple[Problem, Rollout]]


def _mapped(work: Callable[[Attempts], list[Rollout]], groups: list[Group]) -> list[Group]:
    done = iter(map_over_ranks(work, [(group.problem, rollout) for group in groups for rollout in group.rollouts]))
    return [Group(group.problem, list(islice(done, len(group.rollouts)))) for group in groups]


def graded(groups: list[Group], layout: AnswerFormat) -> list[Group]:
    """By the library's own judge, which no reward can change."""

    def grade(problem: Problem, rollout: Rollout) -> Rollout:
        correct = is_correct(rollout.text, problem.get("answer"), layout.answer_tag)
        lenient = correct or is_leniently_correct(rollout.text, problem.get("answer"), layout.answer_tag)
        return replace(rollout, correct=correct, lenient_correct=lenient, formatted=layout.matches(rollout.text))

    return _mapped(lambda attempts: [grade(*attempt) for attempt in attempts], groups)


@dataclass
class Scorer:
    rewards: list[Reward]
    weights: Sequence[float] | None = None

    @property
    def names(self) -> list[str]:
        return [reward.__name__ for reward in self.rewards]

    def score(
        self, groups: list[Group], state: TrainerState | None = None, log_metric: Callable[..., None] | None = None
    ) -> list[Group]:
        """`state` is the trainer's. `log_metric` gets each name and value that a reward logs, on any rank."""

        def score_part(attempts: Attempts) -> list[Rollout]:
            rows, rollouts = [row for row, _ in attempts], [rollout for _, rollout in attempts]
            metrics: list[tuple[str, float]] = []
            extras: dict[str, list[Any]] = {}
            arguments = reward_arguments(rows, [r.text for r in rollouts], [r.token_ids for r in rollouts], state) | {
                "log_metric": lambda name, value: metrics.append((name, float(value))),
                "log_extra": lambda column, values: extras.setdefault(column, []).extend(values),
            }
            columns = self._call(arguments)
            for name, value in gather_object(metrics):
                if log_metric:
                    log_metric(name, value)
            return [
                replace(
                    rollout,
                    rewards=[math.nan if column[row] is None else column[row] for column in columns],
                    reward=weighted_total([column[row] for column in columns], self.weights) or 0.0,
                    extras={name: values[row] for name, values in extras.items() if row < len(values)},
                )
                for row, rollout in enumerate(rollouts)
            ]

        return _mapped(score_part, groups)

    def _call(self, arguments: dict[str, Any]) -> list[list[Any]]:
        """One rank's fault is raised on all, so that they save and stop together."""
        fault, columns = None, []
        try:
            columns = [reward(**arguments) for reward in self.rewards]
        except RewardError as error:
            fault = error
        if messages := gather_object([str(fault)] if fault else []):
            raise RewardError(messages[0]) from fault
        return columns
