"""Sample groups of completions across the ranks, and describe them for the logs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object

from grpokit.answers.judge import is_correct, is_leniently_correct
from grpokit.config.keys import SharedConfig
from grpokit.data.problems import Problem
from grpokit.models.libraries import captured_output
from grpokit.ranks import rank_slice
from grpokit.rollout.engine import Completion
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.rewards import RewardError


@dataclass
class Rollout:
    """One scored completion. Recipes may rely on `text`, `reward` and `cut_off`."""

    prompt_ids: list[int]
    completion: Completion
    text: str
    cut_off: bool
    correct: bool
    lenient_correct: bool
    formatted: bool
    rewards: list[float] = field(default_factory=list)  # NaN where a reward abstains
    reward: float = 0.0  # their weighted sum
    advantage: float | None = None  # None where the recipe has none, or dropped the group


@dataclass
class Group:
    problem: Problem
    rollouts: list[Rollout]

    @property
    def scored(self) -> list[Rollout]:
        """Without those on which every reward abstains: as in TRL's advantages, they do not count as 0."""
        return [rollout for rollout in self.rollouts if not all(map(math.isnan, rollout.rewards))]

    @property
    def has_signal(self) -> bool:
        return len({rollout.reward for rollout in self.scored}) > 1


def _roll_out(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> list[Rollout]:
    """One completion for each of this rank's rows, judged but not yet rewarded."""
    prompt_ids, layout = sampler.codec.encode([row["prompt"] for row in rows]), config.answer_format
    with captured_output(config.verbose):
        completions = sampler.generate(prompt_ids)
    rollouts = []
    for row, ids, completion in zip(rows, prompt_ids, completions, strict=True):
        text, cut_off = sampler.text(ids, completion.token_ids), sampler.is_cut_off(completion.token_ids)
        correct = is_correct(text, row.get("answer"), layout.answer_tag)
        lenient = correct or is_leniently_correct(text, row.get("answer"), layout.answer_tag)
        rollouts.append(Rollout(ids, completion, text, cut_off, correct, lenient, layout.matches(text)))
    return rollouts


def raise_on_all_ranks(faults: list[RewardError]) -> None:
    """Every rank brings the faults that its rewards met, if any, so that all of them save and stop together."""
    if messages := gather_object(list(map(str, faults))):
        raise RewardError(messages[0]) from next(iter(faults), None)


def scored_groups(
    trainer: Any, problems: list[Problem], size: int, reward: Callable[[list[Problem], list[Rollout]], None]
) -> list[Group]:
    """A group for each problem. Each rank samples its share and has `reward` fill in the rewards; all get the whole."""
    rows = rank_slice([problem for problem in problems for _ in range(size)])
    with trainer.timed("rollout"):
        rollouts = _roll_out(trainer.sampler, rows, trainer.run_config)
    with trainer.timed("reward"):
        reward(rows, rollouts)
    rollouts = gather_object(rollouts)
    return [Group(problem, rollouts[index * size :][:size]) for index, problem in enumerate(problems)]


def answer_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    return {
        "accuracy": fmean(rollout.correct for rollout in rollouts),
        "lenient_accuracy": fmean(rollout.lenient_correct for rollout in rollouts),
        "format_rate": fmean(rollout.formatted for rollout in rollouts),
    }


def logged_samples(groups: list[Group], reward_names: list[str], step: int, first: int = 0) -> list[dict[str, Any]]:
    """The rows of samples.jsonl. `first` is the number of the first group."""
    return [
        {
            "step": step,
            "group": index,
            "prompt": group.problem["prompt"],
            "completion": rollout.text,
            "answer": group.problem.get("answer"),
            "correct": rollout.correct,
            "formatted": rollout.formatted,
            "rewards": {
                name: None if math.isnan(value) else value
                for name, value in zip(reward_names, rollout.rewards, strict=True)
            },
            "reward": rollout.reward,
            "advantage": rollout.advantage,
        }
        for index, group in enumerate(groups, first)
        for rollout in group.rollouts
    ]
