"""What the commands share: finding the recipe and its config class, and reading their arguments."""

import argparse
from pathlib import Path
from typing import TypeVar

from grpokit.config.command_line import Parser
from grpokit.config.earlier_runs import run_holding
from grpokit.config.reading import read_config, read_run_config
from grpokit.config.shared_config import SharedConfig
from grpokit.errors import InputError
from grpokit.user_code import import_script

C = TypeVar("C", bound=SharedConfig)


def parse_with_keys(parser: Parser, arguments: list[str]) -> tuple[type[SharedConfig], argparse.Namespace]:
    """Return the config class of the user's conf_train.py or ours, and the arguments with their `overrides`."""
    cls = import_script("conf_train").Config
    return cls, parser.parse_with_keys(cls, arguments)


def file_and_config(parser: Parser, arguments: list[str]) -> tuple[str, SharedConfig]:
    """Read `FILE [--config F] [--key value ...]` for a command that needs no model."""
    parser.add_argument("file", metavar="FILE", nargs="?")
    cls, options = parse_with_keys(parser, arguments)
    if not options.file:
        parser.error("Name one file")
    overrides = {"train_data_path": options.file} | options.overrides
    return options.file, read_as_data(cls, options.config, overrides, fallback={"model_name": "-"})


def read_as_data(cls: type[C], path: str | None, overrides: dict[str, object], fallback: dict[str, object]) -> C:
    """Read the config of a command that does not train. One that a run stored runs no code unless the user says so."""
    file = Path(path or "").expanduser()
    run = run_holding(file) if file.name == "config.yaml" else None
    if run:
        return read_run_config(cls, run, file, overrides)
    return read_config(cls, path, overrides, fallback)


def refuse_code_of_a_run(arguments: list[str]) -> None:
    """Refuse to work inside a run's folder, because commands prefer the code in the working directory."""
    found = [name for name in ("conf_train.py", "rewards", "tools") if Path(name).exists()]
    is_trusted = any(argument.startswith("--trust_remote_code") for argument in arguments)
    if found and run_holding(".") and not is_trusted:
        raise InputError(
            f"{Path.cwd()} belongs to a run, and holds {found[0]}. "
            "Run this from another folder, or read that code and pass --trust_remote_code."
        )


def add_run_argument(
    parser: argparse.ArgumentParser, what: str = "a finished run's output_dir, or a checkpoint in one"
) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help=what)
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code that the run's config names")
