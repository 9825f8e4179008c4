"""Run an episode's instance of the environment, and the tools that answer the model's calls."""

import asyncio
import inspect
import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from grpokit.config.recipe_keys import EpisodeKeys
from grpokit.console import warn
from grpokit.data.images import shown_parts
from grpokit.data.mixing import ADDED
from grpokit.data.problems import Problem
from grpokit.data.prompts import Message, Messages, as_turns
from grpokit.data.toolbox import Toolbox, can_close
from grpokit.data.turns import IMAGE, images_of
from grpokit.errors import UserCodeError, quoted
from grpokit.secrets import map_texts, scrubbed, without_credentials
from grpokit.user_code import user_line
from grpokit.waiting import Worker, started

MAX_ITEMS = 1000  # where a tool returns a list, the rewards get at most this many of its items


class ToolResult(NamedTuple):
    """A tool's result as two messages. The model reads a list as text, and the rewards get the list, as in TRL."""

    shown: Message
    for_rewards: Message


def _with_images(turn: Message, images: list[str]) -> Message:
    return turn | {"images": images} if images else turn


def _clean_text(text: str) -> str:
    """Replace the characters that UTF-8 cannot hold, and hide credentials."""
    return without_credentials(text.encode(errors="replace").decode())


class EnvironmentWorker:
    """The runner of one episode's environment and tools.

    All their synchronous code runs in one thread, so what `reset` opens, such as SQLite, works in the tools.
    """

    def __init__(self, toolbox: Toolbox, keys: EpisodeKeys) -> None:
        self._toolbox = toolbox
        self._keys = keys
        self.worker = Worker(keys.tool_timeout)
        self.environment: Any = None
        self.calls: list[tuple[str | None, bool]] = []  # each call's tool, if it exists, and whether it failed

    async def _call_environment(self, what: str, function: Callable[[], object]) -> object:
        """Call the environment's own code. A fault outside a tool is not the model's, and stops the run."""
        try:
            return await self.worker.call(function)
        except Exception as error:
            fault = f"raised {quoted(error)} ({user_line(error.__cause__ or error)})"
            raise UserCodeError(f"environment: {self._toolbox.environment.__name__}{what} {fault}. Mend it.") from error

    async def _observe(self, what: str, function: Callable[[], object]) -> tuple[str, list[str]] | None:
        """Call the environment, and return the text and the images that it has for the model."""
        value = await self._call_environment(what, function)
        if value is None:
            return None
        if isinstance(value, str):
            return value, []
        if text_and_images := shown_parts(value):
            return text_and_images
        name = self._toolbox.environment.__name__
        kind = type(value).__name__
        raise UserCodeError(f"environment: {name}{what} returned a {kind}. Return text, an image or None.")

    async def start(self, problem: Problem) -> Messages:
        """Return the prompt, with whatever `reset` adds to it."""
        *earlier, last = as_turns(problem["prompt"])
        if self._toolbox.environment:
            self.environment = await self._call_environment("()", self._toolbox.environment)
            parameters = inspect.signature(self.environment.reset).parameters
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            row = {key: value for key, value in problem.items() if key != ADDED and (takes_any or key in parameters)}
            observation = await self._observe(".reset", lambda: self.environment.reset(**deepcopy(row)))
            if observation:
                text, images = observation
                content = last["content"] + without_credentials(text)
                last = _with_images(last | {"content": content}, [*images_of([last]), *images])
        return [*earlier, last]

    def _truncate(self, value: object) -> str:
        """Return a value as text for the model, without credentials and cut to max_tool_result_length."""
        text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
        text = _clean_text(text)
        limit = self._keys.max_tool_result_length
        return text if len(text) <= limit else f"{text[:limit]} [{len(text) - limit:,} more characters are cut]"

    def _truncate_around_images(self, text: str, images: list[str]) -> str:
        return IMAGE.join(map(self._truncate, text.split(IMAGE) if images else [text]))

    async def call(self, call: Message) -> ToolResult:
        """Run a call, and return its result. Whatever goes wrong is told to the model."""
        name = call["name"]
        arguments = call["arguments"]
        known_name = name if name in self._toolbox.names else None
        items = None  # the result as a list, if the tool returned one
        images: list[str] = []
        try:
            if not known_name:
                raise LookupError(f"there is no such tool. The tools are {', '.join(self._toolbox.names)}")
            function = self._toolbox.functions.get(name) or getattr(self.environment, name)
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            value = await self.worker.call(partial(function, **deepcopy(arguments)))
            if text_and_images := shown_parts(value):
                text = self._truncate_around_images(*text_and_images)
                images = text_and_images[1]
            else:
                text = self._truncate(value)
            if isinstance(value, list) and not images:
                plain = json.loads(json.dumps(value[:MAX_ITEMS], default=str))
                items = map_texts(plain, lambda _, item: _clean_text(item))
            failed = False
        except UserCodeError:  # such as a missing sandbox, which is not the model's fault
            raise
        except Exception as error:
            if isinstance(error, ValueError) and "only works in main thread" in str(error):
                raise UserCodeError(
                    f"tools: {name} sets a signal handler ({user_line(error)}), which cannot work, because the tools "
                    "of a batch run in threads. Remove it. tool_timeout already limits each call."
                ) from error
            text = self._truncate(scrubbed(f"Error: {type(error).__name__}: {error}"))
            failed = True
        self.calls.append((known_name, failed))
        shown = _with_images({"role": "tool", "name": self._truncate(name), "content": text}, images)
        return ToolResult(shown, shown if items is None else shown | {"content": items})

    async def respond(self, text: str) -> Messages:
        """Return the next user message, or none where the episode is over."""
        respond = getattr(self.environment, "respond", None)
        observation = await self._observe(".respond", partial(respond, text)) if respond else None
        if not observation:
            return []
        content, images = observation
        turn = {"role": "user", "content": self._truncate_around_images(content, images)}
        return [_with_images(turn, images)]

    async def reward(self) -> Any:
        get_reward = getattr(self.environment, "get_reward", None)
        return await self._call_environment(".get_reward", get_reward) if get_reward else None

    def retire(self) -> None:
        """End the episode. An environment that can be closed stays open for the rewards, until `close_environments`."""
        if self.environment is not None and can_close(self._toolbox.environment):
            _retired.append(self)
        else:
            self.worker.close()

    async def close(self) -> None:
        with closing(self.worker):
            try:
                await self._call_environment(".close", self.environment.close)
            except UserCodeError as error:  # the episode is over, and loses nothing by it
                warn(str(error))


_retired: deque[EnvironmentWorker] = deque()


def close_environments(seconds: float | None = None) -> None:
    """Close the environments of the episodes that have ended, each in its own thread."""

    async def close_all(environment_workers: list[EnvironmentWorker]) -> None:
        await asyncio.gather(*map(EnvironmentWorker.close, environment_workers))

    environment_workers = [_retired.popleft() for _ in range(len(_retired))]
    if environment_workers:
        with suppress(TimeoutError):
            started(close_all(environment_workers), seconds).result()


@contextmanager
def _started_worker(toolbox: Toolbox, keys: EpisodeKeys, problem: Problem) -> Iterator[EnvironmentWorker]:
    environment_worker = EnvironmentWorker(toolbox, keys)
    try:
        started(environment_worker.start(problem), None).result()
        yield environment_worker
    finally:
        environment_worker.retire()


def started_environment(toolbox: Toolbox, keys: EpisodeKeys, problem: Problem) -> object:
    """Return an instance that `reset` has prepared for a problem, outside any episode."""
    with _started_worker(toolbox, keys, problem) as environment_worker:
        return environment_worker.environment


def scripted_episode(toolbox: Toolbox, keys: EpisodeKeys, problem: Problem, reply: str) -> tuple[object, object]:
    """Play an episode with `reply` as every turn of the model's, and return the environment and its reward."""
    with _started_worker(toolbox, keys, problem) as environment_worker:
        for _ in range(keys.turn_limit):
            if not started(environment_worker.respond(reply), None).result():
                break
        return environment_worker.environment, started(environment_worker.reward(), None).result()
