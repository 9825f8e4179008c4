"""Open a text file however it was saved: any usual encoding, with or without gzip."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from grpokit.console import warn
from grpokit.errors import InputError, first_line

_CHUNK = 1 << 20
_SNIFFED = 16 << 20  # of a file with no limit on its size
_BOMS = [  # UTF-32 first: its mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        return gzip.open(path) if file.read(2) == b"\x1f\x8b" else path.open("rb")


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 100 and min(even, odd) < max(even, odd) / 2:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _legacy_encoding(path: Path, sample: bytes, line: int) -> str:
    """Name the encoding of bytes that are not UTF-8, and say that it is a guess."""
    text = sample.decode("utf-8", errors="replace")
    broken = text.count("\ufffd")
    encoding: str | None = None
    if len(re.findall(r"[^\x00-\x7f]", text)) - broken < broken:  # otherwise it is UTF-8, but damaged
        runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
        if sum(runs) < 1.5 * len(runs) and sum(runs) < len(sample) / 5:  # accents and symbols among Latin letters
            encoding = "cp1252"
        else:
            from charset_normalizer import from_bytes

            usual = ["cp1252", "gb18030", "big5", "cp932", "euc_jp", "cp949", "cp1251", "cp1253", "cp1256"]
            best = from_bytes(sample[: sample.rfind(b"\n") + 1 or None], cp_isolation=usual).best()
            encoding = best.encoding if best else None
    if encoding is None:
        raise InputError(f"{path}, line {line}: these bytes are not text in a known encoding. Save the file as UTF-8.")
    warn(f"{path} is not UTF-8, so it is read as {encoding}. If letters look wrong, save it as UTF-8.")
    return encoding


def _find_encoding(path: Path, max_bytes: int | None) -> str:
    """Read the file once in pieces, which also finds one that is too large before it fills memory."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    size, lines = 0, 1
    encoding = None
    with _open_bytes(path) as file:
        while (max_bytes or size < _SNIFFED) and (chunk := file.read(_CHUNK)):
            if size == 0:
                encoding = _wide_encoding(chunk[:4096])
                if encoding is None and b"\0" in chunk[:4096]:
                    raise InputError(f"{path} is not a text file. Export it as JSON Lines or CSV, in UTF-8.")
            size += len(chunk)
            if max_bytes and max(size, path.stat().st_size) > max_bytes:
                raise InputError(f"{path} is larger than the limit of {max_bytes >> 10:,} KiB. Use a smaller file.")
            if encoding is None:
                try:
                    decoder.decode(chunk, final=len(chunk) < _CHUNK)
                except UnicodeDecodeError as error:
                    encoding = _legacy_encoding(path, chunk, lines + chunk.count(b"\n", 0, error.start))
                lines += chunk.count(b"\n")
    return encoding or "utf-8-sig"


@contextmanager
def open_text(path: Path, max_bytes: int | None) -> Iterator[IO[str]]:
    """Open for reading, with every kind of line end turned into a newline."""
    try:
        encoding = _find_encoding(path, max_bytes)
        with io.TextIOWrapper(_open_bytes(path), encoding=encoding) as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Relative paths start at {Path.cwd()}.") from None
    except UnicodeError as error:
        raise InputError(f"{path} mixes encodings ({first_line(error)}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Give a whole, readable file.") from None
