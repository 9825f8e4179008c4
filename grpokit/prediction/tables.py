"""Write rows as CSV, JSON Lines or Parquet, a few at a time."""

import base64
import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from grpokit.data.records import Fields

Rows = Callable[[], Iterator[Fields]]  # each call starts again from the first row
PARQUET_BATCH = 1024
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]\d[\d.,]*")


def _as_json(value: object) -> str:
    def plain(other: object) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    return json.dumps(value, ensure_ascii=False, default=plain)


def _as_text(value: object) -> str | None:
    if isinstance(value, dict | list | bytes):
        return _as_json(value).strip('"')
    return None if value is None else str(value)


def not_a_formula(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would work out. A number with a sign stays a number."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _columns(rows: Rows, written: Collection[str]) -> list[str]:
    names = dict.fromkeys(name for row in rows() for name in row)
    return sorted(names, key=lambda name: name in written)


def write_csv(path: Path, rows: Rows, written: Collection[str]) -> None:
    """Write a CSV file. `written` names the columns that hold what the model wrote, which come last."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, _columns(rows, written))
        writer.writeheader()
        for row in rows():
            texts = {name: _as_text(value) or "" for name, value in row.items()}
            writer.writerow(texts | {name: not_a_formula(texts[name]) for name in written})


def write_json_lines(path: Path, rows: Rows, written: Collection[str]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_as_json(row) + "\n" for row in rows())


def _batches(rows: Rows) -> Iterator[list[Fields]]:
    stream = rows()
    return iter(lambda: list(islice(stream, PARQUET_BATCH)), [])


def _arrow_types(rows: Rows, names: list[str]) -> dict[str, Any]:
    """Return the type that holds all of each column's values, or None where they have none in common."""
    import pyarrow as pa

    types = dict.fromkeys(names, pa.null())
    for batch in _batches(rows):
        for name in names:
            if types[name] is None:
                continue
            try:
                both = (types[name], pa.array([row.get(name) for row in batch]).type)
                schemas = [pa.schema([(name, kind)]) for kind in both]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            except (pa.ArrowException, OverflowError):
                types[name] = None
    # Parquet has no type for a struct without fields.
    return {name: None if "struct<>" in str(kind) else kind for name, kind in types.items()}


def write_parquet(path: Path, rows: Rows, written: Collection[str]) -> None:
    """Write a Parquet file. A column whose values are of several types is written as text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = _arrow_types(rows, _columns(rows, written))
    schema = pa.schema({name: pa.string() if kind is None else kind for name, kind in types.items()})
    with pq.ParquetWriter(path, schema) as writer:
        for batch in _batches(rows):
            columns = {name: [row.get(name) for row in batch] for name in types}
            texts = {name: list(map(_as_text, columns[name])) for name, kind in types.items() if kind is None}
            writer.write_table(pa.table(columns | texts, schema))


WRITERS = {".csv": write_csv, ".jsonl": write_json_lines, ".ndjson": write_json_lines, ".parquet": write_parquet}
