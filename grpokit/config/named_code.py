"""Find the rewards, tools and environments that a config names, and learn what they need."""

import inspect
import re
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Literal, TypeVar, get_args

from grpokit.config.base_keys import BaseKeys
from grpokit.config.key_groups import DataKeys
from grpokit.errors import InputError
from grpokit.secrets import REFERENCE, Place, map_texts
from grpokit.user_code import function_named

Need = Literal["gold", "format", "tests", "gym", "sandbox"]
Function = Callable[..., object]
F = TypeVar("F", bound=Function)


def needs(*wanted: Need) -> Callable[[F], F]:
    """Declare what a reward or a tool cannot work without, so that a run can provide it or refuse to start.

    A reward that declares nothing may read any column, so no row is refused for its sake.
    """
    unknown = set(wanted) - set(get_args(Need))
    if unknown:
        name = unknown.pop()
        raise InputError(f"needs: {name!r} is not known. Choose among {', '.join(get_args(Need))}.")

    def declare(function: F) -> F:
        vars(function)["needs"] = frozenset(wanted) | (needs_of(function) or frozenset())
        return function

    return declare


sandboxed = needs("sandbox")


def needs_of(function: Function) -> frozenset[Need] | None:
    """Return what a function, or the one inside a partial, has declared. It is None without a declaration."""
    declared = getattr(getattr(function, "func", function), "needs", None)
    return declared if isinstance(declared, frozenset) else None


def is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def find_code(config: BaseKeys, key: str, spec: str | Function) -> Function:
    """Return the function or class that `spec`, one value of a config key, stands for."""
    if callable(spec):
        return spec
    if ":" in spec and key in config.untrusted_keys:
        raise InputError(f"{key}: a run's folder asks to run {spec}. Read that file, and pass --trust_remote_code.")
    with chdir(Path.cwd()):  # a file that changes the directory as it is imported must not move the run
        return function_named(spec, key)


def check_options(config: BaseKeys, name: str, options: dict[str, object]) -> None:
    """Refuse to let a run's folder choose the address that a reward talks to, or read the environment.

    Also refuse a ${VARIABLE} that is still in the options, which means that it was not set.
    """
    if "reward_options" in config.untrusted_keys and re.search(r"://|\$\{", str(options)):
        raise InputError(
            f"reward_options: a run's folder gives {name} an address or a variable. "
            "Read its config.yaml, and pass --trust_remote_code."
        )

    def refuse_variable(place: Place, text: str) -> None:
        if unset := REFERENCE.search(text):
            raise InputError(f"reward_options: {name} needs the environment variable {unset[1] or unset[2]}. Set it.")

    map_texts(options, refuse_variable)


def named_rewards(config: DataKeys) -> list[Function | None]:
    """Return each reward that the config names, and then its metric. One that cannot be loaded is None."""
    named = [("reward_funcs", spec) for spec in config.reward_funcs]
    if config.eval_metric:
        named.append(("eval_metric", config.eval_metric))
    found: list[Function | None] = []
    for key, spec in named:
        try:
            found.append(find_code(config, key, spec))
        except InputError:  # a command that calls the reward reports that fault
            found.append(None)
    return found


def declared_needs(config: DataKeys) -> list[frozenset[Need] | None]:
    return [needs_of(function) if function else None for function in named_rewards(config)]


def is_needed(config: DataKeys, need: Need) -> bool:
    return any(need in declared for declared in declared_needs(config) if declared)


def relies_on_gold(config: DataKeys) -> bool:
    """Say whether a row that lacks a gold answer is a mistake, because no reward could tell what is right in it."""
    is_about_answers = all(
        declared is not None and declared <= {"gold", "format"} for declared in declared_needs(config)
    )
    return is_about_answers and not (config.eval_metric or config.own_judge)


def wants_gold(config: DataKeys) -> bool:
    """Say whether anything compares replies with gold answers, so that the reader should look hard for them."""
    return relies_on_gold(config) or is_needed(config, "gold")
