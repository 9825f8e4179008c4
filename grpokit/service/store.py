"""The service's folder: each run's record, its losses and its checkpoints. No name from a client leads out of it."""

import json
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from grpokit.errors import InputError, NewerFormatError
from grpokit.files import digest, explained_writing, flush, write_json
from grpokit.storage.folder import RunFolder
from grpokit.storage.migrations import Stored

FORMAT_VERSION = 1
SWEEP_SECONDS = 60
KINDS = {"weights": "training", "sampler_weights": "sampler"}  # a checkpoint's folder, and the SDK's name for it
RECORD = "service_run.json"  # describes a run
MANIFEST = "saved.json"  # describes a checkpoint
_NAME = re.compile(r"\w[\w.:=+-]{0,127}", re.ASCII)


class NotFoundError(InputError):
    """The error for a run, checkpoint, sampler or model that a client names and that is not here."""


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r:.80} cannot be a name. Use a letter or digit, then up to 127 of those or of _.:=+-")
    return name


def now() -> str:
    return datetime.now(UTC).isoformat()


def _read(file: Path) -> Stored | None:
    try:
        record = json.loads(file.read_bytes())
        version = record["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT_VERSION:
        raise NewerFormatError(file.parent.name, version)
    return record


def _expiry(manifest: Stored) -> datetime | None:
    seconds = manifest.get("ttl_seconds")
    return datetime.fromisoformat(manifest["time"]) + timedelta(seconds=seconds) if seconds else None


class Store:
    """The folder in which the service keeps its runs and their checkpoints."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scratch = folder / ".scratch"
        self.lock = threading.RLock()  # held while a checkpoint is read, replaced or deleted
        self._next_sweep = 0.0
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        for old in folder.glob("*/*/.replaced-*"):  # a crash fell between the two moves of `save`
            target = old.with_name(old.name.removeprefix(".replaced-"))
            if target.exists():
                shutil.rmtree(old)
            else:
                old.rename(target)

    def has_run(self, run_id: str) -> bool:
        return (self.folder / checked_name(run_id) / RECORD).exists()

    def add_run(self, run_id: str, record: dict[str, object]) -> None:
        with explained_writing(self.folder):
            for kind in KINDS:
                (self.folder / checked_name(run_id) / kind).mkdir(parents=True, exist_ok=True)
            write_json(self.folder / run_id / RECORD, {"format_version": FORMAT_VERSION, "time": now(), **record})
            flush(self.folder / run_id)
            flush(self.folder)

    def run(self, run_id: str) -> Stored:
        record = _read(self.folder / checked_name(run_id) / RECORD)
        if not record:
            raise NotFoundError(f"There is no run {run_id}. list_training_runs shows those that there are.")
        return record | {"id": run_id}

    def runs(self) -> list[Stored]:
        """List the runs, newest first."""
        found = []
        for file in self.folder.glob(f"*/{RECORD}"):
            if record := _read(file):
                found.append(record | {"id": file.parent.name})
        return sorted(found, key=lambda record: record["time"], reverse=True)

    def log(self, run_id: str) -> RunFolder:
        """Return the run's folder, through which its metrics.jsonl is read and added to."""
        return RunFolder(self.folder / checked_name(run_id))

    def place(self, path: str) -> Path:
        """Return the folder that a tinker:// path stands for, whether or not it exists."""
        match = re.fullmatch(rf"tinker://([^/]+)/({'|'.join(KINDS)})/(.+)", path)
        if not match:
            raise InputError(f"{path!r:.80} is not a checkpoint's path. Write tinker://RUN/weights/NAME.")
        run_id, kind, name = match.groups()
        return self.folder / checked_name(run_id) / kind / checked_name(name)

    def save(self, path: str, write: Callable[[Path], None], overwrite: bool = False, **facts: object) -> None:
        """Save a checkpoint. Until it is whole on the disk, an earlier one of that name stays."""
        target = self.place(path)
        partial = self.scratch / uuid.uuid4().hex
        if target.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another name, or for save_state, pass overwrite=True.")
        try:
            with explained_writing(self.folder):
                partial.mkdir()
                write(partial)
                files = list(partial.iterdir())
                listed = {
                    "size": sum(file.stat().st_size for file in files),
                    "files": {file.name: digest(file) for file in files},
                }
                write_json(partial / MANIFEST, {"format_version": FORMAT_VERSION, "time": now(), **facts, **listed})
                for written in (*files, partial):
                    flush(written)
                with self.lock:
                    replaced = target.with_name(f".replaced-{target.name}")
                    if target.exists():
                        target.rename(replaced)
                    partial.rename(target)
                    flush(target.parent)
                    shutil.rmtree(replaced, ignore_errors=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def find(self, path: str, verify: bool = False) -> Path:
        """Return a checkpoint's folder. With `verify`, check its files against their hashes."""
        folder = self.place(path)
        manifest = _read(folder / MANIFEST)
        if not manifest:
            raise NotFoundError(f"There is no checkpoint {path}. list_checkpoints shows those that there are.")
        if verify:
            for name, expected in manifest["files"].items():
                if not (folder / name).is_file() or digest(folder / name) != expected:
                    raise InputError(f"{path} is damaged: {name} is missing or has changed. Use another checkpoint.")
        return folder

    def delete(self, path: str) -> None:
        with self.lock:
            shutil.rmtree(self.find(path).rename(self.scratch / uuid.uuid4().hex))

    def checkpoints(self, run_id: str) -> list[Stored]:
        """List a run's checkpoints, newest first, as the SDK does."""
        base_model = self.run(run_id)["base_model"]
        found = [
            {
                "checkpoint_id": f"{kind}/{file.parent.name}",
                "checkpoint_type": KINDS[kind],
                "tinker_path": f"tinker://{run_id}/{kind}/{file.parent.name}",
                "time": manifest["time"],
                "size_bytes": manifest["size"],
                "user_metadata": manifest.get("user_metadata"),
                "expires_at": _expiry(manifest),
                "base_model": base_model,
            }
            for kind in KINDS
            for file in (self.folder / run_id / kind).glob(f"[!.]*/{MANIFEST}")
            if (manifest := _read(file))
        ]
        return sorted(found, key=lambda checkpoint: checkpoint["time"], reverse=True)

    def all_checkpoints(self) -> list[Stored]:
        return [checkpoint for run in self.runs() for checkpoint in self.checkpoints(run["id"])]

    def delete_expired(self) -> None:
        """Delete expired checkpoints, at most once in `SWEEP_SECONDS`. A fault here must not stop the server."""
        if time.monotonic() < self._next_sweep:
            return
        self._next_sweep = time.monotonic() + SWEEP_SECONDS
        with suppress(InputError, OSError):
            for checkpoint in self.all_checkpoints():
                if checkpoint["expires_at"] and checkpoint["expires_at"] < datetime.now(UTC):
                    self.delete(checkpoint["tinker_path"])

    def find_for(self, path: str, base_model: str) -> Path:
        """Find a checkpoint that is whole, and that was trained on this model."""
        folder = self.find(path, verify=True)
        trained_on = self.run(folder.parents[1].name)["base_model"]
        if trained_on != base_model:
            raise InputError(f"{path} was trained on {trained_on}, and this server holds {base_model}. Use another.")
        return folder
