"""What a run writes of itself as it starts, continues or fails: run.json, config.yaml and split.json."""

import os
import re
import uuid
from dataclasses import asdict
from pathlib import Path

import torch
import yaml

from grpokit.config.earlier_runs import earlier_split
from grpokit.config.shared_config import SharedConfig
from grpokit.config.variables import resolved_variables, stored_keys
from grpokit.console import note, warn
from grpokit.data.near_duplicates import problem_hash
from grpokit.data.new_rows import how_read
from grpokit.data.problems import Problem
from grpokit.data.prompts import shared_turns
from grpokit.errors import InputError, RunError, first_line, without_quotes
from grpokit.files import write_text
from grpokit.models.hardware import describe_hardware
from grpokit.models.plan import Plan
from grpokit.models.source import base_revision
from grpokit.runs.continuation import (
    changed_rewards,
    continues_run,
    has_other_rows,
    lowered_rate,
)
from grpokit.secrets import scrubbed
from grpokit.signals import Stopped
from grpokit.storage.folder import SPLIT, RunFolder
from grpokit.storage.migrations import RUN_VERSION, SPLIT_VERSION, Stored
from grpokit.storage.saved_weights import saved_weights
from grpokit.versions import installed_versions

_AS_TRAINED = {"chosen", "proofs", "notes", "variables", "hardware", "directory", "ranks"}


def explained(error: BaseException | None) -> BaseException | None:
    """Turn a lack of memory into a message with its fix. Any other error stays as it is."""
    is_full = isinstance(error, RuntimeError) and re.search(r"(?i)out of memory|can't allocate memory", str(error))
    if error is None or not (is_full or isinstance(error, MemoryError | torch.OutOfMemoryError)):
        return error
    return RunError(
        f"Memory ran out ({first_line(error)}). Lower max_tokens_per_pass or gpu_memory_utilization, or set "
        "gradient_checkpointing; a run continues with those changed. For a new run, lower max_completion_length."
    )


def _storable(message: str) -> str:
    """Return a message of ours as a run's folder may hold it: without what the user's code said, and any secret."""
    return scrubbed(without_quotes(message))[:1000]


def stored_cause(fault: BaseException) -> str:
    """Return the cause to store. Only our own messages are kept, because any other exception may quote a secret."""
    return _storable(str(fault)) if isinstance(fault, InputError | RunError | Stopped) else type(fault).__name__


def split_of(config: SharedConfig, train: list[Problem], held_out: list[Problem]) -> Stored:
    """Return the contents of split.json, by which a run that begins from this one knows what is new to it."""
    trained, kept_out = earlier_split(config)
    trained |= set(map(problem_hash, train))
    kept_out = {*kept_out, *map(problem_hash, held_out)} - trained
    return {"format_version": SPLIT_VERSION, "trained": sorted(trained), "held_out": sorted(kept_out)}


def new_record(config: SharedConfig, plan: Plan, chosen: Stored, waived: dict[str, str], rows: list[Problem]) -> Stored:
    """Return the contents of run.json for a run that begins now.

    `chosen` has the choices that were made once the plan's proofs had run, and these override the plan's.
    """
    chosen = asdict(plan) | chosen
    return {
        "format_version": RUN_VERSION,
        "state": "running",
        "chosen": {key: value for key, value in chosen.items() if key not in ("notes", "proofs")},
        "proofs": {
            name: asdict(proof) | {"finding": _storable(proof.finding)} for name, proof in plan.proofs.results.items()
        },
        "notes": plan.notes,
        "waived": {name: _storable(message) for name, message in waived.items()},
        "variables": resolved_variables(config),
        "versions": installed_versions(),
        "hardware": describe_hardware(plan.torch_device),
        "save_path": os.path.abspath(config.save_path or ""),
        "directory": os.getcwd(),
        "base_revision": base_revision(config),
        "start_id": uuid.uuid4().hex,
        "preamble": shared_turns([row["prompt"] for row in rows]),
        "reading": how_read(rows, config),
        "auto": {},
    }


def _continue(folder: RunFolder, config: SharedConfig, record: Stored) -> Path | None:
    """Carry what the folder's run has recorded over into the new record, and return its newest whole checkpoint."""
    earlier = folder.record()
    step, checkpoint = folder.continue_from_checkpoint()
    doing = "Finishing" if config.is_finishing else "Continuing"
    note(f"{doing} the run in {folder.path} from step {step}.")
    for name in changed_rewards(earlier, record):
        warn(f"The code of {name} has changed. The run goes on with the new code.")
    for key in ("backend", "dtype"):
        if earlier["chosen"][key] != record["chosen"][key]:
            warn(f"{key}: auto chose {earlier['chosen'][key]} before, and {record['chosen'][key]} now.")
    stored = folder.keys()
    changes = earlier.get("changes", [])
    if lowered_rate(earlier, stored, config):
        rates = {"from": stored["learning_rate"], "to": config.learning_rate}
        changes.append({"step": step, "key": "learning_rate", **rates})
        note("It goes on with learning_rate {to:g} in place of {from}.".format(**rates))
    if changes:
        record["changes"] = changes
    folder.prune(config.save_total_limit)
    record["waived"] |= earlier.get("waived", {})
    if "first_version" in earlier:
        record["first_version"] = earlier["first_version"]
    if earlier.get("was_read_otherwise"):
        rows = "Answers"
        if has_other_rows(earlier, record):
            rows = "Its rows read otherwise now, or have changed, and answers"
        warn(
            f"An earlier release began this run. {rows} are graded by today's rules, so the run scores the "
            "untouched model again. To begin afresh instead, pass --overwrite."
        )
    record["steps"] = earlier.get("steps", 0)
    record["auto"] = earlier.get("auto", {})
    record["seconds"] = earlier.get("seconds", {})
    record["pace"] = earlier.get("pace", {})
    if config.is_finishing:  # these say how the run was trained
        record |= {key: earlier[key] for key in earlier.keys() & _AS_TRAINED}
    return checkpoint


def open_folder(folder: RunFolder, config: SharedConfig, record: Stored, split: Stored) -> Path | None:
    """Start the run in its folder, or continue the one there. Return the checkpoint to go on from, if there is one."""
    checkpoint = None
    if continues_run(folder, config, record):
        checkpoint = _continue(folder, config, record)
    else:
        folder.clear()
    record["outdated_weights"] = saved_weights(record["save_path"])
    folder.write("run.json", record)  # first: it marks the other files as a run's
    if not config.is_finishing:
        keys = yaml.safe_dump(stored_keys(config), sort_keys=False, allow_unicode=True)
        write_text(folder.path / "config.yaml", keys)
    folder.write(SPLIT, split)
    (folder.path / "eval_after.json").unlink(missing_ok=True)
    return checkpoint
