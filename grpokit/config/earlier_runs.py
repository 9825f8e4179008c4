"""Let one run start from another, by naming its folder as the model."""

import re
from contextlib import suppress
from pathlib import Path

from grpokit.config.recipe_keys import AutoKeys
from grpokit.config.shared_config import C, SharedConfig
from grpokit.errors import InputError
from grpokit.storage.folder import RunFolder
from grpokit.storage.migrations import Stored, defaults_as_begun, ignored_images
from grpokit.storage.saved_weights import WEIGHTS, find_weights

MAX_CHAIN = 100  # of runs that are followed back
_BITS = {"load_in_4bit", "load_in_8bit"}


def _run_of(name: str) -> RunFolder | None:
    """Return the run that is this folder, or that has this checkpoint."""
    is_checkpoint = (Path(name) / "checkpoint.json").is_file()
    run = RunFolder(Path(name).resolve().parent if is_checkpoint else name)
    return run if (run.path / "run.json").is_file() else None


def _stored_keys(run: RunFolder) -> Stored:
    keys = run.keys()
    return keys | {"model_name": run.locate(str(keys.get("model_name")))}


def start_mark(model_name: str) -> str | None:
    """Return the `start_id` of the run that saved this model, if one did. Training that run again changes it."""
    parent = Path(model_name).resolve().parent
    is_saved = (Path(model_name) / "config.json").is_file() and not (Path(model_name) / "checkpoint.json").exists()
    if not (is_saved and (parent / "run.json").is_file()):
        return None
    return RunFolder(parent).record().get("start_id")


def resolve_model(name: str, key: str) -> tuple[str, str | None]:
    """Return the whole model that a name stands for, and the adapter on it. Only a run's name is changed."""
    run = _run_of(name)
    if not run:
        return name, None
    folder = find_weights(name, key)
    if not (folder / WEIGHTS).is_file():
        return str(folder), None
    base = _stored_keys(run)["model_name"]
    base_id = run.record().get("base_mark")
    if base_id and start_mark(base) not in (base_id, None):
        raise InputError(
            f"{key}: {base} has been trained again since {run.path} began from it, so that adapter no longer fits it. "
            "Restore those weights, or train that run again."
        )
    return base, name


def first_base(name: str) -> str:
    """Return the model that a chain of runs began with, where `name` is what one of them saved."""
    for _ in range(MAX_CHAIN):
        run = _run_of(str(Path(name).resolve().parent)) if Path(name).is_dir() else None
        if not run:
            break
        stored = _stored_keys(run)
        if stored.get("from_scratch"):
            return str(run.path)
        name = stored["model_name"]
    return name


def image_keys(stored: Stored) -> Stored:
    """Return the keys with which a run took images, which its adapter needs too."""
    return {key: stored[key] for key in ("vision", "processor_options") if stored.get(key)}


def follow_run(keys: Stored) -> dict[str, object]:
    """Replace a `model_name` that is a run by what it trained. An adapter brings its base's quantisation."""
    if not isinstance(keys.get("model_name"), str):
        return keys
    base, adapter = resolve_model(keys["model_name"], "model_name")
    run = _run_of(adapter) if adapter else None
    if not run:
        return keys | {"model_name": base}
    if keys.get("init_adapter"):
        raise InputError(f"model_name: the run {adapter} has an adapter, and init_adapter names one too. Remove that.")
    stored = _stored_keys(run)
    inherited = {} if keys.keys() & _BITS else {key: stored[key] for key in _BITS & stored.keys()}
    return image_keys(stored) | keys | inherited | {"model_name": base, "init_adapter": adapter}


def run_holding(path: str | Path) -> RunFolder | None:
    """Return the run that is this folder, or that holds this adapter, checkpoint or file."""
    if not Path(path).exists():
        return None
    for folder in (Path(path), Path(path).resolve().parent):
        if (folder / "run.json").is_file():
            return RunFolder(folder)
    return None


def earlier_split(config: SharedConfig) -> tuple[set[str], set[str]]:
    """Return the hashes of the problems that the starting weights were trained on, and of those that were held out.

    A run's list includes those of the runs that it began from.
    """
    runs = (run_holding(name) for name in (config.model_name, config.init_adapter) if name)
    splits = [run.split() for run in runs if run]
    trained = {problem_hash for split in splits for problem_hash in split.get("trained", ())}
    held_out = {problem_hash for split in splits for problem_hash in split.get("held_out", ())}
    return trained, held_out - trained


def with_pinned_base(run: RunFolder, config: C) -> C:
    """Return a config that loads the run's base as it was then, even if its authors have pushed new weights since."""
    record = run.record()
    commit = str(record.get("base_revision"))
    if not re.fullmatch("[0-9a-f]{40}", commit):
        return config
    name = (run.keys() | record.get("variables", {})).get("model_name")
    return config.with_keys(_revisions=config._revisions | {str(name): commit})


def _with_unset(config: C, values: Stored) -> C:
    """Return a copy with those of the values whose keys the recipe has, and the user left unset."""
    unset = type(config).model_fields.keys() - config.model_fields_set
    return config.with_keys(**{key: value for key, value in values.items() if key in unset})


def following_run(run: RunFolder | None, config: C, is_same_run: bool) -> C:
    """Return the config with a run's base and its way to split the data, and for the same run its prompts and limits.

    Keys that the user set stay. With another split, rows that the run was trained on would be held out.
    """
    with suppress(InputError, KeyError):  # whatever opens the run reports its damage
        if run and run.has_progress():
            stored = run.keys()
            config = with_pinned_base(run, config)
            own_data = config.model_dump(include={"train_data_path"})["train_data_path"]
            has_same_data = stored["train_data_path"] == own_data
            follows_split = is_same_run or not run.split()  # a run's own list of its rows is more exact
            followed = {"eval_split"} if follows_split else set()
            if is_same_run or has_same_data:
                followed |= {"answer_lists", "ignore_fields"}
                if follows_split and config.can_sample_source:
                    followed.add("max_rows_read")
            if is_same_run:
                followed |= {"keep_prompts", "labels", "list_labels"}
            config = _with_unset(config, {key: stored[key] for key in followed & stored.keys()})
            if has_same_data and ignored_images(stored) and config.vision is None:
                config = config.with_keys(vision=False)
            if is_same_run:
                as_begun = defaults_as_begun(run.record(), stored)
                if isinstance(config, AutoKeys):
                    as_begun |= {key: stored[key] for key in ("max_completion_length", "gradient_accumulation_steps")}
                config = _with_unset(config, as_begun)
                config = config.with_room(
                    int(stored["max_prompt_length"]), int(stored["max_seq_length"]), is_final=True
                )
    return config
