"""Open a text file, with or without gzip. Its encoding is never guessed."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from grpokit.errors import InputError, first_line

SAVE_AS_UTF8 = "save the file as UTF-8"
DATA_FIX = f"{SAVE_AS_UTF8}, or name its encoding with the key encoding, as in encoding: cp1252"


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")  # type: ignore[return-value]


def _first_bad_line(path: Path, encoding: str) -> int | None:
    """Return the number of the first line that is not in this encoding, or None if all are."""
    if "utf-8" in encoding:
        errors, bad_character = "surrogateescape", "[\udc80-\udcff]"
    else:
        errors, bad_character = "replace", "\ufffd"
    line = 1
    with io.TextIOWrapper(_open_bytes(path), encoding, errors) as file:
        while block := file.read(1 << 20):
            if bad := re.search(bad_character, block):
                return line + block.count("\n", 0, bad.start())
            line += block.count("\n")
    return None


@contextmanager
def explained_decoding(path: Path, encoding: str, fix: str = DATA_FIX) -> Iterator[None]:
    """Turn a byte that cannot be decoded into an error that names its line."""
    try:
        yield
    except UnicodeDecodeError as error:
        line = _first_bad_line(path, encoding) or 1
        raise InputError(
            f"{path}, line {line}: the byte {error.object[error.start]:#x} is not "
            f"{encoding.upper().removesuffix('-SIG')} text. Mend that line, or {fix}."
        ) from None


@contextmanager
def open_text(
    path: Path, max_bytes: int | None, encoding: str | None = None, fix: str = DATA_FIX
) -> Iterator[io.TextIOWrapper]:
    """Open for reading, with every kind of line end turned into a newline.

    `encoding` applies only to a file that is not UTF-8 and has no byte order mark, because a run may read several.
    """
    try:
        with _open_bytes(path) as file:
            detected = json.detect_encoding(file.read(4))
            file.seek(max_bytes or 0)  # this finds a file that is too large before it fills memory
            if max_bytes and file.read(1):
                raise InputError(f"{path} is larger than the limit of {max_bytes >> 10:,} KiB. Use a smaller file.")
        name: str = detected
        if encoding and detected == "utf-8" and _first_bad_line(path, detected):
            name = encoding
        with explained_decoding(path, name, fix), io.TextIOWrapper(_open_bytes(path), name) as text:
            yield text
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Relative paths start at {Path.cwd()}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Give a whole, readable file.") from None
