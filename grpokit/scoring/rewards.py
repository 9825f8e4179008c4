"""Call reward functions, hold them to their contract, and total what they pay."""

import ast
import asyncio
import hashlib
import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from grpokit.errors import InputError, first_line, suggest
from grpokit.user_code import user_line


class RewardError(InputError):
    """A reward raised, or returned something other than one number or None a completion."""


class Reward:
    """A reward function with its options. It takes TRL's keyword arguments, and checks what comes back."""

    def __init__(self, name: str, function: Callable[..., Any], options: dict[str, Any] | None = None) -> None:
        self.__name__ = name
        self._function = function
        parameters = inspect.signature(function).parameters
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.parameters = {key for key, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD}
        self._options = options or {}
        for key in self._options.keys() - self.parameters:
            hint = suggest(key, self.parameters) or " Name it in the function's signature."
            raise InputError(f"reward_options: {name} has no parameter {key}.{hint}")

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the code in the function's file, without comments and layout. None where there is no such file."""
        try:
            source = Path(inspect.getfile(inspect.unwrap(self._function))).read_bytes()
            return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()[:16]
        except (TypeError, OSError, SyntaxError):
            return None

    def _call(self, arguments: dict[str, Any]) -> Any:
        wanted = {key: value for key, value in arguments.items() if self._takes_any or key in self.parameters}
        result = self._function(**wanted | self._options)
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own event loop is already running
                return thread.submit(asyncio.run, result).result()
        return result

    def _failing_row(self, arguments: dict[str, Any]) -> int:
        """Call the function on one row at a time, to find one that raises."""
        for row in range(len(arguments["completions"])):
            try:
                self._call(
                    {
                        key: value[row : row + 1] if isinstance(value, list) else value
                        for key, value in arguments.items()
                    }
                )
            except Exception:
                return row
        return 0

    def _error(self, arguments: dict[str, Any], row: int, fault: str, fix: str) -> RewardError:
        question = str((arguments.get("question") or arguments["prompts"])[row])
        return RewardError(f"The reward {self.__name__} {fault}, on row {row} of the batch: {question[:200]!r}. {fix}.")

    def __call__(self, **arguments: Any) -> list[float | None]:
        try:
            values = self._call(arguments)
        except Exception as error:
            fault = f"raised {first_line(error)} ({user_line(error)})"
            raise self._error(arguments, self._failing_row(arguments), fault, "Mend the function") from error
        values = values.tolist() if hasattr(values, "tolist") else values
        count = len(arguments["completions"])
        if not isinstance(values, list | tuple) or len(values) != count:
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise self._error(
                arguments, 0, f"returned {got} for {count} completions", "Return a list with one for each"
            )
        for row, value in enumerate(values):
            if value is not None and not (hasattr(value, "__float__") and math.isfinite(value) and abs(value) < 1e18):
                raise self._error(arguments, row, f"returned {value!r}", "Return a finite number, or None to abstain")
        return [None if value is None else float(value) for value in values]


def reward_arguments(
    rows: list[dict[str, Any]], texts: list[str], token_ids: list[list[int]], state: object = None
) -> dict[str, Any]:
    """What TRL would call a reward with. `state` is the trainer's, where there is one."""
    columns = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
    prompts = columns.pop("prompt")
    return columns | {
        "prompts": prompts,
        "completions": list(map(as_completion, prompts, texts)),
        "completion_ids": token_ids,
        "trainer_state": state or SimpleNamespace(global_step=0, max_steps=1, epoch=0.0),
        "log_extra": lambda *args, **kwargs: None,
        "log_metric": lambda *args, **kwargs: None,
    }


def score(
    rewards: list[Reward], rows: list[dict[str, Any]], texts: list[str], token_ids: list[list[int]]
) -> dict[str, list[float | None]]:
    """Each reward's values for texts that no model sampled."""
    arguments = reward_arguments(rows, texts, token_ids)
    return {reward.__name__: reward(**arguments) for reward in rewards}


def weighted_total(values: Sequence[float | None], weights: Sequence[float] | None) -> float | None:
    """None if every reward abstains. A reward past the end of `weights`, such as a reward model, weighs 1."""
    pairs = zip(values, chain(weights or (), repeat(1.0)), strict=False)
    given = [weight * value for value, weight in pairs if value is not None]
    return sum(given) if given else None


def as_completion(prompt: Any, text: str) -> Any:
    """A completion has its prompt's form: a string, or a list of messages."""
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
