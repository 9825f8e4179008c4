"""With `max_staleness: 1`, each round is sampled early, and scored while the trainer does other work.

The order is fixed: sample the next round, take this one's rewards, start the next one's, and learn from this one.
A vLLM server needs no model of ours, so a single process lets it sample during the update too, with the tools.
"""

from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from accelerate.utils import gather_object
from pydantic import TypeAdapter
from transformers import TrainerState

from grpokit.data.problems import Problem
from grpokit.engines.vllm import VllmEngine
from grpokit.errors import InputError
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Group, Rollout, rollouts_of
from grpokit.scoring.loading import refuse_environments_ahead
from grpokit.scoring.rewards import RewardError
from grpokit.scoring.scorer import Job
from grpokit.signals import Stopped, interruptible, stop_together
from grpokit.training.collector import GroupCollector
from grpokit.training.selection import Selector
from grpokit.types import State, TrlConfig
from grpokit.waiting import in_background


def _plain(rollout: Rollout) -> State:
    """Return a rollout as plain values that a checkpoint can hold, without its environment."""
    value = rollout.environment_reward
    if value is not None:
        value = float(value) if hasattr(value, "__float__") else repr(value)
    return asdict(replace(rollout, environment=None, environment_reward=value))


@dataclass
class _EarlyRound:
    """A round that was sampled early. Checkpoints hold it unscored, so that a stop never waits for a reward."""

    rows: list[int]  # the indices of its rows in the data
    groups: list[Group]
    step: int  # the step at which it was sampled, which is also the step that its rewards are told
    scoring: Future[Job] | None = None

    def __post_init__(self) -> None:
        turns = (turn for rollout in rollouts_of(self.groups) for turn in rollout.turns)
        if any(turn.sampled and turn.logprobs is None for turn in turns):
            raise InputError(
                "max_staleness: this engine reports no log-probabilities with these settings, so the loss cannot "
                "correct for the older policy. Remove max_staleness, or whatever filters the tokens: top_k, top_p, "
                "min_p, generation_kwargs, an agent's schemas, or images."
            )


def _is_done_in_time(future: Future[Any], seconds: float | None) -> bool:
    """Wait for the future, and say whether it ended in time. Every rank calls this, and a signal ends the wait."""
    is_done = False
    with suppress(Stopped), interruptible():
        is_done = bool(wait([future], seconds).done)
    stop_together()
    return all(gather_object([is_done]))


class RolloutPrefetcher:
    """A sampler that stays one round ahead. Every rank calls `take` and `start` each round, and `wait` each step."""

    def __init__(self, collector: GroupCollector, selector: Selector, args: TrlConfig, stride: int) -> None:
        """`stride` is the number of batches that a round lasts."""
        self._collector, self._selector, self._stride = collector, selector, stride
        self._accumulation = args.gradient_accumulation_steps
        self._next_rows: list[int] = []
        self._early: _EarlyRound | None = None
        self._on_its_way: Future[_EarlyRound] | None = None
        engine = collector.sampler.engine
        is_alone = args.world_size == 1  # ranks reach the server together, which a thread cannot do
        self._server = engine if is_alone and isinstance(engine, VllmEngine) and engine.is_server else None
        refuse_environments_ahead(collector.scorer.rewards)

    def take(self, number: int, progress: TrainerState) -> list[Group]:
        """Return the scored groups of this round."""
        self.wait()
        due = self._early or self._sample(self._selector.planned(number, self._stride), progress)
        scoring = self._start_scoring(due, progress)
        self._next_rows = self._selector.planned(number + 1, self._stride)
        following = None if self._server else self._sample(self._next_rows, progress)
        with self._collector.log.timed("reward"):
            self._wait_for_scoring(due)
            groups = self._collector.finish_scoring(scoring.result())
            self._early = following
            return groups

    def start(self, progress: TrainerState) -> None:
        """Start the work that overlaps with the update on this round. The round after the last step is not scored."""
        step = progress.global_step
        is_needed = step + 1 < progress.max_steps
        if self._early:
            if is_needed:
                self._start_scoring(self._early, progress)
        elif self._server:
            sampler = replace(self._collector.sampler, engine=self._server.as_of_now())
            rows = self._next_rows

            def sample() -> _EarlyRound:
                early = _EarlyRound(rows, collect(sampler, self._problems(rows), self._collector.group_size), step)
                if is_needed:
                    self._start_scoring(early, progress)
                return early

            self._on_its_way = in_background(sample)

    def wait(self) -> None:
        """Wait for the server to finish sampling the next round, so that a checkpoint holds that round."""
        if self._on_its_way:
            with self._collector.log.timed("rollout"):
                _is_done_in_time(self._on_its_way, None)
            self._early = self._on_its_way.result()
            self._on_its_way = None

    def wait_for_rewards(self) -> None:
        """Wait for the rewards, which may not be safe to call twice at once."""
        if self._early:
            self._wait_for_scoring(self._early)

    def state(self) -> State | None:
        if not self._early:
            return None
        rollouts = [list(map(_plain, group.rollouts)) for group in self._early.groups]
        return {"rows": self._early.rows, "rollouts": rollouts, "step": self._early.step}

    def set_state(self, state: State | None) -> None:
        self._early = self._on_its_way = None
        if state:
            rollouts = TypeAdapter(list[list[Rollout]]).validate_python(state["rollouts"])
            groups = list(map(Group, self._problems(state["rows"]), rollouts))
            self._early = _EarlyRound(state["rows"], groups, state["step"])

    def _problems(self, rows: list[int]) -> list[Problem]:
        return [self._selector.rows[index] for index in rows]

    def _sample(self, rows: list[int], progress: TrainerState) -> _EarlyRound:
        return _EarlyRound(rows, self._collector.sample(self._problems(rows)), progress.global_step)

    def _start_scoring(self, early: _EarlyRound, progress: TrainerState) -> Future[Job]:
        if not early.scoring:
            scorer = self._collector.scorer
            epoch = early.step * self._accumulation / (self._selector.rounds_per_epoch * self._stride)
            job = scorer.job(early.groups, replace(progress, global_step=early.step, epoch=epoch))
            early.scoring = in_background(lambda: scorer.work(job))
        return early.scoring

    def _wait_for_scoring(self, early: _EarlyRound) -> None:
        """Wait for the rewards. A thread cannot be stopped, so their time limits are kept here."""
        scorer = self._collector.scorer
        limits = [reward.seconds for reward in scorer.rewards]
        limit = sum(filter(None, limits)) + 1 if any(limits) else None
        if early.scoring and not _is_done_in_time(early.scoring, limit):
            names = ", ".join(scorer.names)
            raise RewardError(f"The rewards ({names}) took over {limit} s. Make them quicker, or raise reward_timeout.")
