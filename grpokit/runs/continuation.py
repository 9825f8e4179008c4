"""Decide whether a run may start, continue or replace the one in its folder."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from grpokit.config.earlier_runs import start_mark
from grpokit.config.key_groups import UpdateKeys
from grpokit.config.shared_config import PATH_KEYS_READ, SharedConfig
from grpokit.config.sources_and_rewards import name_of
from grpokit.config.variables import resolved_variables, stored_keys
from grpokit.console import world_size
from grpokit.data.conversion import source_names
from grpokit.data.dataset import as_fingerprinted
from grpokit.data.images import as_in_its_row, image_hashes
from grpokit.data.mixing import without_added
from grpokit.data.problems import Problem
from grpokit.data.toolbox import load_toolbox
from grpokit.errors import InputError, NewerFormatError
from grpokit.files import check_writable
from grpokit.rollout.agent_workers.function import load_agent
from grpokit.scoring.loading import load_metric
from grpokit.scoring.rewards import Reward
from grpokit.secrets import map_texts, without_variable_names
from grpokit.storage.folder import RunFolder
from grpokit.storage.migrations import Stored, with_long_integers_as_text
from grpokit.storage.saved_weights import find_adapter, saved_weights
from grpokit.user_code import code_fingerprint

# Changing one of these does not make a different run.
_FREE_KEYS = """overwrite accept_changed_rewards verbose report_to logging_steps save_steps save_total_limit output_dir
save_path max_tokens_per_pass gradient_checkpointing gpu_memory_utilization rollout_engine use_vllm vllm_server_base_url
eval_steps eval_columns early_stopping_patience load_best_model_at_end stop_on_alarm reward_timeout
max_minutes tool_timeout max_agents encoding ignore_checks""".split()
_REPLACE = "Pass --overwrite to replace it, or choose another --output_dir."


def fingerprint(rows: Iterable[dict[str, object]]) -> str:
    hashed = hashlib.sha256()
    for row in rows:
        row = map_texts(row, lambda place, text: as_in_its_row(text) if "images" in place else text)
        hashed.update(json.dumps(row, sort_keys=True, default=str).encode())
    return hashed.hexdigest()[:16]


def run_facts(
    config: SharedConfig, train: list[Problem], held_out: list[Problem], rewards: Iterable[Reward]
) -> dict[str, object]:
    """Return what must stay the same, beside the config, for a run to continue."""
    if any("json" in name.lower() for name in source_names(config.train_data_path)):
        train, held_out = with_long_integers_as_text([train, held_out])
    problems = [*train, *held_out]
    images = fingerprint({"marks": hashes} for row in problems if (hashes := image_hashes(row["prompt"])))
    if config.data_kind != "text":
        if config.eval_fraction:
            problems = as_fingerprinted(problems)
        else:
            problems = [*as_fingerprinted(train), *map(without_added, held_out)]
    codes = {reward.__name__: reward.fingerprint for reward in rewards}
    if metric := load_metric(config):
        name = metric.__name__
        if name in codes and codes[name] != metric.fingerprint:  # a reward in another file has the same name
            codes[f"{name} in reward_funcs"] = codes[name]
        codes[name] = metric.fingerprint
    if toolbox := load_toolbox(config):
        functions = filter(None, [*toolbox.functions.values(), toolbox.environment])
        codes |= {name_of(function): code_fingerprint(function) for function in functions}
    if agent := load_agent(config):
        codes[name_of(agent.function)] = code_fingerprint(agent.function)
    start = {"base_mark": start_mark(config.model_name)}
    with suppress(InputError):  # loading the model names that fault
        start["adapter_mark"] = saved_weights(find_adapter(config.init_adapter)) if config.init_adapter else None
    data = {"data_fingerprint": fingerprint(problems), "images_fingerprint": images}
    return {**data, "reward_fingerprints": codes, "ranks": world_size(), **start}


@contextmanager
def locked(folder: RunFolder, key: str = "output_dir") -> Iterator[None]:
    """Lock the run's folder. The system releases the lock when its process ends, however it ends."""
    check_writable(key, folder.path)
    try:
        held = FileLock(folder.path / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another process is training in {folder.path}. Wait for it, stop it, or choose another --{key}."
        ) from None
    with held:
        yield


def continues_run(folder: RunFolder, config: SharedConfig, facts: dict[str, object]) -> bool:
    """Return whether this continues the folder's run. Refuse where starting would destroy or spoil something.

    `facts` holds as much as is known so far of the result of `run_facts`, and of what `auto` chose.
    """
    assert config.save_path
    check_writable("output_dir", folder.path)
    check_writable("save_path", Path(config.save_path))
    if config.overwrite:
        for key in PATH_KEYS_READ:
            names = source_names(getattr(config, key) or [])
            if any(_is_cleared(Path(name).resolve(), folder) for name in names):
                raise InputError(
                    f"--overwrite would delete {key}, which lies in {folder.path}. Choose another --output_dir."
                )
        return False
    continues = False
    own_save_paths = [folder.path / "adapter"]
    if (folder.path / "run.json").exists():
        continues = _continues(folder, config, facts)
        if continues:
            own_save_paths.append(Path(folder.record()["save_path"]))
    elif taken := folder.own_paths():
        raise InputError(f"{folder.path} already holds {taken[0].name}, which a run would replace. {_REPLACE}")
    is_own = continues and Path(config.save_path).resolve() in [path.resolve() for path in own_save_paths]
    if saved_weights(config.save_path) and not is_own:
        fix = "Pass --overwrite, or choose another --save_path."
        raise InputError(f"{config.save_path} already holds an adapter or a model. {fix}")
    return continues


def _is_cleared(path: Path, folder: RunFolder) -> bool:
    """Say whether replacing the folder's run would delete this path, or what it holds."""
    return path == folder.path.resolve() or any(path.is_relative_to(own.resolve()) for own in folder.own_paths())


def _is_longer(config: UpdateKeys, stored: Stored, record: Stored) -> bool:
    """Say whether the config asks for more steps or epochs than the stored run had."""
    if config.max_steps > 0:
        return config.max_steps > max(record.get("steps", 0), stored["max_steps"])
    epochs = record.get("auto", {}).get("num_train_epochs", stored["num_train_epochs"])
    return stored["max_steps"] < 0 and config.num_train_epochs > epochs


def _continues(folder: RunFolder, config: SharedConfig, facts: dict[str, object]) -> bool:
    if not folder.has_progress():
        return False
    try:
        record = folder.record()
        stored = folder.keys()
        is_longer = _is_longer(config, stored, record)
    except NewerFormatError:
        raise
    except (InputError, KeyError, TypeError):
        raise InputError(f"{folder.path} holds a run whose run.json or config.yaml is damaged. {_REPLACE}") from None

    if record["state"] == "finished":
        # A run that never saved its last weights continues, with no step left to take, and saves them.
        saved = saved_weights(record["save_path"]) or saved_weights(folder.path / "adapter")
        is_saved = saved not in (None, record.get("outdated_weights"))
        if is_saved and config.is_finishing:
            raise InputError(f"The run in {folder.path} has finished already. grpokit report shows its verdict.")
        if is_saved and not is_longer:
            raise InputError(f"{folder.path} holds a finished run. {_REPLACE} To train it further, raise max_steps.")
        if saved and not folder.checkpoints.by_step():
            raise InputError(f"{folder.path} holds a finished run with no checkpoint to go on from. {_REPLACE}")
    difference = None if config.is_finishing else _other_settings(stored, record, config, facts, is_longer)
    difference = difference or _other_inputs(record, facts)
    if difference:
        if config.is_finishing:
            raise InputError(f"The run in {folder.path} cannot be finished: {difference}. Put back what it began with.")
        raise InputError(f"{folder.path} holds a different run: {difference}. {_REPLACE}")
    edited = changed_rewards(record, facts)
    if edited and not (config.accept_changed_rewards or record.get("reward_fault")):
        raise InputError(
            f"The code of {edited[0]} has changed since the run in {folder.path} began. "
            f"To go on with the new code, pass --accept_changed_rewards. {_REPLACE}"
        )
    return True


def _other_settings(
    stored: dict[str, object], record: Stored, config: SharedConfig, facts: Stored, is_longer: bool
) -> str | None:
    """Describe the first setting that has changed since the stored run, among those that must stay the same."""
    ranks = record.get("ranks")
    if ranks and facts.get("ranks", ranks) != ranks:
        return f"its number of processes was {ranks}, and is now {facts['ranks']}"
    for key in ("sharding", "optim"):  # what they resolve to decides what a checkpoint holds
        if "chosen" in facts and record["chosen"].get(key, facts["chosen"][key]) != facts["chosen"][key]:
            return f"it ran with {key} {record['chosen'][key]}, which is now {facts['chosen'][key]}"
    free = set(_FREE_KEYS)
    if is_longer:
        free |= {"max_steps", "num_train_epochs", "auto_steps"}
    if lowered_rate(record, stored, config):
        free.add("learning_rate")
    stored = without_variable_names(stored)
    for key, value in without_variable_names(stored_keys(config) | resolved_variables(config)).items():
        was = stored.get(key, type(config).model_fields[key].default)  # an earlier release did not have the key
        is_unused = (key == "list_labels" and not config.label_names) or (key == "max_rows_read" and was == "auto")
        stays_off = key == "vision" and not was and not value  # unset and false are both off
        if key not in free and not is_unused and was != value and not stays_off:
            return f"{key} was {was!r:.80}, and is now {value!r:.80}"
    return None


def _other_inputs(record: Stored, facts: Stored) -> str | None:
    """Describe how the starting weights or the data differ from the stored run's, if they do."""
    if any(record.get(key) not in (None, facts[key]) for key in facts.keys() & {"base_mark", "adapter_mark"}):
        return "the weights that it began from have been trained again since"
    if has_other_rows(record, facts) and not record.get("was_read_otherwise"):
        return "the problems in its data files have changed since it began"
    images = record.get("images_fingerprint")
    if images is not None and facts.get("images_fingerprint", images) != images:
        return "an image of its rows has been replaced since it began"
    return None


def has_other_rows(record: Stored, facts: Stored) -> bool:
    return facts.get("data_fingerprint", record["data_fingerprint"]) != record["data_fingerprint"]


def lowered_rate(record: Stored, stored: Stored, config: UpdateKeys) -> bool:
    """Say whether a run whose gradient was not finite goes on with a lower rate, which it may."""
    was = math.inf if stored["learning_rate"] == "auto" else stored["learning_rate"]
    return "is not finite" in record.get("cause", "") and config.learning_rate != "auto" and config.learning_rate < was


def changed_rewards(record: Stored, facts: Stored) -> list[str]:
    before = record.get("reward_fingerprints", {})
    return [name for name, code in facts.get("reward_fingerprints", {}).items() if before.get(name, code) != code]
