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

SUMMED = "total/"  # a metric with this prefix is summed over a batch; the others are averaged


def _with_problems(groups: list[Group]) -> list[tuple[Problem, Rollout]]:
    return [(group.problem, rollout) for group in groups for rollout in group.rollouts]


def _regrouped(groups: list[Group], rollouts: Iterable[Rollout]) -> list[Group]:
    stream = iter(rollouts)
    return [Group(group.problem, list(islice(stream, len(group.rollouts)))) for group in groups]


def known_labels(groups: list[Group], config: PromptKeys) -> set[str]:
    problems = (group.problem for group in groups)
    gold_labels = (str(problem["answer"]) for problem in problems if problem.get(KIND) == "label")
    return {*config.label_names, *gold_labels}


def grade_groups(groups: list[Group], config: PromptKeys) -> list[Group]:
    """Grade by the library's own grader, which no reward can change. Tags count only where the prompt shows them."""
    layout = config.answer_format
    labels = known_labels(groups, config)

    def grade(problem: Problem, rollout: Rollout) -> dict[str, Any]:
        gold = problem.get("answer")
        correct = is_correct(rollout.text, gold, layout.answer_tag, layout.reasoning_tag, problem)
        lenient = correct or is_leniently_correct(rollout.text, gold, layout.answer_tag, problem, labels)
        is_asked = mentions(rollout.prompt or problem["prompt"], layout.answer_mark)
        formatted = layout.matches(rollout.text)
        return {"correct": correct if is_asked else lenient, "lenient_correct": lenient, "formatted": formatted}

    grades = map_over_ranks(lambda pairs: [grade(*pair) for pair in pairs], _with_problems(groups))
    graded = (replace(rollout, **fields) for rollout, fields in zip(rollouts_of(groups), grades, strict=True))
    return _regrouped(groups, graded)


def _row(problem: Problem, rollout: Rollout) -> Problem:
    """Return the row that the rewards see: the problem, with the prompt and environment of an episode if any."""
    if not rollout.prompt:
        return problem
    own = {"environments": rollout.environment, "environment_reward": rollout.environment_reward}
    return problem | own | {"prompt": rollout.prompt, "reply_ids": rollout.turns[-1].token_ids}


@dataclass
class _Call:
    """One call of one reward function on some completions of a batch, with what it returned and logged."""

    reward: int  # the index of the reward
    rows: Sequence[int]  # the indices of the completions in the batch
    values: list[float | None] = field(default_factory=list)
    fault: RewardError | None = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    failed: set[int] = field(default_factory=set)  # the indices into `rows` for which it reported a failure

    def arguments(self, batch_arguments: dict[str, object]) -> dict[str, Any]:
        return for_rows(batch_arguments, self.rows) | {
            "log_metric": lambda name, value: self.metrics.append((name, float(value))),
            "log_extra": lambda column, values: self.extras.setdefault(column, []).extend(values),
            "report_failure": self.failed.add,
        }


@dataclass
class Job:
    """The reward calls that this rank makes for one batch, with the batch's groups and keyword arguments."""

    groups: list[Group]
    calls: list[_Call]
    arguments: dict[str, Any]


@dataclass
class Scorer:
    """The runner of a list of reward functions, which shares their calls between the ranks and totals their values.

    A synchronous reward is called once on each rank's part of a batch. An async reward is called once for each
    group, and those calls run concurrently.
    """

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
        rows = [_row(problem, rollout) for problem, rollout in _with_problems(groups)]
        rollouts = rollouts_of(groups)
        sampled_ids = [rollout.sampled_ids for rollout in rollouts]
        completions = [rollout.completion for rollout in rollouts]
        arguments = reward_arguments(rows, completions, sampled_ids, state)
        return Job(groups, self._own_calls(groups), arguments)

    def finish(self, job: Job, log_metric: Callable[..., None]) -> list[Group]:
        """Gather the values from all ranks into the groups. Every rank calls this, after `work`."""
        stop_together()
        rollouts = rollouts_of(job.groups)
        calls = gather_object(job.calls)
        metrics = [*self._failures(calls), *(metric for call in calls for metric in call.metrics)]
        for name in dict(metrics):
            values = [value for key, value in metrics if key == name]
            log_metric(name, sum(values) if name.startswith(SUMMED) else fmean(values))

        scored = [
            replace(rollout, rewards=[math.nan] * len(self.rewards), extras={}, failed=rollout.never_began)
            for rollout in rollouts
        ]
        for call in calls:
            for index, row in enumerate(call.rows):
                rollout = scored[row]
                if call.fault or index in call.failed:
                    rollout.failed = True
                else:
                    value = call.values[index]
                    if value is not None and not rollout.fault:
                        rollout.rewards[call.reward] = value
                rollout.extras |= {name: column[index] for name, column in call.extras.items() if index < len(column)}
        return with_totals(_regrouped(job.groups, scored), self.weights)

    def _own_calls(self, groups: list[Group]) -> list[_Call]:
        """Return the calls that fall to this rank."""
        ranks = PartialState()
        ends = list(accumulate(len(group.rollouts) for group in groups))
        size = math.ceil(ends[-1] / ranks.num_processes)
        local_rows = range(ends[-1])[ranks.process_index * size :][:size]
        group_rows = list(map(range, [0, *ends], ends))
        by_group: Sequence[Sequence[int]] = group_rows[ranks.process_index :: ranks.num_processes]
        if any("environments" in reward.parameters for reward in self.rewards):
            # An environment exists only on the rank that sampled its rollout.
            by_group = [[row for row in rows if row in local_rows] for rows in group_rows]
        calls: list[_Call] = []
        for index, reward in enumerate(self.rewards):
            rows_by_call = by_group if reward.is_async else [local_rows]
            calls += [_Call(index, rows) for rows in rows_by_call if rows]
        return calls

    def work(self, job: Job) -> Job:
        """Call the rewards. This needs no other rank, so a thread may do it."""
        jobs = [(call, self.rewards[call.reward], call.arguments(job.arguments)) for call in job.calls]
        # The async calls start first and are awaited last, so that they overlap with the synchronous ones.
        pending = [reward.start(arguments) if reward.is_async else None for _, reward, arguments in jobs]
        try:
            async_last = sorted(zip(jobs, pending, strict=True), key=lambda pair: bool(pair[1]))
            for (call, reward, arguments), future in async_last:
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
        """Yield the share of each async reward's calls that failed. Such a failure costs only that call's completions.

        Any other fault, or too many failed batches in a row, is raised on every rank, so that all save and stop
        together.
        """
        for call in calls:
            if call.fault and not (self.rewards[call.reward].is_async and isinstance(call.fault, FailedCallError)):
                raise call.fault
        for index, reward in enumerate(self.rewards):
            faults = [call.fault for call in calls if call.reward == index]
            errors = list(filter(None, faults))
            if errors:
                warn(f"{len(errors)} of {len(faults)} groups are left out. {errors[0]}")
            # A reward that has never worked starts at the limit, so its first wholly failed batch stops the run.
            streak = self._failed_batches.get(index, MAX_FAILED_BATCHES) + 1 if all(faults) else 0
            self._failed_batches[index] = streak
            if errors and streak >= MAX_FAILED_BATCHES:
                raise errors[0]
            if reward.is_async:
                yield f"rewards/{reward.__name__}/failed", fmean(map(bool, faults))
