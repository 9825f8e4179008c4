"""A run's checkpoints. Each appears in one move, with a list of checksums that shows later damage."""

import json
import re
import shutil
from pathlib import Path

from grpokit.console import warn
from grpokit.errors import NewerFormatError
from grpokit.files import digest, flush
from grpokit.storage.migrations import CHECKPOINT_VERSION, Stored

MANIFEST = "checkpoint.json"


def read_manifest(checkpoint: Path) -> Stored:
    """Read a checkpoint's manifest, which is empty where it is missing or unreadable."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if version > CHECKPOINT_VERSION:
        raise NewerFormatError(checkpoint, version)
    return manifest


def _damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint, or None if every file matches its checksum."""
    files = read_manifest(checkpoint).get("files")
    if not files:
        return f"{MANIFEST} cannot be read"
    for name, expected in files.items():
        if not (checkpoint / name).is_file() or digest(checkpoint / name) != expected:
            return f"{name} is missing or has changed"
    return None


class Checkpoints:
    """The checkpoint-N folders inside one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def partial(self, step: int) -> Path:
        """Return where a checkpoint is written. No name is used twice, because a network file system may cache it."""
        return self.folder / f".checkpoint-{step}.partial"

    def by_step(self) -> dict[int, Path]:
        """Return the checkpoints by their step, oldest first."""
        found = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in self.folder.glob("checkpoint-*"))
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def start(self, step: int) -> None:
        for path in self.folder.glob(".checkpoint-*.partial"):
            shutil.rmtree(path, ignore_errors=True)
        self.partial(step).mkdir(parents=True)

    def commit(self, step: int, ranks: int, **facts: object) -> None:
        """Turn the partial folder into checkpoint-N, once it and the run's logs are on the disk."""
        partial = self.partial(step)
        target = self.folder / f"checkpoint-{step}"
        files = {path for path in partial.rglob("*") if path.is_file()}
        files |= {partial / f"loop_state_{rank}.pt" for rank in range(ranks)}  # each rank writes this last
        digests = {str(path.relative_to(partial)): digest(path) for path in sorted(files)}
        manifest = {"format_version": CHECKPOINT_VERSION, "step": step, **facts, "files": digests}
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=1))
        for path in (*files, partial / MANIFEST, partial, *self.folder.glob("*.jsonl")):
            flush(path)
        shutil.rmtree(target, ignore_errors=True)
        partial.rename(target)
        flush(self.folder)

    def whole(self, step: int) -> Path | None:
        """Return the checkpoint of a step, unless it is missing or damaged."""
        path = self.by_step().get(step)
        return path if path and not _damage(path) else None

    def prune(self, keep: int | None, best: int | None = None) -> None:
        """Remove all checkpoints but the newest `keep`, and that of the `best` step. With no `keep`, all stay."""
        if not keep:
            return
        for step, path in list(self.by_step().items())[:-keep]:
            if step != best:
                shutil.rmtree(self.partial(step), ignore_errors=True)
                shutil.rmtree(path.rename(self.partial(step)))  # so that a crash leaves no half of one

    def remove_all(self) -> None:
        for path in self.by_step().values():
            shutil.rmtree(path)

    def newest_whole(self) -> tuple[int, Path | None]:
        """Return the step and the path of the newest whole checkpoint. Damaged ones are set aside, with a warning."""
        for step, path in reversed(self.by_step().items()):
            damage = _damage(path)
            if not damage:
                return step, path
            aside = path.with_name(f"damaged-{path.name}")
            warn(f"{path} is damaged ({damage}), so the run goes back to before it. It is kept as {aside.name}.")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
        return 0, None
