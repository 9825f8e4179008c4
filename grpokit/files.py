"""Write files so that a crash or a full disk leaves the old ones whole."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpokit.errors import InputError, RunError, first_line

# torch and safetensors report a failed write in words, not as an OSError.
_FAILED_WRITE = re.compile(r"No space left|quota exceeded|File too large|unexpected pos|file write failed|iostream")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "grpokit"


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def check_writable(key: str, folder: Path) -> None:
    """Refuse, before any work, a folder that could not be made or written to."""
    nearest = _nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{key}: {nearest} is not a folder that can be written to. Choose another.")


@contextmanager
def explained_writing(folder: Path) -> Iterator[None]:
    """Turn a write that fails for lack of space into a `RunError` with the fix."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RunError) or not _FAILED_WRITE.search(str(error)):
            raise
        free = shutil.disk_usage(_nearest_existing(folder)).free
        raise RunError(
            f"The disk is full: writing to {folder} failed ({first_line(error)}), with {free / 1e6:,.0f} MB free. "
            "Free some space, or lower save_total_limit."
        ) from error


def share_weights(folder: Path) -> None:
    """Give the weights in a folder the mode of the config beside them. safetensors lets only their owner read them."""
    for file in folder.glob("*.safetensors"):
        shutil.copymode(next(folder.glob("*config.json")), file)


def flush(path: Path) -> None:
    """Have a file, or a folder's list of names, reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Replace a file in one move, so that a crash leaves the old one or the new one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with explained_writing(path.parent):
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            flush(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, default=str) + "\n")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
