"""Turn a path, a folder, a list of them or a hub name into tables of rows."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from grpokit.config.keys import SharedConfig
from grpokit.console import note
from grpokit.data.columns import header_names
from grpokit.data.json_rows import read_json
from grpokit.data.row import MAX_FILE_BYTES, Row
from grpokit.data.table_rows import read_table
from grpokit.errors import InputError, first_line
from grpokit.text import open_text

SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}


class Table(NamedTuple):
    name: str
    rows: Iterator[Row]
    separator: str | None = None  # of a CSV or TSV file


def _is_hub_name(source: str) -> bool:
    path = Path(source)
    named_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and path.suffix.lower() not in {
        *SUFFIXES,
        ".gz",
        ".txt",
    }
    return bool(named_like_one) and not path.parent.exists()


def _hub_rows(name: str, subset: str | None, split: str) -> Iterator[Row]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the hub's client has no common base for its errors
        raise InputError(
            f"{name} is not a local file, and loading it from the hub failed ({first_line(error)}). "
            "Check the name, dataset_config, the split and the network."
        ) from None
    return (Row(f"{name}, {split} row {number}", row) for number, row in enumerate(dataset, start=1))


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path)
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        number, decoded = 0, 0
        for batch in file.iter_batches(batch_size=64):
            decoded += batch.nbytes
            if max(size, decoded) > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} holds more than the limit of {MAX_FILE_BYTES >> 10:,} KiB. Use a smaller file."
                )
            for cells in batch.to_pylist():
                number += 1
                yield Row(f"{path}, row {number}", cells)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({first_line(error)}). Give a whole file.") from None


def _files_in(folder: Path) -> list[Path]:
    files = sorted(
        path
        for path in folder.iterdir()
        if path.is_file() and SUFFIXES & set(map(str.lower, path.suffixes[-2:])) and not path.name.startswith(".")
    )
    if not files:
        raise InputError(f"{folder} holds no data file. Name a folder with {', '.join(sorted(SUFFIXES))} files.")
    splits = {word for path in files for word in re.findall(r"(?<![a-z])(train|test|val|dev)", path.name.lower())}
    if len(splits) > 1:
        raise InputError(f"{folder} holds several splits ({', '.join(sorted(splits))}). Name the files of one.")
    note(f"{folder}: reading {', '.join(path.name for path in files)}.")
    return files


def _file_table(path: Path, config: SharedConfig) -> Iterator[Table]:
    if path.suffix.lower() == ".parquet" and path.is_file():
        yield Table(str(path), _parquet_rows(path))
        return
    with open_text(path, MAX_FILE_BYTES) as file:
        suffixes = set(map(str.lower, path.suffixes[-2:]))
        is_json = bool(suffixes & {".json", ".jsonl", ".ndjson"}) or re.match(r'\s*(\[\s*)?\{\s*"', file.read(4096))
        file.seek(0)
        if is_json:
            yield Table(str(path), _guarded(read_json(file, path), path))
        else:
            rows, separator = read_table(file, path, header_names(config))
            yield Table(str(path), _guarded(rows, path), separator)


def _guarded(rows: Iterator[Row], path: Path) -> Iterator[Row]:
    """Rows are read outside `open_text`'s own frame, so a late decoding error is named here."""
    try:
        yield from rows
    except UnicodeError as error:
        raise InputError(f"{path} mixes encodings ({first_line(error)}). Save it as UTF-8.") from None


def read_tables(source: str | list[str], config: SharedConfig, split: str) -> Iterator[Table]:
    """Each table's rows must be read before the next table is asked for."""
    for name in [source] if isinstance(source, str) else source:
        path = Path(name).expanduser()
        if _is_hub_name(name):
            yield Table(name, _hub_rows(name, config.dataset_config, split))
        else:
            for file in _files_in(path) if path.is_dir() else [path]:
                yield from _file_table(file, config)
