"""Find the reward functions that a config names."""

import inspect
import os
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpokit.config.keys import SharedConfig
from grpokit.errors import InputError, suggest
from grpokit.scoring.rewards import Reward
from grpokit.user_code import INSTALLED, import_file, import_folder

CONFIG_PARAMETERS = ("reasoning_tag", "answer_tag", "max_completion_length")  # given to a reward that names them


def _folder_functions(folder: Path) -> dict[str, Callable[..., Any]]:
    functions: dict[str, Callable[..., Any]] = {}
    for module in import_folder(folder):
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
    # The user's folder is imported first, so that the name `rewards` means it wherever it can.
    folders = [folder for folder in (Path("rewards").resolve(), INSTALLED / "rewards") if folder.is_dir()]
    return dict(ChainMap(*map(_folder_functions, folders)))


class FromRewards:
    """A static method that is the function of the same name in rewards/, looked up on first use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self._found: dict[str, Callable[..., Any]] = {}  # by working directory

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if (folder := os.getcwd()) not in self._found:
            self._found[folder] = reward_library()[self._name]
        return self._found[folder]


def _find(spec: str, library: dict[str, Callable[..., Any]]) -> tuple[str, Callable[..., Any]]:
    file, _, name = spec.rpartition(":")
    if not file:
        known = [key for key in library if key.endswith("_reward_func")]
        if name not in known:
            raise InputError(
                f"reward_funcs: rewards/ has no {name}.{suggest(name, known)} "
                "Name a public *_reward_func there, or write path/to/file.py:function."
            )
        return name, library[name]
    path = Path(file).expanduser()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"reward_funcs: {file} is not a Python file. Relative paths start at {Path.cwd()}.")
    functions = {key: value for key, value in vars(import_file(path)).items() if callable(value)}
    if name not in functions:
        raise InputError(f"reward_funcs: {file} defines no function {name}.{suggest(name, functions)}")
    return name, functions[name]


def load_rewards(specs: Sequence[str], options: Mapping[str, dict[str, Any]], config: SharedConfig) -> list[Reward]:
    """Load the rewards that `reward_funcs` names, each with its entry of `reward_options`."""
    library = reward_library()
    rewards: dict[str, Reward] = {}
    for spec in specs:
        name, function = _find(spec, library)
        if name in rewards:
            raise InputError(f"reward_funcs names two rewards called {name}. Rename one, or use reward_weights.")
        given = {
            key: getattr(config, key) for key in CONFIG_PARAMETERS if key in inspect.signature(function).parameters
        }
        rewards[name] = Reward(name, function, given | options.get(spec, options.get(name, {})))
    for name in set(options) - set(rewards) - set(specs):
        raise InputError(f"reward_options names {name}, which is not in reward_funcs.{suggest(name, rewards)}")
    return list(rewards.values())
