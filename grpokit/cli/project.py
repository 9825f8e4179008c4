"""Find the recipe and its config class: the user's edited copies in the working directory, or the installed ones."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from grpokit.config.reading import describe_keys, parse_flags, read_config
from grpokit.console import note
from grpokit.errors import InputError
from grpokit.user_code import INSTALLED, import_file


def import_script(name: str) -> ModuleType:
    path = Path(f"{name}.py").resolve()
    if not path.is_file():
        path = INSTALLED / f"{name}.py"
    elif path.parent != INSTALLED and name not in sys.modules:
        note(f"Using {path}.")
    return import_file(path, name)


def show_help(arguments: list[str], usage: str | None) -> None:
    if "--help" in arguments or "-h" in arguments:
        print(f"{usage}\n{describe_keys(import_script('conf_train').Config)}")
        sys.exit(0)


def file_and_config(arguments: list[str], usage: str | None) -> tuple[str, Any]:
    """Read `FILE [--config F] [--key value ...]` for a command that needs no model."""
    show_help(arguments, usage)
    cls = import_script("conf_train").Config
    files: list[str] = []
    path, overrides = parse_flags(cls, arguments, files)
    if len(files) != 1:
        raise InputError(f"Name one file. {str(usage).splitlines()[0]}")
    return files[0], read_config(cls, path, {"train_data_path": files[0]} | overrides, fallback={"model_name": "-"})
