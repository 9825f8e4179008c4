"""With `max_staleness: 1`, each round is sampled early, and scored while the trainer does other work.

The order is fixed: sample the next round, take this one's rewards, start the next one's, and learn from this one.
A vLLM server needs no model of ours, so a single process lets it sample during the update too, with the tools.
"""

from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from accelerate.utils import gather_object
from pydantic import TypeAdapter

from grpokit.errors import InputError
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Group, Rollout, rollouts_of
from grpokit.rollout.vllm import VllmEngine
from grpokit.scoring.loading import refuse_environments_ahead
from grpokit.scoring.rewards import RewardError
from grpokit.scoring.scorer import Job
from grpokit.signals import Stopped, interruptible, stop_together
from grpokit.types import State
from grpokit.waiting import in_background

if TYPE_CHECKING:
    from grpokit.training.group_feed import GroupFeed


def _plain(rollout: Rollout) -> State:
    value = rollout.environment_reward
    value = value if value is None else float(value) if hasattr(value, "__float__") else repr(value)
    return asdict(replace(rollout, environment=None, environment_reward=value))


@dataclass
class _Early:
    """Checkpoints hold it unscored, so that a stop never waits for a reward. A resumed run calls the rewards again."""

    rows: list[int]  # of the data
    groups: list[Group]
    step: int  # at which it was sampled, and which its rewards are told
    scoring: Future[Job] | None = None

    def __post_init__(self) -> None:
        if any(turn.sampled and turn.logprobs is None for each in rollouts_of(self.groups) for turn in each.turns):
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


class Ahead:
    """Every rank calls each method. For a round they are `take`, then `go_on`; `arrive` ends each step."""

    def __init__(self, feed: "GroupFeed") -> None:
        self._feed, self._trainer, trainer = feed, feed.trainer, feed.trainer
        self._plan = partial(feed.selector.planned, stride=feed.stride)
        self._next_rows: list[int] = []
        self._early: _Early | None = None
        self._on_its_way: Future[_Early] | None = None
        engine = trainer.sampler.engine
        is_alone = trainer.args.world_size == 1  # ranks reach the server together, which a thread cannot do
        self._server = engine if is_alone and isinstance(engine, VllmEngine) and engine.is_server else None
        refuse_environments_ahead(trainer.scorer.rewards)

    def take(self, number: int) -> list[Group]:
        """Return the scored groups of this round."""
        self.arrive()
        trainer, due = self._trainer, self._early or self._sample(self._plan(number))
        scoring = self._start(due)
        self._next_rows = self._plan(number + 1)
        following = None if self._server else self._sample(self._next_rows)
        with trainer.timed("reward"):
            self._settle(due)
            groups = self._feed.scored(scoring.result())
            self._early = following
            return groups

    def go_on(self) -> None:
        """Start the work that overlaps with the update on this round. After the last, no reward is paid for."""
        trainer, step = self._trainer, self._trainer.state.global_step
        start = self._start if step + 1 < trainer.state.max_steps else lambda _: None
        if self._early:
            start(self._early)
        elif self._server:
            sampler, rows = (
                replace(trainer.sampler, engine=self._server.as_of_now()),
                self._next_rows,
            )
            problems = self._feed.problems(rows)

            def sample() -> _Early:
                start(early := _Early(rows, collect(sampler, problems, self._feed.group_size), step))
                return early

            self._on_its_way = in_background(sample)

    def arrive(self) -> None:
        """Wait for the server, so that a checkpoint has the round."""
        if coming := self._on_its_way:
            with self._trainer.timed("rollout"):
                _is_done_in_time(coming, None)
            self._early, self._on_its_way = coming.result(), None

    def settle(self) -> None:
        """Wait for the rewards, which may not be safe to call twice at once."""
        if self._early:
            self._settle(self._early)

    def state(self) -> State | None:
        if not (early := self._early):
            return None
        rollouts = [list(map(_plain, group.rollouts)) for group in early.groups]
        return {"rows": early.rows, "rollouts": rollouts, "step": early.step}

    def set_state(self, state: State | None) -> None:
        self._early = self._on_its_way = None
        if state:
            rollouts = TypeAdapter(list[list[Rollout]]).validate_python(state["rollouts"])
            groups = list(map(Group, self._feed.problems(state["rows"]), rollouts))
            self._early = _Early(state["rows"], groups, state["step"])

    def _sample(self, rows: list[int]) -> _Early:
        return _Early(rows, self._feed.sample(self._feed.problems(rows)), self._trainer.state.global_step)

    def _start(self, early: _Early) -> Future[Job]:
        if not early.scoring:
            scorer, state = self._trainer.scorer, self._trainer.state
            epoch = early.step * self._trainer.args.gradient_accumulation_steps / self._trainer.feed.batches_per_epoch
            job = scorer.job(early.groups, replace(state, global_step=early.step, epoch=epoch))
            early.scoring = in_background(lambda: scorer.work(job))
        return early.scoring

    def _settle(self, early: _Early) -> None:
        """Wait for the rewards. A thread cannot be stopped, so their time limits are kept here."""
        scorer = self._trainer.scorer
        limits = [reward.seconds for reward in scorer.rewards]
        limit = sum(filter(None, limits)) + 1 if any(limits) else None
        if early.scoring and not _is_done_in_time(early.scoring, limit):
            names = ", ".join(scorer.names)
            raise RewardError(f"The rewards ({names}) took over {limit} s. Make them quicker, or raise reward_timeout.")
