"""Build a config from a YAML file and overrides, and explain what is wrong with one."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from grpokit.config.keys import SharedConfig
from grpokit.config.yaml_file import parse_yaml
from grpokit.errors import InputError, suggest
from grpokit.text import open_text

MAX_CONFIG_BYTES = 256 << 10
_PATH_KEYS = ("model_name", "init_adapter", "train_data_path", "eval_data_path", "output_dir", "save_path")

C = TypeVar("C", bound=SharedConfig)


def _untyped_keys(cls: type[SharedConfig]) -> list[str]:
    return [key for key, field in cls.model_fields.items() if get_origin(field.annotation) is dict]


def describe_keys(cls: type[SharedConfig]) -> str:
    lines = ["Any config key can be given as --key value. Write lists as a,b and mappings as '{a: 1}'.", ""]
    for key, field in cls.model_fields.items():
        default = "required" if field.is_required() else f"default {field.default!r}"
        lines += [f"  --{key}  ({default})", f"      {field.description}"]
    return "\n".join(lines)


def parse_flags(
    cls: type[SharedConfig], arguments: Sequence[str], positional: list[str] | None = None, valued: Sequence[str] = ()
) -> tuple[str | None, dict[str, Any]]:
    """Split `--config F --key value --flag` into the file and the overrides. Other words go to `positional`.

    `valued` names a command's own flags that need a value.
    """
    flags: dict[str, Any] = {}
    pending = list(arguments)
    while pending:
        argument = pending.pop(0)
        if not argument.startswith("--"):
            if positional is None:
                raise InputError(f"Unexpected argument {argument!r}. Write --config FILE, or --key value.")
            positional.append(argument)
            continue
        name, equals, value = argument[2:].partition("=")
        key = name.replace("-", "_")
        field = cls.model_fields.get(key)
        if not equals and pending and not pending[0].startswith("--"):
            value = pending.pop(0)
        elif not equals:
            if key in ("config", *valued) or (field and bool not in (field.annotation, *get_args(field.annotation))):
                raise InputError(f"--{name} needs a value. Write --{name} VALUE.")
            value = "true"
        if value.startswith(("[", "{")) and key != "system_prompt":
            flags[key] = parse_yaml(f"{key}: {value}", f"--{name}", _untyped_keys(cls))[key][0]
        else:
            flags[key] = None if value == "null" else value
    return flags.pop("config", None), flags


def _tidy(cls: type[SharedConfig], values: dict[str, Any]) -> dict[str, Any]:
    """Expand ~ in paths, take choices in any case, and let null or None mean the default unless it is a value."""

    def as_path(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [as_path(item) for item in value]
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    tidy: dict[str, Any] = {}
    for key, value in values.items():
        field = cls.model_fields.get(key)
        if field and value in (None, "None") and "none" not in get_args(field.annotation):
            if type(None) in get_args(field.annotation):
                tidy[key] = None
        elif field and get_origin(field.annotation) is Literal and isinstance(value, str):
            tidy[key] = value.lower()
        else:
            tidy[key] = as_path(value) if key in _PATH_KEYS else value
    return tidy


def _explain(cls: type[SharedConfig], error: Any, places: dict[str, str], source: str) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return f"{source}: {message}."
    key = error["loc"][0]
    name = ".".join(str(part) for part in error["loc"] if str(part).isidentifier() or isinstance(part, int))
    place = places.get(key, source)
    if error["type"] == "extra_forbidden":
        hint = suggest(key, cls.model_fields) if name == key else ""
        return f"{place}: unknown key {name}.{hint or ' See --help for the keys; other TRL options go in trl_options.'}"
    if error["type"] == "missing":
        return f"{place}: {name} is required. Add it to the config."
    return f"{place}: {name} cannot be {str(error['input'])[:80]!r}. {message}."


def read_config(
    cls: type[C], path: str | os.PathLike[str] | None, overrides: dict[str, Any], fallback: dict[str, Any] | None = None
) -> C:
    """Validate the file's keys, with the overrides on top and `fallback` beneath."""
    values, places = dict(fallback or {}), {}
    if path is not None:
        with open_text(Path(path).expanduser(), MAX_CONFIG_BYTES) as file:
            for key, (value, line) in parse_yaml(file.read(), str(path), _untyped_keys(cls)).items():
                values[key], places[key] = value, f"{path}, line {line}"
    places |= {key: f"--{key}" for key in overrides}
    try:
        return cls.model_validate(_tidy(cls, values | overrides))
    except ValidationError as failure:
        # One message: a misspelt key also shows up as a missing one, and the misspelling is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise InputError(_explain(cls, error, places, str(path or "config"))) from None


def read_command_line(cls: type[C], arguments: Sequence[str] | None = None) -> C:
    """Read `--config F` and overrides, by default from `sys.argv`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if "--help" in arguments or "-h" in arguments:
        print(f"usage: {Path(sys.argv[0]).name} --config FILE [--key value ...]\n\n{describe_keys(cls)}")
        sys.exit(0)
    if not arguments:
        raise InputError("No config was given. Write --config FILE, for example --config configs/demo.yaml.")
    return read_config(cls, *parse_flags(cls, arguments))
