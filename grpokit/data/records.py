"""A row as a file holds it, and the limits on files."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from grpokit.errors import InputError

MAX_FILE_BYTES = 1 << 30  # after gzip is undone
MAX_JSON_DOCUMENT_CHARS = 1 << 27  # of one array, or one line of JSON Lines, each of which is read whole
MAX_ROW_CHARS = 1 << 20
MAX_NESTING = 32
Fields = dict[str, Any]  # a row's values, by the name of their column


class Record(NamedTuple):
    """A row as its source holds it, with its location. One that cannot be read has a `fault`."""

    place: str  # such as "train.jsonl, line 7"
    fields: Fields
    fault: str | None = None  # why it cannot be read, and the fix


def bounded_lines(file: IO[str], path: Path, limit: int = MAX_ROW_CHARS) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
        if len(line) > limit:
            raise InputError(f"{path}, line {number}: longer than the limit of {limit:,} characters. Shorten it.")
        yield line


def texts_in(value: object) -> Iterator[str]:
    """Yield each text in a field, however deep it lies."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from texts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
