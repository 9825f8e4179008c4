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

MAX_BODY_BYTES = 64 * 2**20
MAX_CHOICES = 64
_routes: dict[str, Route] = {}  # the route of each episode that is under way, by the first part of its path


@cache
def _address() -> str:
    """Start the process's one server on a free port, and return its address."""
    listener = socket.create_server((HOST, 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    key_hint = "Use the api_key that came with this base_url, and only until the function returns"

    def find_route(path: str) -> Route | None:
        return _routes.get(path[1:].partition("/")[0])

    app = Authentication(openai_app({}), find_route, key_hint, MAX_BODY_BYTES, "Shorten it")
    run_in_thread(app, listener)
    return f"http://{HOST}:{listener.getsockname()[1]}"


def _without_secrets(turn: Message) -> Message:
    """Hide any secret in a tool's result before the model reads it, because a checkpoint may hold those tokens."""
    return turn | {"content": without_credentials(turn["content"])} if turn["role"] == "tool" else turn


@dataclass(frozen=True)
class EpisodeSettings:
    """The settings that all the episodes of a batch share."""

    agent: Agent
    codec: PromptCodec
    keys: EpisodeKeys
    sampling: Sampling
    longest_context: int


@dataclass
class Request(TokenisedRequest):
    """A call of an agent's, with the future that gets its replies."""

    turns: Messages
    earlier: Exchange | None  # the exchange that this call continues
    replies: Future[list[Reply]] = field(default_factory=Future)


class AgentEpisode:
    """One run of the agent's function, and the host that answers its calls.

    The condition `changed` guards its state, and is notified when the agent makes a call or ends.
    """

    def __init__(
        self, settings: EpisodeSettings, problem: Problem, worker: AgentWorker, changed: threading.Condition
    ) -> None:
        self._settings = settings
        self._agent = settings.agent
        self._problem = problem
        self._worker = worker
        self._changed = changed
        self._calls = 0
        self._transcript = Transcript(settings.sampling)
        self._ending: dict[str, Any] | None = None  # the fields of the rollout that its end decides
        self.waiting: list[Request] = []

        self._name = secrets.token_hex(8)
        key = secrets.token_urlsafe(24)
        _routes[self._name] = Route([key], self, f"/{self._name}")
        arguments = self._agent.arguments(problem, f"{_address()}/{self._name}/v1", key)
        self._running = in_background(partial(self._run, arguments))

    def _run(self, arguments: dict[str, object]) -> bool:
        """Have the worker run the agent's function, and say whether the worker can be used again."""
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
                self._ending = ending
                unanswered = self.waiting
                self.waiting = []
                del _routes[self._name]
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
        rollout = self._transcript.rollout(as_turns(self._problem["prompt"]))
        return replace(rollout, **(self._ending or {}))

    def answer(self, request: Request, completions: list[Completion]) -> None:
        with self._changed:
            if not self.is_over:
                self.waiting = [other for other in self.waiting if other is not request]
                end_tokens = self._settings.sampling.end_tokens
                replies = [request.reply(completion, end_tokens) for completion in completions]
                for reply in replies:
                    self._transcript.add(request.turns, request.codec.tools, request.earlier, request.prompt, reply)
                request.replies.set_result(replies)

    # The server calls the methods below, which make this a `Host`.

    def models(self) -> list[str]:
        return [self._agent.model]

    def read(self, call: Call) -> TokenisedRequest:
        settings = self._settings
        codec = codec_for(call, settings.codec)
        with self._changed:
            self._calls += 1
            limit = settings.keys.turn_limit
            if self._calls > limit:
                message = f"The agent made more calls than max_turns, which is {limit}."
                self.fail("too_many_calls", message)
                raise InputError(message)
        if isinstance(call, ChatCall):
            turns = list(map(_without_secrets, read_messages(call.messages, codec)))
            earlier, prompt = self._transcript.continued(turns, codec) or (None, [])
            prompt = prompt or encode(turns, codec, settings.longest_context)
        elif isinstance(call.prompt, str) and call.prompt:
            turns = as_turns(call.prompt)
            earlier = None
            prompt = encode(call.prompt, codec, settings.longest_context)
        else:
            raise InputError("In training, a completion's prompt is a text that is not empty. Send one.")
        if len(prompt) > settings.longest_context:
            raise TooLongError(settings.longest_context, f"it has {len(prompt):,} tokens, before a reply")
        if not 1 <= call.count <= MAX_CHOICES:
            raise InputError(f"In training, n is 1 to {MAX_CHOICES}. Change it.")
        # The run's own sampling settings apply. A call may lower the limit on tokens, but not raise it.
        cleared = dict.fromkeys(("temperature", "top_p", "top_k", "seed"))
        params = params_of(call.model_copy(update=cleared), codec, prompt)
        max_tokens = min(filter(None, [params.max_tokens, settings.sampling.max_tokens]))
        params = params.model_copy(update={"max_tokens": max_tokens})
        return Request(call, codec, prompt, params, images_of(turns), turns, earlier)

    def submit(self, request: TokenisedRequest, watch: Watch | None) -> Awaitable[list[Reply]]:
        assert isinstance(request, Request)
        with self._changed:
            if self.is_over:
                raise InputError("This rollout has ended.")
            self.waiting.append(request)
            self._changed.notify()
        return asyncio.shield(asyncio.wrap_future(request.replies))
