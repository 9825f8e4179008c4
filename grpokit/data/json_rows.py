"""Rows from JSON Lines, and from JSON documents in their usual shapes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from grpokit.data.records import MAX_JSON_DOCUMENT_CHARS, MAX_NESTING, MAX_ROW_CHARS, Record, bounded_lines
from grpokit.errors import InputError

_TOO_DEEP = f"more than {MAX_NESTING} levels of nesting. Flatten the row"
_REMARK = re.compile(r"^[ \t]*(?:#|//|```).*$", re.MULTILINE)  # a comment or a code fence, on a line of its own
_PROBLEM_KEYS = {"question", "prompt", "problem", "answer", "messages", "conversations"}
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"the key {key!r} appears twice")
    return fields


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= 4300 else digits  # Python refuses to convert a longer one


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_int=_integer)


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return depth >= MAX_NESTING or any(_is_too_deep(item, depth + 1) for item in items if isinstance(item, dict | list))


def _row(place: str, value: object) -> Record:
    if not isinstance(value, dict):
        return Record(place, {}, 'expected an object. Write {"question": ..., "answer": ...}')
    return Record(place, {}, _TOO_DEEP) if _is_too_deep(value) else Record(place, value)


def _unwrap(value: object, path: Path) -> list[object] | None:
    """Return the rows in {"data": [...]} or in a table stored by column, or None if the value is itself a row."""
    if not isinstance(value, dict) or not value:
        return None
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        names = list(map(str, value["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in value["data"]]
    lists = {
        key: items for key, items in value.items() if isinstance(items, list) and items and isinstance(items[0], dict)
    }
    if any({"role", "from"} & set(items[0]) for items in lists.values()):  # a conversation
        return None
    outer = set(map(str.lower, value))
    inner = {key.lower() for items in lists.values() for key in items[0]}
    if lists and not outer & _PROBLEM_KEYS and (inner & _PROBLEM_KEYS or not outer & {"instruction", "text", "chosen"}):
        if len(lists) > 1:
            raise InputError(f"{path} holds several lists of rows ({', '.join(lists)}). Save each in its own file.")
        return next(iter(lists.values()))
    columns = list(value.values())
    if len(columns) > 1 and all(isinstance(column, list) and len(column) == len(columns[0]) > 1 for column in columns):
        return [dict(zip(value, fields, strict=True)) for fields in zip(*columns, strict=True)]
    if all(isinstance(column, dict) for column in columns):
        if all(key.isdigit() for key in columns[0]):
            return [{name: column.get(key) for name, column in value.items()} for key in columns[0]]
        if ".jsonl" not in path.suffixes and set(columns[0]).intersection(*columns):  # rows under their ids
            return columns
    return None


def _is_json_lines(first_line: str, path: Path) -> bool:
    if not first_line.startswith("{") or first_line == "{" or len(first_line) >= MAX_ROW_CHARS:
        return False
    try:
        return _unwrap(json.loads(first_line), path) is None
    except (ValueError, RecursionError):
        return ".jsonl" in path.suffixes


def _read_lines(file: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(file, path, MAX_JSON_DOCUMENT_CHARS), start=1):
        text = line.strip().lstrip("\ufeff").rstrip(",\x1a")
        if text and not _REMARK.match(text):
            place = f"{path}, line {number}"
            try:
                yield _row(place, _DECODER.decode(text))
            except RecursionError:
                yield Record(place, {}, _TOO_DEEP)
            except ValueError as error:
                yield Record(place, {}, f"not valid JSON ({getattr(error, 'msg', error)}). Write one object a line")


def _read_document(file: IO[str], path: Path) -> Iterator[Record]:
    """Walk an array, or objects that follow one another, value by value, to know each row's line.

    ijson is four times as fast, but gives no lines, refuses NaN and a last comma, and takes a repeated key silently.
    """
    text = file.read(MAX_JSON_DOCUMENT_CHARS + 1)
    if len(text) > MAX_JSON_DOCUMENT_CHARS:
        raise InputError(
            f"{path}: a JSON document is limited to {MAX_JSON_DOCUMENT_CHARS:,} characters. Use JSON Lines."
        )
    text = _REMARK.sub("", text).rstrip()
    in_array = text.lstrip().startswith("[")
    if in_array and not text.endswith("]"):
        raise InputError(f"{path}, line {text.count(chr(10)) + 1}: the array is not closed. Is the file cut short?")
    position, end = (text.index("[") + 1, len(text) - 1) if in_array else (0, len(text))
    line = 1
    counted = 0  # the position up to which lines have been counted
    while (position := _BETWEEN_VALUES.match(text, position).end()) < end:  # type: ignore[union-attr]
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = _DECODER.raw_decode(text, position)
        except RecursionError:
            raise InputError(f"{path}, line {line}: {_TOO_DEEP}.") from None
        except ValueError as error:
            line = getattr(error, "lineno", line)
            cause = getattr(error, "msg", error)
            raise InputError(f"{path}, line {line}: not valid JSON ({cause}). Mend it there.") from None
        rows = None if in_array else _unwrap(value, path)
        if rows is None:
            yield _row(f"{path}, line {line}", value)
        else:
            yield from (_row(f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))


def read_json(file: IO[str], path: Path) -> Iterator[Record]:
    lines = iter(lambda: file.readline(MAX_ROW_CHARS), "")
    first_line = next((line for line in lines if line.strip() and not _REMARK.match(line)), "")
    file.seek(0)
    is_lines = len(first_line) < MAX_ROW_CHARS and _is_json_lines(first_line.strip(), path)
    is_one_long_line = len(first_line) >= MAX_ROW_CHARS and ".jsonl" in path.suffixes
    return _read_lines(file, path) if is_lines or is_one_long_line else _read_document(file, path)
