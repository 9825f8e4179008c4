"""Run many episodes of an agent at once. When all are waiting for the policy, their calls are sampled together."""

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

# Once no agent has called or ended for this many seconds, the waiting calls are sampled without the slow agents.
PATIENCE = 5.0
# An agent gets this long to return once its episode is over, and then its process is killed.
CLEANUP_SECONDS = 1.0


class AgentBatch:
    """A batch of an agent's episodes that run at the same time, each in a worker process."""

    def __init__(self, settings: EpisodeSettings, problems: list[Problem]) -> None:
        self._changed = threading.Condition()
        self._timeout = settings.keys.tool_timeout
        self._pool = settings.agent.pool
        pairs = zip(problems, self._pool.take(len(problems)), strict=True)
        self._episodes = [AgentEpisode(settings, problem, worker, self._changed) for problem, worker in pairs]

    def requests(self) -> list[tuple[AgentEpisode, Request]]:
        """Wait for the next batch of calls, and return it in a fixed order. It is empty once all have ended.

        An agent may be waiting for another, as at a lock. So it counts as hung only while no call is waiting.
        """
        with self._changed, interruptible():
            while busy := [episode for episode in self._episodes if not (episode.waiting or episode.is_over)]:
                has_calls = any(episode.waiting for episode in self._episodes)
                if not self._changed.wait(PATIENCE if has_calls else self._timeout):
                    if has_calls:
                        break
                    for episode in busy:
                        episode.fail("hang", f"The agent neither made a call nor returned for {self._timeout:g} s.")
            return [
                (episode, request)
                for episode in self._episodes
                for request in sorted(episode.waiting, key=lambda waiting: waiting.prompt)
            ]

    def close(self) -> list[Rollout]:
        """End every episode, and return the rollouts."""
        for episode in self._episodes:
            episode.end()
        deadline = time.monotonic() + CLEANUP_SECONDS
        self._pool.put_back([worker for episode in self._episodes for worker in episode.release_worker(deadline)])
        return [episode.rollout() for episode in self._episodes]


def _answer(sampler: Sampler, agent_batch: AgentBatch, sampling: Sampling) -> bool:
    """Answer a batch of calls, and say whether any rank had one. Calls with equal settings are sampled together."""
    requests = []
    with suppress(Stopped):
        requests = agent_batch.requests()
    stop_together()
    # Every rank samples once for each set of parameters, even if only another rank has calls with it.
    distinct_params = dict.fromkeys(gather_object([request.params for _, request in requests]))
    for params in distinct_params:
        matching = [(episode, request) for episode, request in requests if request.params == params]
        prompts = [request.prompt for _, request in matching for _ in range(request.call.count)]
        image_batch = sampler.codec.image_batch(image for _, request in matching for image in request.images)
        call_sampling = params.applied_to(replace(sampling, image_batch=image_batch), sampler.codec)
        completions = iter(sampler.generate(prompts, call_sampling))
        for episode, request in matching:
            episode.answer(request, list(islice(completions, request.call.count)))
    return bool(distinct_params)


def _play_batch(sampler: Sampler, problems: list[Problem], sampling: Sampling) -> list[Rollout]:
    assert sampler.agent
    sampling = replace(sampling, prefix_cache=PrefixCache())
    settings = EpisodeSettings(sampler.agent, sampler.codec, sampler.keys, sampling, sampler.longest_context)
    agent_batch = AgentBatch(settings, problems)
    try:
        while _answer(sampler, agent_batch, sampling):
            pass
    finally:
        rollouts = agent_batch.close()
    return rollouts


def play_agents(sampler: Sampler, problems: list[Problem], sampling: Sampling) -> list[Rollout]:
    """Return a rollout for each problem. One that fails before any reply is tried again. Every rank calls this."""
    rollouts = _play_batch(sampler, problems, sampling)
    failed = [index for index, rollout in enumerate(rollouts) if rollout.never_began]
    if any(gather_object([bool(failed)])):
        retried = _play_batch(sampler, [problems[index] for index in failed], sampling)
        for index, rollout in zip(failed, retried, strict=True):
            rollouts[index] = rollout
    return rollouts
