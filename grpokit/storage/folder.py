"""The files of a run folder."""

import json
import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from grpokit.errors import InputError, NewerFormatError, first_line
from grpokit.files import explained_writing, write_json
from grpokit.storage.checkpoints import Checkpoints
from grpokit.storage.migrations import RUN_VERSION, SPLIT_VERSION, Stored, current_config, current_record

VALIDATION_LOG = "validation.jsonl"
SPLIT = "split.json"
LOGS = ("metrics.jsonl", "samples.jsonl", "kept.jsonl", VALIDATION_LOG)
UNTOUCHED = "untouched"  # the folder of the weights that the run began with
WARM_START = "warm_start"  # the folder of that stage and of the weights after it, and the name of its evaluation
_SCORES = ("eval_before.json", f"eval_{WARM_START}.json", "eval_after.json")
_FILES = ("config.yaml", *LOGS, SPLIT, UNTOUCHED, WARM_START, *_SCORES, "report.html", "run.json")


def parse_line(line: bytes) -> Stored | None:
    """Return a record of a log, or None for a line that a crash has torn."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and "step" in row else None


class RunFolder:
    """A run's output folder, with its record, config, logs and checkpoints."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = Checkpoints(self.path)

    def read(self, name: str) -> Any:
        """Return the contents of a JSON file, or None where there is none."""
        file = self.path / name
        return json.loads(file.read_bytes()) if file.is_file() else None

    def record(self) -> Stored:
        """Return the contents of run.json, for a command that was given this folder as a run."""
        try:
            record = json.loads((self.path / "run.json").read_bytes())
            version = int(record["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path} has no run.json that can be read ({first_line(error)}). Name a run's output_dir."
            ) from None
        if version > RUN_VERSION:
            raise NewerFormatError(self.path, version)
        return current_record(record)

    def keys(self) -> Stored:
        """Return the keys of the run's config, with the value that each plain variable had when it ran."""
        try:
            stored = current_config(dict(yaml.safe_load((self.path / "config.yaml").read_bytes())))
        except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
            raise InputError(
                f"{self.path} has no config.yaml that can be read ({first_line(error)}). Name a whole run folder."
            ) from None
        return stored | self.record().get("variables", {})

    def split(self) -> Stored:
        """Return the hashes of the problems that were `trained` on and `held_out`. An old run may have none."""
        try:
            split = self.read(SPLIT) or {}
        except ValueError as error:
            raise InputError(f"{self.path / SPLIT} is damaged ({first_line(error)}). Restore it.") from None
        if split.get("format_version", 0) > SPLIT_VERSION:
            raise NewerFormatError(self.path / SPLIT, split["format_version"])
        return split

    def has_progress(self) -> bool:
        """Say whether the run has taken a step, so that there is something to continue or to lose."""
        has_checkpoint = self.checkpoints.by_step() or Checkpoints(self.path / WARM_START).by_step()
        has_weights = (self.path / "adapter").exists() or any((self.path / WARM_START).glob("*.safetensors"))
        return bool(has_checkpoint or has_weights or self.read_lines("metrics.jsonl"))

    def prune(self, keep: int | None) -> None:
        """Remove all checkpoints but the newest few, and the one that scored best on the validation rows."""
        best = [line["step"] for line in self.read_lines(VALIDATION_LOG) if line["is_best"]]
        self.checkpoints.prune(keep, best[-1] if best else None)

    def locate(self, name: str) -> str:
        """Resolve a path in the run's config against the directory that the run began in.

        A name that is not found there, such as a hub name, is returned as it is.
        """
        path = Path(self.record().get("directory", ""), name)
        return str(path) if path.exists() else name

    def write(self, name: str, value: object) -> None:
        write_json(self.path / name, value)

    def append(self, name: str, rows: Iterable[dict[str, object]]) -> None:
        with explained_writing(self.path), (self.path / name).open("a", encoding="utf-8") as file:
            for row in rows:
                finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
                file.write(json.dumps(finite, default=str) + "\n")

    def read_lines(self, name: str) -> list[Stored]:
        file = self.path / name
        lines = file.read_bytes().splitlines(keepends=True) if file.is_file() else []
        return [row for row in map(parse_line, lines) if row]

    def continue_from_checkpoint(self) -> tuple[int, Path | None]:
        """Return the step and the path of the newest whole checkpoint, and drop what was logged after it."""
        step, checkpoint = self.checkpoints.newest_whole()
        self.rewind(step)
        return step, checkpoint

    def rewind(self, step: int) -> None:
        """Drop what was logged after a step, which is about to be run again."""
        for file in (self.path / name for name in LOGS if (self.path / name).is_file()):
            with file.open("r+b") as log:
                end = position = 0
                for line in log:
                    position += len(line)
                    record = parse_line(line)
                    if record and record["step"] <= step:
                        end = position
                log.truncate(end)

    def own_paths(self) -> list[Path]:
        """Return the run's own files and folders that exist here."""
        folders = [*self.checkpoints.by_step().values(), *self.path.glob("damaged-checkpoint-*"), self.path / "adapter"]
        return [path for path in (*folders, *(self.path / name for name in _FILES)) if path.exists()]

    def clear(self) -> None:
        """Remove a run's own files, and nothing else."""
        for path in self.own_paths():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
