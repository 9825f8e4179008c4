"""Score groups of rollouts: against the gold answer, and by each reward. Each rank scores its part."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainerState

from grpokit.answers.grader import KIND, is_correct, is_leniently_correct
from grpokit.config.key_groups import PromptKeys
from grpokit.console import warn
from grpokit.data.problems import Problem
from grpokit.data.prompts import mentions
from grpokit.ranks import map_over_ranks
from grpokit.rollout.groups import Group, Rollout, rollouts_of
from grpokit.scoring.abstentions import with_totals
from grpokit.scoring.rewards import FailedCallError, Reward, RewardError, for_rows, reward_arguments
from grpokit.signals import Stopped, stop_together
from grpokit.waiting import MAX_FAILED_BATCHES

SUMMED = "total/"  # a metric whose name starts so is added up over a batch, where others are averaged


def _attempts(groups: list[Group]) -> list[tuple[Problem, Rollout]]:
    return [(group.problem, rollout) for group in groups for rollout in group.rollouts]


def _regrouped(groups: list[Group], rollouts: Iterable[Rollout]) -> list[Group]:
    stream = iter(rollouts)
    return [Group(group.problem, list(islice(stream, len(group.rollouts)))) for group in groups]


def known_labels(groups: list[Group], config: PromptKeys) -> set[str]:
    problems = (group.problem for group in groups)
    return {*config.label_names, *(str(each["answer"]) for each in problems if each.get(KIND) == "label")}


def grade_groups(groups: list[Group], config: PromptKeys) -> list[Group]:
    """Grade by the library's own grader, which no reward can change. Tags count only where the prompt shows them."""
    layout, labels = config.answer_format, known_labels(groups, config)

    def grade(problem: Problem, rollout: Rollout) -> dict[str, Any]:
        correct = is_correct(rollout.text, problem.get("answer"), layout.answer_tag, layout.reasoning_tag, problem)
        lenient = correct or is_leniently_correct(
            rollout.text, problem.get("answer"), layout.answer_tag, problem, labels
        )
        is_asked = mentions(rollout.prompt or problem["prompt"], layout.answer_mark)
        formatted = layout.matches(rollout.text)
        return {"correct": correct if is_asked else lenient, "lenient_correct": lenient, "formatted": formatted}

    grades = map_over_ranks(lambda attempts: [grade(*each) for each in attempts], _attempts(groups))
    return _regrouped(groups, (replace(r, **found) for r, found in zip(rollouts_of(groups), grades, strict=True)))


def _row(problem: Problem, rollout: Rollout) -> Problem:
    if not rollout.prompt:
        return problem
    own = {"environments": rollout.environment, "environment_reward": rollout.environment_reward}
    return problem | own | {"prompt": rollout.prompt, "reply_ids": rollout.turns[-1].token_ids}


@dataclass
class _Call:
    """Of one reward, on some rows of a batch."""

    reward: int
    rows: Sequence[int]
    values: list[float | None] = field(default_factory=list)
    fault: RewardError | None = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    failed: set[int] = field(default_factory=set)  # the places among `rows` for which it reported a failure

    def arguments(self, of_the_batch: dict[str, object]) -> dict[str, Any]:
        return for_rows(of_the_batch, self.rows) | {
            "log_metric": lambda name, value: self.metrics.append((name, float(value))),
            "log_extra": lambda column, values: self.extras.setdefault(column, []).extend(values),
            "report_failure": self.failed.add,
        }


@dataclass
class Job:
    """This rank's calls of the rewards for a batch."""

    groups: list[Group]
    calls: list[_Call]
    arguments: dict[str, Any]


@dataclass
class Scorer:
    """A plain reward gets each rank's part of a batch. An async one gets a group at a time, and all at once."""

    rewards: list[Reward]
    weights: Sequence[float] | None = None
    _failed_batches: dict[int, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [reward.__name__ for reward in self.rewards]

    def score(
        self, groups: list[Group], state: TrainerState | None = None, log_metric: Callable[..., None] = lambda *_: None
    ) -> list[Group]:
        """Score the groups, on every rank. `state` is the trainer's, and `log_metric` gets each value to log."""
        return self.finish(self.work_on(groups, state), log_metric)

    def work_on(self, groups: list[Group], state: TrainerState | None) -> Job:
        job = self.job(groups, state)
        with suppress(Stopped):
            self.work(job)
        return job

    def job(self, groups: list[Group], state: TrainerState | None) -> Job:
        rows, rollouts = [_row(*each) for each in _attempts(groups)], rollouts_of(groups)
        sampled = [each.sampled_ids for each in rollouts]
        arguments = reward_arguments(rows, [each.completion for each in rollouts], sampled, state)
        return Job(groups, self._own_calls(groups), arguments)

    def finish(self, job: Job, log_metric: Callable[..., None]) -> list[Group]:
        """Gather the values from all ranks into the groups. Every rank calls this, after `work`."""
        stop_together()
        groups, rollouts, calls = job.groups, rollouts_of(job.groups), gather_object(job.calls)
        metrics = [*self._failures(calls), *(metric for call in calls for metric in call.metrics)]
        for name in dict(metrics):
            values = [value for each, value in metrics if each == name]
            log_metric(name, sum(values) if name.startswith(SUMMED) else fmean(values))

        scored = [
            replace(rollout, rewards=[math.nan] * len(self.rewards), extras={}, failed=rollout.never_began)
            for rollout in rollouts
        ]
        for call in calls:
            for place, rollout in enumerate(scored[row] for row in call.rows):
                if call.fault or place in call.failed:
                    rollout.failed = True
                elif (value := call.values[place]) is not None and not rollout.fault:
                    rollout.rewards[call.reward] = value
                rollout.extras |= {name: values[place] for name, values in call.extras.items() if place < len(values)}
        return with_totals(_regrouped(groups, scored), self.weights)

    def _own_calls(self, groups: list[Group]) -> list[_Call]:
        ranks, ends = PartialState(), list(accumulate(len(group.rollouts) for group in groups))
        size = math.ceil(ends[-1] / ranks.num_processes)
        part = range(ends[-1])[ranks.process_index * size :][:size]
        whole = list(map(range, [0, *ends], ends))
        by_group: Sequence[Sequence[int]] = whole[ranks.process_index :: ranks.num_processes]
        if any("environments" in reward.parameters for reward in self.rewards):  # only their own rank has them
            by_group = [[row for row in rows if row in part] for rows in whole]
        parts = ((n, by_group if reward.is_async else [part]) for n, reward in enumerate(self.rewards))
        return [_Call(number, rows) for number, each in parts for rows in each if rows]

    def work(self, job: Job) -> Job:
        """Call the rewards, async ones first. This needs no other rank, so a thread may do it."""
        jobs = [(call, self.rewards[call.reward], call.arguments(job.arguments)) for call in job.calls]
        pending = [reward.start(arguments) if reward.is_async else None for _, reward, arguments in jobs]
        try:
            for (call, reward, arguments), future in sorted(
                zip(jobs, pending, strict=True), key=lambda job: bool(job[1])
            ):
                try:
                    call.values = reward.result(arguments, future)
                except RewardError as error:
                    call.fault = error
                    if not future:
                        break
        finally:
            for future in filter(None, pending):
                future.cancel()
        return job

    def _failures(self, calls: list[_Call]) -> Iterator[tuple[str, float]]:
        """Raise a fault on every rank, so that all save and stop together. A failed async call costs only its rows."""
        for call in calls:
            if call.fault and not (self.rewards[call.reward].is_async and isinstance(call.fault, FailedCallError)):
                raise call.fault
        for number, reward in enumerate(self.rewards):
            faults = [call.fault for call in calls if call.reward == number]
            if fault := next(filter(None, faults), None):
                warn(f"{len(list(filter(None, faults)))} of {len(faults)} groups are left out. {fault}")
            # One that has never worked has no benefit of the doubt.
            streak = self._failed_batches.get(number, MAX_FAILED_BATCHES) + 1 if all(faults) else 0
            self._failed_batches[number] = streak
            if fault and streak >= MAX_FAILED_BATCHES:
                raise fault
            if reward.is_async:
                yield f"rewards/{reward.__name__}/failed", fmean(map(bool, faults))
