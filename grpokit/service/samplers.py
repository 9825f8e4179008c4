"""The weights that a client can sample from: the base model, a sampler's, a checkpoint's and a finished run's."""

import os
import shutil
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from grpokit.config.shared_config import SharedConfig
from grpokit.errors import InputError
from grpokit.files import digest, explained_writing
from grpokit.models.source import read_model_config, read_tokenizer, sequence_limit
from grpokit.rollout.sampler import Sampler
from grpokit.runs.results import trained_preamble
from grpokit.runs.trained_model import load_sampler, with_weights
from grpokit.service.adapter_state import Adapter
from grpokit.service.flags import ServiceOptions
from grpokit.service.model import SharedModel
from grpokit.service.store import MANIFEST, NotFoundError, Store
from grpokit.storage.folder import RunFolder
from grpokit.tokens.chat_template import PromptCodec

OpenRun = Callable[[Path], tuple[RunFolder, Any]]
_BASE = "base-"  # starts the id of a sampler that has no weights of its own, and so needs no record


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no links
        shutil.copy(source, target)


class Snapshots:
    """The weights of each sampler, as they were when it was made.

    All are kept on the disk, and the latest few in memory too.
    """

    def __init__(self, model: SharedModel, store: Store, options: ServiceOptions) -> None:
        self._model = model
        self._store = store
        self._options = options
        self._used_at: OrderedDict[str, float] = OrderedDict()
        self._linked: dict[str, float] = {}  # when the links to each checkpoint's files were last used
        self._lock = threading.RLock()
        self._read = lru_cache(2)(lambda name: Adapter.read(store.scratch / name, model.device))

    def __len__(self) -> int:
        return len(self._used_at)

    def add(self, adapter: Adapter | None) -> str:
        name = uuid.uuid4().hex
        if adapter is None:
            return _BASE + name
        with explained_writing(self._store.folder):
            adapter.write(self._store.scratch / name, self._model.name)
        with self._lock:
            self._used_at[name] = time.monotonic()
            self.free()
        return name

    def add_saved(self, path: str) -> str:
        """Add a sampler that links to a checkpoint's files, so that they last for as long as they are in use."""
        with self._store.lock, self._lock:
            folder = self._store.find_for(path, self._model.name)
            linked = digest(folder / MANIFEST)[:16]
            if linked not in self._linked:
                shutil.copytree(folder, self._store.scratch / linked, copy_function=_link, dirs_exist_ok=True)
            self._linked[linked] = time.monotonic()
        return f"{linked}-{uuid.uuid4().hex}"

    def touch(self, name: str) -> None:
        """Note that a sampler has been used, and refuse one that is gone."""
        linked = name.partition("-")[0]
        with self._lock:
            if name in self._used_at:
                self._used_at[name] = time.monotonic()
                self._used_at.move_to_end(name)
            elif linked in self._linked:
                self._linked[linked] = time.monotonic()
            elif not name.startswith(_BASE):
                raise NotFoundError(
                    "That sampler is gone: it was idle, more than --max_samplers were made since its last use, or the "
                    "server restarted. Make a new one. Use save_weights_for_sampler for weights that must last."
                )

    def get(self, name: str) -> Adapter | None:
        with self._lock:
            self.touch(name)
            return None if name.startswith(_BASE) else self._read(name.partition("-")[0])

    def free(self) -> None:
        """Delete the snapshots that are idle or past the limit, and idle links to checkpoints that are gone."""
        with self._lock:
            oldest = time.monotonic() - self._options.idle_seconds
            while self._used_at and (
                len(self) > self._options.max_samplers or next(iter(self._used_at.values())) < oldest
            ):
                least_recent, _ = self._used_at.popitem(last=False)
                shutil.rmtree(self._store.scratch / least_recent, ignore_errors=True)
            idle_links = [name for name, used_at in self._linked.items() if used_at < oldest]
            for name in idle_links:
                with suppress(OSError):
                    if (self._store.scratch / name / MANIFEST).stat().st_nlink == 1:  # the checkpoint is gone
                        del self._linked[name]
                        shutil.rmtree(self._store.scratch / name)


@dataclass(eq=False)
class FinishedRun:
    """A finished run that clients can sample from. It may have any base, so it gets a model of its own."""

    folder: RunFolder
    config: SharedConfig
    max_length: int
    vocabulary: int

    @classmethod
    def of(cls, folder: RunFolder, config: SharedConfig, max_length: int) -> Self:
        model_config = read_model_config(config)
        limit = sequence_limit(config.model_copy(update={"max_seq_length": max_length}), model_config)
        return cls(folder, config, limit, model_config.get_text_config().vocab_size)

    @cached_property
    def codec(self) -> PromptCodec:
        return PromptCodec(read_tokenizer(self.config), self.config)

    @cached_property
    def preamble(self) -> list[dict[str, Any]]:
        """The turns that came before each question in training. An agent brings its own."""
        if self.folder.keys().get("agent"):
            return []
        return trained_preamble(self.folder, self.config) or []


class FinishedRuns:
    """The finished runs in the folders that the server's owner named. One at a time is in memory."""

    def __init__(self, folders: list[str], open_run: OpenRun, max_length: int) -> None:
        self._folders = [Path(folder) for folder in folders]
        self._open_run = open_run
        self._max_length = max_length
        self._opened = lru_cache(16)(self._open)
        self._loaded: tuple[FinishedRun, Sampler] | None = None
        self._used_at = 0.0

    def by_name(self) -> dict[str, RunFolder]:
        found: dict[str, RunFolder] = {}
        for folder in self._folders:
            for file in [*folder.glob("run.json"), *sorted(folder.glob("*/run.json"))]:
                try:
                    run = RunFolder(file.parent.resolve())
                    if run.record().get("state") == "finished":
                        found.setdefault(run.path.name, run)
                except InputError:  # a damaged run must not hide the others
                    continue
        return found

    def _open(self, path: Path, start_id: str | None) -> FinishedRun:
        """Open a run. `start_id` is only part of the cache's key, so that a new run in the folder is read afresh."""
        run, config = self._open_run(path)
        return FinishedRun.of(run, with_weights(config, str(path), "model"), self._max_length)

    def find(self, name: str) -> FinishedRun | None:
        run = self.by_name().get(name)
        return self._opened(run.path, run.record().get("start_id")) if run else None

    def sampler(self, run: FinishedRun) -> Sampler:
        if not self._loaded or self._loaded[0] is not run:
            self._loaded = None  # free the earlier model first, to make room
            self._loaded = run, load_sampler(run.config)
        self._used_at = time.monotonic()
        return self._loaded[1]

    def free(self, idle_seconds: float) -> None:
        if time.monotonic() - self._used_at > idle_seconds:
            self._loaded = None
