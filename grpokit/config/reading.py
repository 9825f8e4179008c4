"""Build a config from a YAML file and overrides, and explain what is wrong with one."""

import os
import sys
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from grpokit.config.earlier_runs import follow_run, following_run, run_holding, with_pinned_base
from grpokit.config.foreign_keys import HINTS
from grpokit.config.shared_config import PATH_KEYS_READ, C, SharedConfig
from grpokit.config.sources_and_rewards import holds_rows
from grpokit.config.variables import expanded
from grpokit.config.yaml_file import parse_yaml
from grpokit.errors import InputError, suggest
from grpokit.storage.folder import RunFolder
from grpokit.storage.migrations import current_config
from grpokit.text_files import SAVE_AS_UTF8, open_text

MAX_CONFIG_BYTES = 256 << 10
_PATH_KEYS = (*PATH_KEYS_READ, "output_dir", "save_path")


def recipe_classes(cls: type[SharedConfig]) -> dict[str, Any]:
    """Return the config class of each recipe, by its name: `cls`, and those that are defined beside it."""
    found = [*vars(sys.modules[cls.__module__]).values(), cls]
    classes = [value for value in found if isinstance(value, type) and issubclass(value, SharedConfig)]
    by_name = {}
    for recipe_class in classes:
        name = recipe_class.model_fields["recipe"].default
        if name or recipe_class is cls:
            by_name[name] = recipe_class
    return by_name


def all_fields(cls: type[SharedConfig]) -> dict[str, FieldInfo]:
    classes = recipe_classes(cls).values()
    return {key: field for recipe_class in classes for key, field in recipe_class.model_fields.items()}


def untyped_keys(cls: type[SharedConfig]) -> list[str]:
    return [key for key, field in all_fields(cls).items() if get_origin(field.annotation) is dict]


def class_for(cls: type[C], values: dict[str, object], places: dict[str, str]) -> type[C]:
    classes = recipe_classes(cls)
    name = str(values.get("recipe") or cls.model_fields["recipe"].default).lower()
    if name not in classes:
        hint = suggest(name, classes) or f" Choose among {', '.join(classes)}."
        raise InputError(f"{places.get('recipe', 'config')}: there is no recipe {name[:80]}.{hint}")
    return classes[name]


def read_values(
    cls: type[SharedConfig], path: str | os.PathLike[str] | None, overrides: dict[str, object]
) -> tuple[dict[str, object], dict[str, str]]:
    """Return each key's value, and the place that set it."""
    values, places = {}, {}
    if path is not None:
        with open_text(Path(path).expanduser(), MAX_CONFIG_BYTES, fix=SAVE_AS_UTF8) as file:
            for key, (value, line) in parse_yaml(file.read(), str(path), untyped_keys(cls)).items():
                values[key] = value
                places[key] = f"{path}, line {line}"
    return values | overrides, places | {key: f"--{key}" for key in overrides}


def _tidy(cls: type[SharedConfig], values: dict[str, object]) -> dict[str, object]:
    """Expand ~ in paths, take choices in any case, and let null or None mean the default unless it is a value."""

    def as_path(value: object) -> object:
        if holds_rows(value):
            return value
        if isinstance(value, dict) and "path" in value:
            return value | {"path": as_path(value["path"])}
        if isinstance(value, list | tuple):
            return [as_path(item) for item in value]
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    tidy: dict[str, object] = {}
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
        hint = ""
        if name == key:  # the unknown key is at the top level
            owners = [recipe for recipe, other in recipe_classes(cls).items() if key in other.model_fields]
            if owners:
                own = cls.model_fields["recipe"].default
                return (
                    f"{place}: {key} is a key of {' and '.join(owners)}, not of {own}. Remove it, or change `recipe`."
                )
            hint = f" {HINTS[key]}" if key in HINTS else suggest(key, cls.model_fields)
        hint = hint or " See --help for the keys; other TRL options go in trl_options."
        return f"{place}: unknown key {name}.{hint}"
    if error["type"] == "missing":
        return f"{place}: {name} is required. Add it to the config."
    return f"{place}: {name} cannot be {str(error['input'])[:80]!r}. {message}."


def _validated(cls: type[C], values: dict[str, object], places: dict[str, str], source: str) -> C:
    cls = class_for(cls, values, places)
    try:
        tidy = _tidy(cls, current_config(values, cls.model_fields))
        config = cls.model_validate(follow_run(tidy))
    except ValidationError as failure:
        # A misspelt key also shows up as a missing one, and the misspelling is the cause.
        errors = [error for error in failure.errors() if error["type"] == "extra_forbidden"] or failure.errors()[:1]
        raise InputError("\n".join(_explain(cls, error, places, source) for error in errors)) from None
    return config.with_keys(_is_frozen=True)


def read_config(
    cls: type[C],
    path: str | os.PathLike[str] | None,
    overrides: dict[str, object],
    fallback: dict[str, object] | None = None,
) -> C:
    """Validate the file's keys, with the overrides on top and `fallback` beneath.

    A `recipe` key chooses among the classes that are defined beside `cls`.
    """
    values, places = read_values(cls, path, overrides)
    values, written = expanded((fallback or {}) | values, places)
    config = _validated(cls, values, places, str(path or "config"))
    is_followed = config.init_adapter != values.get("init_adapter")  # model_name was a run, and now names its base
    written = {place: text for place, text in written.items() if not (is_followed and "model_name" in place)}
    config = config.with_keys(_written=written)
    if not config.overwrite:
        config = following_run(RunFolder(config.output_dir), config, is_same_run=True)
    return following_run(run_holding(config.init_adapter or config.model_name), config, is_same_run=False)


def is_true(value: object) -> bool:
    """Read a flag's value before the config is validated."""
    return str(value).lower() in ("true", "yes", "on", "1")


def read_run_config(cls: type[C], run: RunFolder, file: Path, overrides: dict[str, Any]) -> C:
    """Read a config in a run's folder, which may be someone else's.

    Unless the overrides set `trust_remote_code`, it can run no code and read no environment variable.
    """
    values, places = read_values(cls, file, {})
    values |= run.record().get("variables", {}) | {"trust_remote_code": False, "overwrite": False}
    is_trusted = is_true(overrides.get("trust_remote_code"))
    values |= {"vllm_server_base_url": None} | overrides
    for key in list(values if is_trusted else overrides):
        try:
            values |= expanded({key: values[key]}, places)[0]
        except InputError:
            # A stored key may name a variable that is not set. A command that needs the variable says so later.
            if key in overrides:
                raise
    config = _validated(cls, values, places | {key: f"--{key}" for key in overrides}, str(file))
    untrusted = frozenset() if is_trusted else frozenset(values.keys() - overrides.keys())
    return with_pinned_base(run, config).with_keys(_untrusted=untrusted)
