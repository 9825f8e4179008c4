"""Call reward functions, hold them to their contract, and total what they pay."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any, cast

from grpokit.config.named_code import is_async, needs_of
from grpokit.data.columns import likely_columns
from grpokit.data.images import OpenedLater
from grpokit.data.mixing import ADDED
from grpokit.data.turns import images_of
from grpokit.errors import InputError, UserCodeError, quoted, suggest
from grpokit.signals import interruptible
from grpokit.user_code import code_fingerprint, user_line
from grpokit.waiting import TimeLimitReached, started, time_limit

IMAGE_ARGUMENTS = {"image", "images"}
QUICK_SECONDS = 0.2  # a reward whose call takes longer is not called again to find the row that failed


class RewardError(UserCodeError):
    """The error for a reward that raised, or did not return one number or None for each completion."""


class FailedCallError(RewardError):
    """The error for a reward that raised or ran out of time. Unlike a wrong return value, that may be temporary."""


class Reward:
    """A reward function with its options. It takes TRL's keyword arguments, and checks what comes back."""

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        options: dict[str, Any] | None = None,
        seconds: float | None = None,
    ) -> None:
        self.__name__ = name
        self._function = function
        self._options = options or {}
        self.seconds = seconds
        self.needs = needs_of(function)
        self.is_async = is_async(function)
        parameters = inspect.signature(function).parameters
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        named = {key: p for key, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self.parameters = set(named)
        self.required = [key for key, p in named.items() if p.default is p.empty and key not in self._options]
        unknown = self._options.keys() - self.parameters
        if unknown:
            key = next(iter(unknown))
            hint = suggest(key, self.parameters) or " Name it in the function's signature."
            raise InputError(f"reward_options: {name} has no parameter {key}.{hint}")

    @cached_property
    def fingerprint(self) -> str | None:
        return code_fingerprint(self._function)

    def is_same_as(self, other: "Reward") -> bool:
        return (self._function, self._options) == (other._function, other._options)

    def _call(self, arguments: dict[str, object]) -> Any:
        wanted: dict[str, Any] = {
            key: value for key, value in arguments.items() if self._takes_any or key in self.parameters
        }
        completions = cast(list[object], arguments.get("completions", ()))
        images: Any = arguments.get("images") or [[]] * len(completions)
        for key in IMAGE_ARGUMENTS & {*wanted, *self.parameters}:
            wanted[key] = OpenedLater(images, key == "image")
        return self._function(**wanted | self._options)

    def start(self, arguments: dict[str, object]) -> Future[object]:
        """Start a call of an async reward. `result` waits for it."""

        async def call() -> Any:
            return await self._call(arguments)

        return started(call(), self.seconds)

    def result(self, arguments: dict[str, object], pending: Future[object] | None = None) -> list[float | None]:
        began = time.perf_counter()
        try:
            with interruptible(), time_limit(None if pending else self.seconds):
                values = pending.result() if pending else self._call(arguments)
                if inspect.isawaitable(values):
                    values = started(values, None).result()
        except (Exception, SystemExit, TimeLimitReached) as error:
            if isinstance(error, TimeLimitReached) or (pending and type(error) is TimeoutError):
                fault = f"took more than {self.seconds} s"
                fix = "Make it quicker, or raise reward_timeout"
                raise self._error(arguments, None, fault, fix, FailedCallError) from None
            is_quick = not pending and time.perf_counter() - began < QUICK_SECONDS
            fault = f"raised {quoted(error)} ({user_line(error)})"
            row = self._failing_row(arguments) if is_quick else None
            raise self._error(arguments, row, fault, "Mend the function", FailedCallError) from error
        return self._checked(arguments, values)

    def __call__(self, **arguments: object) -> list[float | None]:
        return self.result(arguments, self.start(arguments) if self.is_async else None)

    def _failing_row(self, arguments: dict[str, Any]) -> int | None:
        """Find the failing row by bisection. Only a quick, synchronous reward is retried; others may cost money."""
        rows = range(len(arguments["completions"]))

        def fails(part: range) -> bool:
            try:
                self._call(for_rows(arguments, part))
            except (Exception, SystemExit):
                return True
            return False

        while len(rows) > 1:
            first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            rows = first if fails(first) else second
        return rows[0] if fails(rows) else None

    def _error(
        self, arguments: dict[str, Any], row: int | None, fault: str, fix: str, kind: type[RewardError] = RewardError
    ) -> RewardError:
        question = str((arguments.get("question") or arguments["prompts"])[row or 0])
        where = "on a batch that starts with" if row is None else f"on row {row} of the batch:"
        return kind(f"The reward {self.__name__} {fault}, {where} {question[:200]!r}. {fix}.")

    def _checked(self, arguments: dict[str, Any], values: object) -> list[float | None]:
        values = values.tolist() if hasattr(values, "tolist") else values
        count = len(arguments["completions"])
        if not isinstance(values, list | tuple) or len(values) != count:
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            fault = f"returned {got} for {count} completions"
            raise self._error(arguments, 0, fault, "Return a list with one for each")
        for row, value in enumerate(values):
            if value is None:
                continue
            is_number = hasattr(value, "__float__")
            if not (is_number and math.isfinite(value) and abs(value) < 1e18):
                shown = repr(value) if is_number else f"a {type(value).__name__}: “{value!r:.200}”"
                raise self._error(arguments, row, f"returned {shown}", "Return a finite number, or None to abstain")
        return [None if value is None else float(value) for value in values]


def reward_arguments(
    rows: list[dict[str, object]], texts: Sequence[Any], token_ids: list[list[int]], state: object = None
) -> dict[str, object]:
    """Return what TRL would call a reward with. `state` is the trainer's, where there is one."""
    keys = dict.fromkeys(key for row in rows for key in row)
    columns: dict[str, Any] = {key: [row.get(key) for row in rows] for key in keys}
    prompts = columns.pop("prompt")
    columns.pop(ADDED, None)
    images = [images_of(prompt) + images_of(text) for prompt, text in zip(prompts, texts, strict=True)]
    if any(images) or "images" in columns:
        columns |= dict.fromkeys(IMAGE_ARGUMENTS, images)
    return columns | {
        "prompts": prompts,
        "completions": list(map(as_completion, prompts, texts)),
        "completion_ids": token_ids,
        "trainer_state": state or SimpleNamespace(global_step=0, max_steps=1, epoch=0.0),
        "log_extra": lambda *args, **kwargs: None,
        "log_metric": lambda *args, **kwargs: None,
        "report_failure": lambda row: None,
    }


def for_rows(arguments: dict[str, object], rows: Sequence[int]) -> dict[str, object]:
    return {key: [value[row] for row in rows] if isinstance(value, list) else value for key, value in arguments.items()}


def missing_columns(reward: Reward, rows: list[dict[str, object]]) -> list[str]:
    """Return the arguments that a reward requires, and that neither the trainer nor any of these rows supplies."""
    from_trainer = reward_arguments([{"prompt": ""}], [""], [[]])
    from_rows = {key for row in rows for key in row}
    supplied = {*from_trainer, *from_rows, *IMAGE_ARGUMENTS, "environments", "environment_reward"}
    return [name for name in reward.required if name not in supplied]


def require_columns(rewards: list[Reward], rows: list[dict[str, object]], which: str) -> None:
    if not rows:
        return
    for reward in rewards:
        missing = missing_columns(reward, rows)
        if missing:
            name = missing[0]
            known = sorted({key for row in rows for key in row} - {"prompt", ADDED})
            taken = ["prompt", "question", *cast(list[str], rows[0].get(ADDED) or [])]
            likely = likely_columns(rows, taken)[1] if name == "answer" else None
            hint = f" If the answer is in {likely}, set answer_column: {likely}." if likely else suggest(name, known)
            raise InputError(
                f"The reward {reward.__name__} needs {name}, and {which} has no such column.{hint} "
                f"Its columns are {', '.join(known)}. Add one, set {name} in reward_options, or use other reward_funcs."
            )


def score(
    rewards: list[Reward],
    rows: list[dict[str, object]],
    texts: list[str],
    token_ids: list[list[int]],
    state: object = None,
) -> dict[str, list[float | None]]:
    """Return each reward's values for texts that no model sampled."""
    arguments = reward_arguments(rows, texts, token_ids, state)
    return {reward.__name__: reward(**arguments) for reward in rewards}


def weighted_total(values: Sequence[float | None], weights: Sequence[float] | None) -> float | None:
    """Return the total, or None if every reward abstains. A reward past the end of `weights` weighs 1."""
    pairs = zip(values, chain(weights or (), repeat(1.0)), strict=False)
    given = [weight * value for value, weight in pairs if value is not None and not math.isnan(value)]
    return sum(given) if given else None


def as_completion(prompt: object, text: Any) -> object:
    """Give a completion its prompt's form, which is a string or a list of messages. A transcript is left as it is."""
    if isinstance(prompt, str) or not isinstance(text, str):
        return text
    return [{"role": "assistant", "content": text}]
