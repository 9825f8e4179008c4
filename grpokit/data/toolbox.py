"""The tools and the environment that a config names, and how they are described to the model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpokit.config.given import name_of
from grpokit.config.keys import SharedConfig
from grpokit.errors import InputError, first_line, suggest
from grpokit.user_code import function_in_file, library_folders

NOT_TOOLS = ("reset", "respond", "get_reward")


@dataclass(frozen=True)
class Toolbox:
    functions: dict[str, Callable[..., Any]]
    environment: Any  # a class, or None
    methods: list[str]  # those of the environment that are tools
    schemas: list[dict[str, Any]]

    @property
    def callables(self) -> list[Callable[..., Any]]:
        return [*self.functions.values(), *(getattr(self.environment, name) for name in self.methods)]

    @property
    def names(self) -> list[str]:
        return [*self.functions, *self.methods]


def _find(spec: str | Callable[..., Any], key: str) -> Callable[..., Any]:
    if callable(spec):
        return spec
    if ":" in spec:
        return function_in_file(spec, key)
    known = {
        name: value
        for modules in reversed(library_folders("tools"))
        for module in modules
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and callable(value) and not name.startswith("_")
    }
    if spec not in known:
        raise InputError(f"{key}: tools/ has no {spec}.{suggest(spec, known)} Name one there, or write file.py:name.")
    return known[spec]


def _schema(function: Callable[..., Any], key: str) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers' own kinds have no common base
        raise InputError(
            f"{key}: {name_of(function)} cannot be described to the model ({first_line(error)}). Give it a type for "
            "each argument, and a docstring with a line for each under 'Args:'. A helper's name starts with _."
        ) from None


def load_toolbox(config: SharedConfig) -> Toolbox | None:
    """None where a rollout is one reply."""
    keys = config.recipe_keys
    if not keys.has_episodes:
        return None
    functions = [_find(spec, "tools") for spec in keys.tools]
    schemas = [_schema(function, "tools") for function in functions]
    environment, methods = keys.environment and _find(keys.environment, "environment"), []
    if isinstance(environment, type):
        members = inspect.getmembers(environment, inspect.isfunction)
        methods = [name for name, _ in members if name not in NOT_TOOLS and not name.startswith("_")]
        schemas += [_schema(getattr(environment, name), "environment") for name in methods]
    if environment and not (isinstance(environment, type) and hasattr(environment, "reset")):
        raise InputError(f"environment: {name_of(environment)} is not a class with a reset method. Name one.")
    names = [schema["function"]["name"] for schema in schemas]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"tools: two tools are called {name}. Rename one.")
    return Toolbox(dict(zip(names, functions, strict=False)), environment, methods, schemas)
