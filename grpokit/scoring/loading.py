"""Find the reward functions that a config names."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

from grpokit.config.base_keys import BaseKeys
from grpokit.config.named_code import Function, check_options, find_code
from grpokit.config.shared_config import SharedConfig
from grpokit.config.sources_and_rewards import name_of
from grpokit.data.toolbox import load_toolbox
from grpokit.errors import InputError, suggest
from grpokit.rollout.agent_workers.function import load_agent
from grpokit.sandbox.bubblewrap import require_sandbox_for
from grpokit.scoring.rewards import Reward
from grpokit.user_code import code_fingerprint, function_in_folder

CONFIG_PARAMETERS = ("reasoning_tag", "answer_tag", "max_completion_length")  # given to a reward that names them
Spec = str | Function
Options = Mapping[str, dict[str, Any]]


class FromRewards:
    """A descriptor that acts as a static method: the function of the same name in rewards/, found on first use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self._found: dict[str, Function] = {}  # by working directory

    def __get__(self, instance: object, owner: type) -> Function:
        folder = os.getcwd()
        if folder not in self._found:
            self._found[folder] = function_in_folder(self._name, "rewards", "rewards")
        return self._found[folder]


def _load(spec: Spec, options: Options, config: SharedConfig, key: str) -> Reward:
    name = _name(spec)
    function = find_code(config, key, spec)
    own_options = options.get(str(spec), options.get(name, {}))
    check_options(config, name, own_options)
    require_sandbox_for(function)
    # A functools.partial has already set the parameters in its `keywords`.
    unset = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()
    from_config = {parameter: getattr(config, parameter) for parameter in CONFIG_PARAMETERS if parameter in unset}
    return Reward(name, function, from_config | own_options, config.reward_timeout)


def _name(spec: Spec) -> str:
    return name_of(spec) if callable(spec) else spec.rpartition(":")[2]


def _paid_by_environment(environment_reward: list[float | None]) -> list[float | None]:
    return environment_reward


def environment_reward(config: BaseKeys) -> list[Reward]:
    """Return the environment's `get_reward`, or what the agent returns, as a reward with the name of either."""
    toolbox = load_toolbox(config)
    environment = toolbox.environment if toolbox else None
    agent = load_agent(config)
    judge: Any = agent.function if agent else environment
    if not (agent or hasattr(environment, "get_reward")):
        return []
    reward = Reward(name_of(judge), _paid_by_environment)
    reward.fingerprint = code_fingerprint(judge)
    return [reward]


def refuse_environments_ahead(rewards: Sequence[Reward]) -> None:
    for reward in rewards:
        if "environments" in reward.parameters:
            raise InputError(
                f"max_staleness: the reward {reward.__name__} takes environments, which a checkpoint cannot hold. "
                "Move it into the environment's get_reward, or remove max_staleness."
            )


def load_metric(config: SharedConfig) -> Reward | None:
    """Load the reward that `eval_metric` names."""
    if not config.eval_metric:
        return None
    own = environment_reward(config) if config.eval_metric == config.own_judge else []
    if own:
        return own[0]
    return _load(config.eval_metric, config.reward_options, config, "eval_metric")


def index_among(rewards: Sequence[Reward], metric: Reward | None) -> int | None:
    """Return the index of the reward that is the metric. Names are not compared, since two functions may share one."""
    if not metric:
        return None
    return next((index for index, reward in enumerate(rewards) if reward.is_same_as(metric)), None)


def load_rewards(specs: Sequence[Spec], options: Options, config: SharedConfig) -> list[Reward]:
    """Load the rewards that `reward_funcs` names or holds, each with its own `reward_options`."""
    rewards: dict[str, Reward] = {}
    for number, spec in enumerate(specs, 1):
        reward = _load(spec, options, config, "reward_funcs")
        if callable(spec) and reward.__name__ in rewards:  # lambdas, or closures of one function
            reward.__name__ += f"_{number}"
        if reward.__name__ in rewards:
            raise InputError(
                f"reward_funcs names two rewards called {reward.__name__}. Rename one, or use reward_weights."
            )
        rewards[reward.__name__] = reward
    known = {*rewards, *map(str, specs), config.eval_metric, _name(config.eval_metric or "")}
    unknown = options.keys() - known
    if unknown:
        name = next(iter(unknown))
        raise InputError(f"reward_options names {name}, which is not in reward_funcs.{suggest(name, rewards)}")
    return list(rewards.values())
