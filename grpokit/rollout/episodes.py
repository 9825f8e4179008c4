"""Sample rollouts. All episodes of a batch take a turn together, and then their tools run together.

A rollout with no tools and no environment is an episode that nobody answers, so it ends after one turn.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from accelerate import PartialState
from accelerate.utils import gather_object

from grpokit.data.images import require_images
from grpokit.data.problems import Problem
from grpokit.data.turns import images_of
from grpokit.engines.interface import Completion, Sampling
from grpokit.engines.prefix_cache import PrefixCache
from grpokit.engines.vllm import awake
from grpokit.errors import UserCodeError
from grpokit.ranks import rank_slice
from grpokit.rollout.environment_worker import EnvironmentWorker
from grpokit.rollout.groups import Group, Prompt, Rollout, Sequence, Turn
from grpokit.rollout.sampler import Sampler
from grpokit.signals import Stopped, interruptible, stop_together
from grpokit.timing import ProgressLines
from grpokit.tokens.tool_call_parser import UNREADABLE, ToolCallParser
from grpokit.waiting import started

MAX_EPISODES = 256  # the most that one rank has under way, because each has a thread


def _wait(work: Awaitable[object]) -> None:
    """Wait for the work. Every rank calls this, and a signal or a fault of an environment stops them all."""
    pending = started(work, None)
    fault = None
    try:
        with suppress(Stopped), interruptible():
            pending.result()
    except UserCodeError as error:
        fault = error
    pending.cancel()
    stop_together()
    first_fault = next(filter(None, gather_object([fault])), None)
    if first_fault:
        raise first_fault


class _Episode:
    """A rollout in progress, with the environment worker that answers its turns, if it has tools or an environment."""

    def __init__(self, sampler: Sampler, call_parser: ToolCallParser, problem: Problem) -> None:
        self._sampler = sampler
        self._call_parser = call_parser
        self._problem = problem
        toolbox = sampler.codec.toolbox
        self.environment_worker = EnvironmentWorker(toolbox, sampler.keys) if toolbox else None
        self.rollout = Rollout([], "", cut_off=False, messages=[] if toolbox else None)
        self.is_over = False
        self.prompt = problem["prompt"]
        self._is_call = False  # whether the last turn tried to call a tool, even in a form that cannot be read

    @property
    def context(self) -> list[int]:
        return self.rollout.prompt_ids + self.rollout.token_ids

    async def start(self) -> None:
        assert self.environment_worker
        self.prompt = self.rollout.prompt = await self.environment_worker.start(self._problem)
        length = len(self._sampler.codec.encode([self.prompt])[0])
        if length > self._sampler.longest_context:
            raise UserCodeError(
                f"environment: with what reset adds, a prompt has {length:,} tokens, and leaves no room for a reply. "
                "Shorten it, or raise max_seq_length."
            )

    def take(self, completion: Completion) -> None:
        """Add a sampled turn."""
        rollout = self.rollout
        context = self.context
        completion = completion.first(self._call_parser.turn_length(context, completion.token_ids))
        begun = "" if rollout.turns else self._sampler.codec.begun_text(self.prompt)
        rollout.sequences[-1].turns.append(Turn(completion.token_ids, completion.logprobs))
        rollout.text = begun + self._sampler.text(context, completion.token_ids)
        rollout.cut_off = self._sampler.is_cut_off(completion.token_ids)
        self.is_over = rollout.messages is None
        if rollout.messages is not None:
            reply, self._is_call = self._call_parser.read(context, completion.token_ids, rollout.text)
            rollout.messages.append(reply)
            rollout.text = reply["content"]
            rollout.cut_off = rollout.cut_off and not self._is_call

    async def answer(self, is_last: bool) -> None:
        """Run the turn's calls in order, or else ask the environment. After the last turn, nothing more is inserted."""
        environment_worker = self.environment_worker
        rollout = self.rollout
        assert environment_worker
        assert rollout.messages
        tool_calls = rollout.messages[-1].get("tool_calls", ())
        results = [await environment_worker.call(call["function"]) for call in tool_calls]
        answers = [result.shown for result in results]
        if self._is_call and not answers:
            answers = [{"role": "tool", "name": "", "content": UNREADABLE}]
            environment_worker.calls.append((None, True))
        answers = answers or await environment_worker.respond(rollout.text)
        rollout.messages += [result.for_rewards for result in results] or answers
        inserted = self._call_parser.after(rollout.turns[-1].token_ids, answers) if answers and not is_last else []
        has_room = not inserted or len(self.context) + len(inserted) <= self._sampler.longest_context
        if inserted and has_room:
            rollout.sequences[-1].turns.append(Turn(inserted, sampled=False, images=tuple(images_of(answers))))
            return
        self.is_over = True
        rollout.cut_off = rollout.cut_off or not has_room
        rollout.out_of_turns = bool(answers) and is_last
        rollout.calls = environment_worker.calls
        rollout.environment = environment_worker.environment
        rollout.environment_reward = await environment_worker.reward()


async def _start_in_order(episodes: list[_Episode]) -> None:
    """Start the episodes one by one, so that what `reset` draws from `random` follows from the seed."""
    for episode in episodes:
        await episode.start()


async def _answer_together(episodes: list[_Episode], is_last: bool) -> None:
    await asyncio.gather(*(episode.answer(is_last) for episode in episodes))


def play(
    sampler: Sampler, problems: list[Problem], sampling: Sampling, show: Callable[[Rollout], None] = lambda _: None
) -> list[Rollout]:
    """Return a rollout for each problem, and `show` it after each turn.

    Every rank calls this, with the same number of problems.
    """
    if sampler.agent:
        from grpokit.rollout.agent.agent_batch import play_agents  # its server needs the `agent` extra

        return play_agents(sampler, problems, sampling)
    call_parser = ToolCallParser(sampler.codec, sampling.end_tokens)
    turn_limit = sampler.keys.turn_limit
    episodes = [_Episode(sampler, call_parser, problem) for problem in problems]
    live = episodes
    try:
        is_answered = bool(sampler.codec.toolbox)
        if is_answered:
            sampling = replace(
                sampling, holds_stop=call_parser.early_stop, prefix_cache=PrefixCache(), on_finished=None
            )
            _wait(_start_in_order(episodes))
        prompt_ids = sampler.codec.encode([episode.prompt for episode in episodes])
        for episode, ids in zip(episodes, prompt_ids, strict=True):
            episode.rollout.sequences.append(Sequence(Prompt(ids, tuple(images_of(episode.prompt)))))
        for turn in range(1, turn_limit + 1):
            if not any(gather_object([bool(live)])):
                break
            image_batch = sampler.codec.image_batch(
                image for episode in live for image in episode.rollout.sequences[-1].images
            )
            contexts = [episode.context for episode in live]
            completions = sampler.generate(contexts, replace(sampling, image_batch=image_batch))
            for episode, completion in zip(live, completions, strict=True):
                episode.take(completion)
            if is_answered:
                _wait(_answer_together(live, turn == turn_limit))
            for episode in live:
                show(episode.rollout)
            live = [episode for episode in live if not episode.is_over]
    finally:
        for episode in episodes:
            if episode.environment_worker:
                episode.environment_worker.retire()
    return [episode.rollout for episode in episodes]


def collect(sampler: Sampler, problems: list[Problem], size: int, sampling: Sampling | None = None) -> list[Group]:
    """Sample a group of `size` rollouts for each problem. Every rank calls this, does its part, and gets the whole."""
    require_images(problem["prompt"] for problem in problems)
    repeated = [problem for problem in problems for _ in range(size)]
    local_problems = rank_slice(repeated)
    if sampler.agent:
        batch_size = sampler.keys.max_agents
    elif sampler.codec.toolbox:
        batch_size = MAX_EPISODES
    else:
        batch_size = max(1, len(local_problems))
    local_rollouts: list[Rollout] = []
    with awake(sampler.engine):
        for start in range(0, len(local_problems), batch_size):
            batch = local_problems[start : start + batch_size]
            local_rollouts += play(sampler, batch, sampling or sampler.sampling)
    # An environment stays on its rank, so the gathered copies have none, and this rank's originals are put back.
    rollouts = gather_object([replace(rollout, environment=None) for rollout in local_rollouts])
    first = PartialState().process_index * len(local_rollouts)
    rollouts[first : first + len(local_rollouts)] = local_rollouts
    if sampler.agent and rollouts:
        sampler.agent.review(repeated, rollouts[: len(repeated)])
    return [Group(problem, rollouts[index * size : (index + 1) * size]) for index, problem in enumerate(problems)]


def collect_with_progress(
    label: str, sampler: Sampler, problems: list[Problem], size: int, sampling: Sampling | None = None
) -> list[Group]:
    """Do as `collect` does, and show how far it has come if it takes long."""
    with ProgressLines(label, len(rank_slice(problems * size))) as progress:
        return collect(sampler, problems, size, replace(sampling or sampler.sampling, on_finished=progress.advance))
