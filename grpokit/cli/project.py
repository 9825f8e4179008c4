"""What the commands share: finding the recipe and its config class, and reading their arguments."""

import argparse
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from grpokit.config.keys import SharedConfig
from grpokit.config.reading import describe_keys, parse_flags, read_config
from grpokit.console import note
from grpokit.errors import InputError
from grpokit.storage.folder import RunFolder
from grpokit.user_code import INSTALLED, import_file


def import_script(name: str) -> ModuleType:
    """The user's edited copy in the working directory, or the installed one."""
    path = Path(f"{name}.py").resolve()
    if not path.is_file():
        if not (path := INSTALLED / f"{name}.py").is_file():
            raise InputError(f"There is no {name}.py in {Path.cwd()}. Run the command from the folder that has it.")
    elif path.parent != INSTALLED and name not in sys.modules:
        note(f"Using {path}.")
    return import_file(path, name)


def show_help(arguments: list[str], usage: str | None) -> None:
    if "--help" in arguments or "-h" in arguments:
        print(f"{usage}\n{describe_keys(import_script('conf_train').Config, arguments)}")
        sys.exit(0)


def file_and_config(arguments: list[str], usage: str | None) -> tuple[str, SharedConfig]:
    """Read `FILE [--config F] [--key value ...]` for a command that needs no model."""
    show_help(arguments, usage)
    cls = import_script("conf_train").Config
    files: list[str] = []
    path, overrides = parse_flags(cls, arguments, files)
    if len(files) != 1:
        raise InputError(f"Name one file. {str(usage).splitlines()[0]}")
    return files[0], read_config(cls, path, {"train_data_path": files[0]} | overrides, fallback={"model_name": "-"})


def take_count(overrides: dict[str, Any], flag: str) -> int | None:
    """Remove a command's own flag from the overrides."""
    value = overrides.pop(flag, None)
    if value is not None and not (str(value).isdecimal() and int(value) > 0):
        raise InputError(f"--{flag} takes a number of at least 1, such as --{flag} 8.")
    return value and int(value)


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a finished run's output_dir, or a checkpoint in one")
    parser.add_argument("--trust_remote_code", action="store_true", help="allow the model's own code, and pickles")


def without_tools(config: SharedConfig) -> SharedConfig:
    """For a command that runs none."""
    if not config.recipe_keys.has_episodes:
        return config
    note("This command leaves out the config's tools and environment.")
    return config.model_copy(update={"tools": [], "environment": None, "max_turns": None})


def open_run(path: Path, trusted: bool, runs_tools: bool = False) -> tuple[RunFolder, SharedConfig]:
    """A run and its config. The folder may be someone else's, so only the command line can grant trust."""
    is_inside = not (path / "run.json").exists() and path.is_dir() and (path.resolve().parent / "run.json").exists()
    run = RunFolder(path.resolve().parent if is_inside else path)
    run.record()
    config = read_config(import_script("conf_train").Config, run.path / "config.yaml", {"trust_remote_code": trusted})
    for key in ("model_name", "train_data_path", "eval_data_path"):
        if isinstance(value := getattr(config, key), str):
            setattr(config, key, run.locate(value))
    if not runs_tools:
        return run, without_tools(config)
    for spec in map(str, [*config.recipe_keys.tools, config.recipe_keys.environment]):
        file = Path(spec.rpartition(":")[0]).expanduser().resolve()
        if ":" in spec and file.is_relative_to(run.path.resolve()) and not trusted:
            raise InputError(f"{spec} is code that came with the run. Read it, and then pass --trust_remote_code.")
    return run, config
