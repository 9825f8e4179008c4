"""Let one run start from another, by naming its folder as the model."""

from pathlib import Path
from typing import Any

import yaml

from grpokit.errors import InputError, first_line
from grpokit.models.adapters import WEIGHTS, find_weights
from grpokit.runs.folder import RunFolder


def resolve_model(name: str, key: str) -> tuple[str, str | None]:
    """The whole model that a name stands for, and the adapter on it. Any name but a run's stands for itself."""
    is_checkpoint = (Path(name) / "checkpoint.json").is_file()
    run = RunFolder(Path(name).resolve().parent if is_checkpoint else name)
    if not (run.path / "run.json").is_file():
        return name, None
    if not ((folder := find_weights(name, key)) / WEIGHTS).is_file():
        return str(folder), None
    try:
        base = str(yaml.safe_load((run.path / "config.yaml").read_bytes())["model_name"])
    except (OSError, KeyError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{key}: {run.path} has no config.yaml that names its base ({first_line(error)}).") from None
    return run.locate(base), name


def follow_run(keys: dict[str, Any]) -> dict[str, Any]:
    """Where `model_name` is a run, name what it trained instead."""
    if not isinstance(keys.get("model_name"), str):
        return keys
    base, adapter = resolve_model(keys["model_name"], "model_name")
    if adapter and keys.get("init_adapter"):
        raise InputError(f"model_name: the run {adapter} has an adapter, and init_adapter names one too. Remove that.")
    return keys | {"model_name": base} | ({"init_adapter": adapter} if adapter else {})
