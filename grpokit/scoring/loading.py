"""Find the reward functions that a config names."""

import inspect
import os
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from grpokit.config.given import name_of
from grpokit.config.keys import SharedConfig
from grpokit.data.toolbox import load_toolbox
from grpokit.errors import InputError, suggest
from grpokit.scoring.rewards import Reward
from grpokit.scoring.sandbox import require_sandbox_for
from grpokit.user_code import code_fingerprint, function_in_file, library_folders

CONFIG_PARAMETERS = ("reasoning_tag", "answer_tag", "max_completion_length")  # given to a reward that names them
Spec = str | Callable[..., Any]
Options = Mapping[str, dict[str, Any]]


def _folder_functions(modules: list[ModuleType]) -> dict[str, Callable[..., Any]]:
    functions: dict[str, Callable[..., Any]] = {}
    for module in modules:
        for name, value in vars(module).items():
            wanted = name.endswith("_reward_func") or name in ("extract_xml_answer", "count_xml")
            if (
                wanted
                and callable(value)
                and not name.startswith("_")
                and functions.setdefault(name, value) is not value
            ):
                raise InputError(f"{module.__file__} defines {name}, and so does another file there. Rename one.")
    return functions


def reward_library() -> dict[str, Callable[..., Any]]:
    """The functions of the installed rewards/, overlaid by those of rewards/ in the working directory."""
    return dict(ChainMap(*map(_folder_functions, library_folders("rewards"))))


class FromRewards:
    """A static method that is the function of the same name in rewards/, looked up on first use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self._found: dict[str, Callable[..., Any]] = {}  # by working directory

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if (folder := os.getcwd()) not in self._found:
            self._found[folder] = reward_library()[self._name]
        return self._found[folder]


def _find(spec: str, library: dict[str, Callable[..., Any]], key: str) -> tuple[str, Callable[..., Any]]:
    file, _, name = spec.rpartition(":")
    if not file:
        known = [each for each in library if each.endswith("_reward_func")]
        if name not in known:
            raise InputError(
                f"{key}: rewards/ has no {name}.{suggest(name, known)} "
                "Name a public *_reward_func there, or write path/to/file.py:function."
            )
        return name, library[name]
    return name, function_in_file(spec, key)


def _load(
    spec: Spec, options: Options, config: SharedConfig, library: dict[str, Callable[..., Any]], key: str
) -> Reward:
    name, function = (name_of(spec), spec) if callable(spec) else _find(spec, library, key)
    require_sandbox_for(function)
    unset = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()  # a partial's
    given = {each: getattr(config, each) for each in CONFIG_PARAMETERS if each in unset}
    return Reward(name, function, given | options.get(str(spec), options.get(name, {})), config.reward_timeout)


def metric_name(config: SharedConfig) -> str | None:
    spec = config.eval_metric
    return name_of(spec) if callable(spec) else spec and spec.rpartition(":")[2]


def environment_reward(config: SharedConfig) -> list[Reward]:
    """The environment's `get_reward`, if it has one, under the name of its class. Each episode calls it as it ends."""
    environment: Any = (toolbox := load_toolbox(config)) and toolbox.environment
    if not hasattr(environment, "get_reward"):
        return []
    reward = Reward(name_of(environment), lambda environment_reward: environment_reward)
    reward.fingerprint = code_fingerprint(environment)
    return [reward]


def refuse_environments_ahead(rewards: Sequence[Reward]) -> None:
    for reward in (each for each in rewards if "environments" in each.parameters):
        raise InputError(
            f"max_staleness: the reward {reward.__name__} takes environments, which a checkpoint cannot hold. "
            "Move it into the environment's get_reward, or remove max_staleness."
        )


def load_metric(config: SharedConfig) -> Reward | None:
    """The reward that `eval_metric` names."""
    if not config.eval_metric:
        return None
    if config.eval_metric == config.recipe_keys.environment and (own := environment_reward(config)):
        return own[0]
    return _load(config.eval_metric, config.recipe_keys.reward_options, config, reward_library(), "eval_metric")


def load_rewards(specs: Sequence[Spec], options: Options, config: SharedConfig) -> list[Reward]:
    """Load the rewards that `reward_funcs` names or holds, each with its entry of `reward_options`."""
    library = reward_library()
    rewards: dict[str, Reward] = {}
    for number, spec in enumerate(specs, 1):
        reward = _load(spec, options, config, library, "reward_funcs")
        if callable(spec) and reward.__name__ in rewards:  # lambdas, or closures of one function
            reward.__name__ += f"_{number}"
        if reward.__name__ in rewards:
            raise InputError(
                f"reward_funcs names two rewards called {reward.__name__}. Rename one, or use reward_weights."
            )
        rewards[reward.__name__] = reward
    for name in options.keys() - {*rewards, *map(str, specs), config.eval_metric, metric_name(config)}:
        raise InputError(f"reward_options names {name}, which is not in reward_funcs.{suggest(name, rewards)}")
    return list(rewards.values())
