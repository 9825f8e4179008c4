"""Run many attempts at once. When all are waiting for the policy, their calls are sampled together."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from accelerate.utils import gather_object

from grpokit.data.problems import Problem
from grpokit.engines.interface import Sampling
from grpokit.engines.prefix_cache import PrefixCache
from grpokit.rollout.agent.episode import AgentEpisode, EpisodeSettings, Request
from grpokit.rollout.groups import Rollout
from grpokit.rollout.sampler import Sampler
from grpokit.signals import Stopped, interruptible, stop_together

PATIENCE = 5.0  # seconds in which no agent calls or ends, after which the slow ones miss the batch
CLEANUP_SECONDS = 1.0  # that an agent gets to return once its attempt is over, before its process is killed


class AgentBatch:
    def __init__(self, setting: EpisodeSettings, problems: list[Problem]) -> None:
        self._changed, self._timeout = threading.Condition(), setting.keys.tool_timeout
        self._pool = setting.agent.pool
        pairs = zip(problems, self._pool.take(len(problems)), strict=True)
        self._attempts = [AgentEpisode(setting, problem, worker, self._changed) for problem, worker in pairs]

    def requests(self) -> list[tuple[AgentEpisode, Request]]:
        """Wait for the next batch of calls, and return it in a fixed order. It is empty once all have ended.

        An agent may be waiting for another, as at a lock. So it counts as hung only while no call is waiting.
        """
        with self._changed, interruptible():
            while busy := [each for each in self._attempts if not (each.waiting or each.is_over)]:
                has_calls = any(each.waiting for each in self._attempts)
                if not self._changed.wait(PATIENCE if has_calls else self._timeout):
                    if has_calls:
                        break
                    for attempt in busy:
                        attempt.fail("hang", f"The agent neither made a call nor returned for {self._timeout:g} s.")
            return [(each, call) for each in self._attempts for call in sorted(each.waiting, key=lambda c: c.prompt)]

    def close(self) -> list[Rollout]:
        """End every attempt, and return the rollouts."""
        for attempt in self._attempts:
            attempt.end()
        deadline = time.monotonic() + CLEANUP_SECONDS
        self._pool.put_back([worker for attempt in self._attempts for worker in attempt.release_worker(deadline)])
        return [attempt.rollout() for attempt in self._attempts]


def _answer(sampler: Sampler, agent_batch: AgentBatch, sampling: Sampling) -> bool:
    """Answer a batch of calls, and say whether any rank had one. Calls with equal settings are sampled together."""
    requests = []
    with suppress(Stopped):
        requests = agent_batch.requests()
    stop_together()
    kinds = dict.fromkeys(gather_object([request.params for _, request in requests]))
    for params in kinds:
        own = [(attempt, request) for attempt, request in requests if request.params == params]
        prompts = [request.prompt for _, request in own for _ in range(request.call.count)]
        image_batch = sampler.codec.image_batch(image for _, request in own for image in request.images)
        completions = iter(
            sampler.generate(prompts, params.applied_to(replace(sampling, image_batch=image_batch), sampler.codec))
        )
        for attempt, request in own:
            attempt.answer(request, list(islice(completions, request.call.count)))
    return bool(kinds)


def _attempts(sampler: Sampler, problems: list[Problem], sampling: Sampling) -> list[Rollout]:
    assert sampler.agent
    sampling = replace(sampling, prefix_cache=PrefixCache())
    agent_batch = AgentBatch(
        EpisodeSettings(sampler.agent, sampler.codec, sampler.keys, sampling, sampler.longest_context), problems
    )
    try:
        while _answer(sampler, agent_batch, sampling):
            pass
    finally:
        rollouts = agent_batch.close()
    return rollouts


def play_agents(sampler: Sampler, problems: list[Problem], sampling: Sampling) -> list[Rollout]:
    """Return a rollout for each problem. One that fails before any reply is tried again. Every rank calls this."""
    rollouts = _attempts(sampler, problems, sampling)
    failed = [index for index, rollout in enumerate(rollouts) if rollout.never_began]
    if any(gather_object([bool(failed)])):
        for index, rollout in zip(failed, _attempts(sampler, [problems[n] for n in failed], sampling), strict=True):
            rollouts[index] = rollout
    return rollouts
