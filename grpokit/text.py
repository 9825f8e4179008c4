"""Open a text file however it was saved: any usual encoding, with or without gzip."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from grpokit.console import warn
from grpokit.errors import InputError, first_line

_EXAMINED = 16 << 20  # bytes
_ASCII_LINES = re.compile(rb"\n[^\0\x80-\xff]*\n(?!\0)")
_ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 cp1253 cp1256 gb18030 big5 cp932
euc_jp cp949""".split()


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        return gzip.open(path) if file.read(2) == b"\x1f\x8b" else path.open("rb")


def _encoding(path: Path, max_bytes: int | None) -> str:
    with _open_bytes(path) as file:
        file.seek(max_bytes or 0)  # this finds a file that is too large before it fills memory
        if max_bytes and file.read(1):
            raise InputError(f"{path} is larger than the limit of {max_bytes >> 10:,} KiB. Use a smaller file.")
        file.seek(0)
        data = b""
        while len(data) < _EXAMINED and file.tell() < (max_bytes or _EXAMINED) and (block := file.read(_EXAMINED)):
            data += _ASCII_LINES.sub(b"\n", block)  # they say nothing of the encoding, and would drown those that do
    name = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    name = "utf-8" if name in ("ascii", None) else name  # None: it holds control characters
    if not name.startswith("utf"):
        warn(f"{path} is not UTF-8, so it is read as {name}. If letters look wrong, save it as UTF-8.")
    return name


@contextmanager
def open_text(path: Path, max_bytes: int | None) -> Iterator[IO[str]]:
    """Open for reading, with every kind of line end turned into a newline."""
    try:
        encoding = _encoding(path, max_bytes)
        with io.TextIOWrapper(_open_bytes(path), encoding=encoding) as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Relative paths start at {Path.cwd()}.") from None
    except UnicodeError as error:
        raise InputError(
            f"{path} is not a text file, or mixes encodings ({first_line(error)}). Save it as UTF-8 text."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Give a whole, readable file.") from None
