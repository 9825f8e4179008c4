"""Let one run start from another, by naming its folder as the model."""

from pathlib import Path
from typing import Any

import yaml

from grpokit.console import warn
from grpokit.errors import InputError, first_line
from grpokit.storage.folder import RunFolder
from grpokit.storage.weights import WEIGHTS, find_weights

MAX_CHAIN = 100  # of runs that are followed back
_BITS = {"load_in_4bit", "load_in_8bit"}


def _run_of(name: str) -> RunFolder | None:
    """The run that is this folder, or that has this checkpoint."""
    run = RunFolder(Path(name).resolve().parent if (Path(name) / "checkpoint.json").is_file() else name)
    return run if (run.path / "run.json").is_file() else None


def _stored_keys(run: RunFolder, key: str) -> dict[str, Any]:
    try:
        stored = yaml.safe_load((run.path / "config.yaml").read_bytes())
        return stored | {"model_name": run.locate(str(stored["model_name"]))}
    except (OSError, KeyError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{key}: {run.path} has no config.yaml that names its base ({first_line(error)}).") from None


def start_mark(model_name: str) -> str | None:
    """Where a model is what another run saved: that run's start, which training it anew or further changes."""
    parent = Path(model_name).resolve().parent
    is_saved = (Path(model_name) / "config.json").is_file() and not (Path(model_name) / "checkpoint.json").exists()
    return RunFolder(parent).record().get("start_id") if is_saved and (parent / "run.json").is_file() else None


def resolve_model(name: str, key: str) -> tuple[str, str | None]:
    """The whole model that a name stands for, and the adapter on it. Any name but a run's stands for itself."""
    if not (run := _run_of(name)):
        return name, None
    if not ((folder := find_weights(name, key)) / WEIGHTS).is_file():
        return str(folder), None
    base = _stored_keys(run, key)["model_name"]
    if (mark := run.record().get("base_mark")) and start_mark(base) not in (mark, None):
        warn(f"{base} has been trained again since {run.path} began from it, so that adapter may no longer fit it.")
    return base, name


def first_base(name: str) -> str:
    """The model that a chain of runs began with, where `name` is what one of them saved."""
    for _ in range(MAX_CHAIN):
        if not (Path(name).is_dir() and (run := _run_of(str(Path(name).resolve().parent)))):
            break
        if (stored := _stored_keys(run, "model_name")).get("from_scratch"):
            return str(run.path)
        name = stored["model_name"]
    return name


def follow_run(keys: dict[str, Any]) -> dict[str, Any]:
    """Where `model_name` is a run, name what it trained instead. An adapter brings its base's quantisation."""
    if not isinstance(keys.get("model_name"), str):
        return keys
    base, adapter = resolve_model(keys["model_name"], "model_name")
    if not (adapter and (run := _run_of(adapter))):
        return keys | {"model_name": base}
    if keys.get("init_adapter"):
        raise InputError(f"model_name: the run {adapter} has an adapter, and init_adapter names one too. Remove that.")
    stored = _stored_keys(run, "model_name")
    inherited = {} if keys.keys() & _BITS else {key: stored[key] for key in _BITS & stored.keys()}
    return keys | inherited | {"model_name": base, "init_adapter": adapter}
