"""One run of the agent's function, with the address and the key through which it reaches the policy."""

import asyncio
import secrets
import socket
import threading
import time
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from grpokit.api.authentication import Authentication, Route
from grpokit.api.request_bodies import Call, ChatCall
from grpokit.api.routes import Watch
from grpokit.api.sampling_params import TooLongError
from grpokit.api.server import openai_app, run_in_thread
from grpokit.api.tokenised_request import Reply, TokenisedRequest, codec_for, encode, params_of, read_messages
from grpokit.config.recipe_keys import EpisodeKeys
from grpokit.data.problems import Problem
from grpokit.data.prompts import Message, Messages, as_turns
from grpokit.data.turns import images_of
from grpokit.engines.interface import Completion, Sampling
from grpokit.errors import InputError, first_line
from grpokit.rollout.agent.transcript import Exchange, Transcript
from grpokit.rollout.agent_workers.function import Agent
from grpokit.rollout.agent_workers.pool import HOST, AgentWorker
from grpokit.rollout.agent_workers.worker import Outcome
from grpokit.rollout.groups import Rollout
from grpokit.secrets import without_credentials
from grpokit.tokens.chat_template import PromptCodec
from grpokit.waiting import in_background

MAX_BODY_BYTES, MAX_CHOICES = 64 * 2**20, 64
_entrances: dict[str, Route] = {}  # of the attempts that are under way, by the first part of their path


@cache
def _address() -> str:
    """Start the process's one server, on a free port."""
    listener = socket.create_server((HOST, 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    key_hint = "Use the api_key that came with this base_url, and only until the function returns"
    guard = Authentication(
        openai_app({}), lambda path: _entrances.get(path[1:].partition("/")[0]), key_hint, MAX_BODY_BYTES, "Shorten it"
    )
    run_in_thread(guard, listener)
    return f"http://{HOST}:{listener.getsockname()[1]}"


def _without_secrets(turn: Message) -> Message:
    """Hide any secret in a tool's result before the model reads it, because a checkpoint may hold those tokens."""
    return turn | {"content": without_credentials(turn["content"])} if turn["role"] == "tool" else turn


@dataclass(frozen=True)
class EpisodeSettings:
    """What all the attempts of a batch share."""

    agent: Agent
    codec: PromptCodec
    keys: EpisodeKeys
    sampling: Sampling
    longest_context: int


@dataclass
class Request(TokenisedRequest):
    turns: Messages
    earlier: Exchange | None
    replies: Future[list[Reply]] = field(default_factory=Future)


class AgentEpisode:
    """The host of one rollout's calls. `changed` guards its state, and is notified when it calls or ends."""

    def __init__(
        self, setting: EpisodeSettings, problem: Problem, worker: AgentWorker, changed: threading.Condition
    ) -> None:
        self._setting, self._agent, self._problem, self._changed = setting, setting.agent, problem, changed
        self._calls, self._transcript = 0, Transcript(setting.sampling)
        self._ending: dict[str, Any] | None = None  # the fields of the rollout that its end decides
        self.waiting: list[Request] = []

        self._name, key, self._worker = secrets.token_hex(8), secrets.token_urlsafe(24), worker
        _entrances[self._name] = Route([key], self, f"/{self._name}")
        arguments = self._agent.arguments(problem, f"{_address()}/{self._name}/v1", key)
        self._running = in_background(partial(self._run, arguments))

    def _run(self, arguments: dict[str, object]) -> bool:
        """Have the worker make the attempt, and say whether it can make another."""
        try:
            outcome = self._worker.attempt(arguments)
        except Exception as error:  # the row cannot be pickled
            outcome = Outcome(trace=first_line(error))
        if outcome.trace:
            self.fail("error", outcome.trace)
        else:
            self.end(environment_reward=outcome.reward, reward_parts=outcome.reward_parts)
        return outcome.is_reusable

    @property
    def is_over(self) -> bool:
        return self._ending is not None

    def end(self, **ending: object) -> None:
        """End the rollout, unless it has ended. Its key stops working, and its waiting calls are refused."""
        with self._changed:
            if not self.is_over:
                self._ending, unanswered, self.waiting = ending, self.waiting, []
                del _entrances[self._name]
                for request in unanswered:
                    request.replies.set_exception(InputError("This rollout has ended."))
                self._changed.notify()

    def fail(self, fault: str, trace: str) -> None:
        self.end(fault=fault, trace=trace, text="", out_of_turns=fault == "too_many_calls")

    def release_worker(self, deadline: float) -> list[AgentWorker]:
        """Return the worker if the function has ended by the deadline, and kill it otherwise."""
        with suppress(TimeoutError):
            if self._running.result(max(0, deadline - time.monotonic())):
                return [self._worker]
        self._worker.kill()
        return []

    def rollout(self) -> Rollout:
        return replace(self._transcript.rollout(as_turns(self._problem["prompt"])), **self._ending or {})

    def answer(self, request: Request, completions: list[Completion]) -> None:
        with self._changed:
            if not self.is_over:
                self.waiting = [each for each in self.waiting if each is not request]
                replies = [request.reply(done, self._setting.sampling.end_tokens) for done in completions]
                for reply in replies:
                    self._transcript.add(request.turns, request.codec.tools, request.earlier, request.prompt, reply)
                request.replies.set_result(replies)

    # What the server calls

    def models(self) -> list[str]:
        return [self._agent.model]

    def read(self, call: Call) -> TokenisedRequest:
        setting, codec = self._setting, codec_for(call, self._setting.codec)
        with self._changed:
            self._calls += 1
            if self._calls > (limit := setting.keys.turn_limit):
                self.fail("too_many_calls", message := f"The agent made more calls than max_turns, which is {limit}.")
                raise InputError(message)
        if isinstance(call, ChatCall):
            turns = list(map(_without_secrets, read_messages(call.messages, codec)))
            earlier, prompt = self._transcript.continued(turns, codec) or (None, [])
            prompt = prompt or encode(turns, codec, setting.longest_context)
        elif isinstance(call.prompt, str) and call.prompt:
            turns, earlier, prompt = as_turns(call.prompt), None, encode(call.prompt, codec, setting.longest_context)
        else:
            raise InputError("In training, a completion's prompt is a text that is not empty. Send one.")
        if len(prompt) > setting.longest_context:
            raise TooLongError(setting.longest_context, f"it has {len(prompt):,} tokens, before a reply")
        if not 1 <= call.count <= MAX_CHOICES:
            raise InputError(f"In training, n is 1 to {MAX_CHOICES}. Change it.")
        params = params_of(
            call.model_copy(update=dict.fromkeys(("temperature", "top_p", "top_k", "seed"))), codec, prompt
        )
        tokens = min(filter(None, [params.max_tokens, setting.sampling.max_tokens]))
        return Request(
            call, codec, prompt, params.model_copy(update={"max_tokens": tokens}), images_of(turns), turns, earlier
        )

    def submit(self, asked: TokenisedRequest, watch: Watch | None) -> Awaitable[list[Reply]]:
        assert isinstance(asked, Request)
        with self._changed:
            if self.is_over:
                raise InputError("This rollout has ended.")
            self.waiting.append(asked)
            self._changed.notify()
        return asyncio.shield(asyncio.wrap_future(asked.replies))
