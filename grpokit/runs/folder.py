"""The run folder: what it holds, and whether a run may start, continue or replace one there."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from grpokit.config.keys import SharedConfig
from grpokit.errors import InputError
from grpokit.models.adapters import WEIGHTS

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "samples.jsonl")
_FILES = ("config.yaml", *LOGS, "eval_before.json", "eval_after.json", "report.html", "run.json")
# Changing one of these does not make a different run.
_FREE_KEYS = {
    *(
        "overwrite",
        "verbose",
        "report_to",
        "logging_steps",
        "save_steps",
        "save_total_limit",
        "output_dir",
        "save_path",
    ),
    *("max_tokens_per_pass", "gradient_checkpointing", "gpu_memory_utilization", "rollout_engine", "use_vllm"),
}
_REPLACE = "Pass --overwrite to replace it, or choose another --output_dir."


def fingerprint(rows: Iterable[dict[str, Any]]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True, default=str).encode())
    return digest.hexdigest()[:16]


def _stored_keys(config: SharedConfig) -> dict[str, Any]:
    """Every key as resolved. The default save_path stays unset, so that it follows a new output_dir."""
    keys: dict[str, Any] = config.model_dump(mode="json") | {"overwrite": False}
    return keys | {"save_path": None} if Path(keys["save_path"]) == config.default_save_path else keys


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def read(self, name: str) -> Any:
        """The contents of a JSON file, or None where there is none."""
        file = self.path / name
        return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else None

    def write_text(self, name: str, text: str) -> None:
        """Replace a file in one move, so that a crash leaves the old one or the new one."""
        partial = self.path / f".{name}.partial"
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(self.path / name)

    def write(self, name: str, value: Any) -> None:
        self.write_text(name, json.dumps(value, indent=1, ensure_ascii=False, default=str) + "\n")

    def write_config(self, config: SharedConfig) -> None:
        self.write_text("config.yaml", yaml.safe_dump(_stored_keys(config), sort_keys=False, allow_unicode=True))

    def append(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            for row in rows:
                finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
                file.write(json.dumps(finite, default=str) + "\n")

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        file = self.path / name
        lines = file.read_text(encoding="utf-8").splitlines(keepends=True) if file.is_file() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def rewind(self, step: int) -> None:
        """Drop what was logged after a step, which is about to be run again."""
        for file in (self.path / name for name in LOGS):
            if file.is_file():
                with file.open("r+b") as log:
                    log.truncate(
                        sum(len(line) for line in log if line.endswith(b"\n") and json.loads(line)["step"] <= step)
                    )

    def _checkpoints(self) -> dict[int, Path]:
        found = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in self.path.glob("checkpoint-*"))
        return {int(match[1]): path for match, path in found if match}

    def last_checkpoint(self) -> tuple[int, Path | None]:
        """The newest whole checkpoint and its step. The trainer writes trainer_state.json last."""
        for step, path in sorted(self._checkpoints().items(), reverse=True):
            try:
                if step and RunFolder(path).read("trainer_state.json"):
                    return step, path
            except ValueError:
                continue
        return 0, None

    def _own_paths(self) -> list[Path]:
        """What a run writes here, as far as it exists."""
        paths = [*self._checkpoints().values(), *(self.path / name for name in ("adapter", *_FILES))]
        return [path for path in paths if path.exists()]

    def clear(self) -> None:
        """Remove a run's own files, and nothing else."""
        for path in self._own_paths():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def claim(self, config: SharedConfig, data: str | None) -> bool:
        """Return whether this continues the folder's run. Refuse where starting would destroy something.

        `data` is the fingerprint of the problems, where it is known.
        """
        assert config.save_path
        for key, path in (("output_dir", self.path), ("save_path", Path(config.save_path))):
            nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise InputError(f"{key}: {nearest} is not a folder that can be written to. Choose another.")
        if config.overwrite:
            if config.init_adapter and Path(config.init_adapter).resolve().is_relative_to(self.path.resolve()):
                raise InputError(
                    f"--overwrite would delete init_adapter, which lies in {self.path}. Choose another --output_dir."
                )
            return False
        continues = False
        if (self.path / "run.json").exists():
            continues = self._continues(config, data)
        elif taken := self._own_paths():
            raise InputError(f"{self.path} already holds {taken[0].name}, which a run would replace. {_REPLACE}")
        if (Path(config.save_path) / WEIGHTS).exists():
            fix = "Pass --overwrite, or choose another --save_path."
            raise InputError(f"{config.save_path} already holds an adapter. {fix}")
        return continues

    def _continues(self, config: SharedConfig, data: str | None) -> bool:
        try:
            record = self.read("run.json")
            stored = yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))
            version, state = record["format_version"], record["state"]
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
            raise InputError(
                f"{self.path} holds a run whose run.json or config.yaml cannot be read. {_REPLACE}"
            ) from None
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer grpokit (format {version}). Upgrade to continue it.")
        # A run that finished but never saved its adapter continues, with no step left to take, and saves it.
        if state == "finished" and ((Path(record["save_path"]) / WEIGHTS).exists() or (self.path / "adapter").exists()):
            raise InputError(f"{self.path} holds a finished run. {_REPLACE}")
        if state != "running" and not self.last_checkpoint()[1] and not self.read_lines("metrics.jsonl"):
            return False  # it never took a step, so there is nothing to lose
        current = _stored_keys(config)
        changed = [key for key in stored if key not in _FREE_KEYS and stored[key] != current.get(key)]
        if changed or data not in (None, record["data_fingerprint"]):
            difference = f"{changed[0]} was {stored[changed[0]]!r:.80}" if changed else "its data differs"
            raise InputError(f"{self.path} holds a different run ({difference}). {_REPLACE}")
        return True
