"""The tools and the environment that a config names, and how they are described to the model."""

import inspect
from dataclasses import dataclass
from typing import Any

from grpokit.config.base_keys import BaseKeys
from grpokit.config.named_code import Function, find_code
from grpokit.config.sources_and_rewards import name_of
from grpokit.errors import InputError, first_line

NOT_TOOLS = ("reset", "respond", "get_reward")


@dataclass(frozen=True)
class Toolbox:
    """The tool functions and the environment class of a run, with the JSON schema of each tool."""

    functions: dict[str, Function]
    environment: Any  # a class, or None
    methods: list[str]  # the names of the environment's methods that are tools
    schemas: list[dict[str, Any]]

    @property
    def callables(self) -> list[Function]:
        return [*self.functions.values(), *(getattr(self.environment, name) for name in self.methods)]

    @property
    def names(self) -> list[str]:
        return [*self.functions, *self.methods]


def can_close(environment: type) -> bool:
    """Say whether the class has a `close` that cleans up. One that takes arguments is a tool."""
    close = getattr(environment, "close", None)
    return callable(close) and len(inspect.signature(close).parameters) == 1


def _schema(function: Function, key: str) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # the errors of transformers have no common base class
        raise InputError(
            f"{key}: {name_of(function)} cannot be described to the model ({first_line(error)}). Give it a type for "
            "each argument, and a docstring with a line for each under 'Args:'. A helper's name starts with _."
        ) from None


def load_toolbox(config: BaseKeys) -> Toolbox | None:
    """Load the tools and the environment, or return None where there are none."""
    if not (config.tools or config.environment):
        return None
    functions = [find_code(config, "tools", spec) for spec in config.tools]
    schemas = [_schema(function, "tools") for function in functions]
    environment = config.environment and find_code(config, "environment", config.environment)
    methods = []
    if isinstance(environment, type):
        members = inspect.getmembers(environment, inspect.isfunction)
        not_tools = (*NOT_TOOLS, "close") if can_close(environment) else NOT_TOOLS
        methods = [name for name, _ in members if name not in not_tools and not name.startswith("_")]
        schemas += [_schema(getattr(environment, name), "environment") for name in methods]
    if environment and not (isinstance(environment, type) and hasattr(environment, "reset")):
        raise InputError(f"environment: {name_of(environment)} is not a class with a reset method. Name one.")
    names = [schema["function"]["name"] for schema in schemas]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"tools: two tools are called {name}. Rename one.")
    return Toolbox(dict(zip(names, functions, strict=False)), environment, methods, schemas)
