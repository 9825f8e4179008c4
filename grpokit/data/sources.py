"""Turn a path, a folder, a list of them or a hub name into tables of rows."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from grpokit.config.base_keys import BaseKeys
from grpokit.config.key_groups import DataKeys
from grpokit.config.named_code import is_needed
from grpokit.config.sources_and_rewards import GYM
from grpokit.console import note
from grpokit.data.columns import header_names
from grpokit.data.gym import gym_rows, safe_task
from grpokit.data.json_rows import read_json
from grpokit.data.records import MAX_FILE_BYTES, Fields, Record
from grpokit.data.table_rows import read_table
from grpokit.errors import InputError, first_line
from grpokit.text_files import explained_decoding, open_text

SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
TEXT_SUFFIXES = {".txt", ".md"}
MAX_TEXT_ROW_CHARS = 1 << 16


class Table(NamedTuple):
    """The rows of one file, hub data set or generated task, which can be read once."""

    name: str
    rows: Iterator[Record]
    separator: str | None = None  # of a CSV or TSV file
    class_names: Mapping[str, list[str]] = {}  # by column, where the file has names for its class numbers


def class_names_of(features: Mapping[str, object] | None) -> dict[str, list[str]]:
    """Return the names of each column's classes, from the features of a `datasets.Dataset`."""
    kinds = {column: getattr(kind, "feature", kind) for column, kind in (features or {}).items()}
    return {column: names for column, kind in kinds.items() if (names := getattr(kind, "names", None))}


def _is_hub_name(source: str) -> bool:
    path = Path(source)
    is_file_name = path.suffix.lower() in {*SUFFIXES, *TEXT_SUFFIXES, ".gz"}
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not is_file_name and not path.parent.exists()


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _unpadded(fields: Fields) -> Fields:
    """Drop the nulls with which Arrow gives every message and every tool the fields of all the others."""

    def is_padded(name: str, value: object) -> bool:
        first = value[0] if isinstance(value, list) and value else value
        is_chat = isinstance(first, dict) and bool(first.keys() & {"role", "from", "messages"})
        return is_chat or name in ("tools", "functions")

    return {name: _without_nulls(value) if is_padded(name, value) else value for name, value in fields.items()}


def _hub_table(name: str, subset: str | None, split: str, streamed: bool) -> Table:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split, streaming=streamed)
        for column, kind in (dataset.features or {}).items():  # as bytes, so that a bad image is named with its row
            if isinstance(kind, datasets.Image):
                dataset = dataset.cast_column(column, datasets.Image(decode=False))
    except Exception as error:  # the hub's client has no common base for its errors
        raise InputError(
            f"{name} is not a local file, and loading it from the hub failed ({first_line(error)}). "
            "Check the name, dataset_config, the split and the network."
        ) from None
    rows = (Record(f"{name}, {split} row {number}", _unpadded(row)) for number, row in enumerate(dataset, start=1))
    return Table(name, rows, class_names=class_names_of(dataset.features))


def _parquet_class_names(path: Path) -> dict[str, list[str]]:
    """Read the names of the classes from the features that `datasets` stores in a Parquet file."""
    import pyarrow.parquet as pq

    with suppress(ValueError, OSError, LookupError, TypeError, AttributeError):  # reading the rows names any damage
        features = json.loads(pq.read_schema(path).metadata[b"huggingface"])["info"]["features"]
        kinds = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
        return {column: list(kind["names"]) for column, kind in kinds.items() if kind.get("_type") == "ClassLabel"}
    return {}


def _parquet_rows(path: Path, limit: int | None) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)  # or it holds a whole row group
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        number = decoded = 0
        for batch in file.iter_batches(batch_size=64):
            decoded += batch.nbytes
            if limit and max(size, decoded) > limit:
                raise InputError(f"{path} holds more than the limit of {limit >> 10:,} KiB. Use a smaller file.")
            for fields in batch.to_pylist():
                number += 1
                yield Record(f"{path}, row {number}", _unpadded(fields))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({first_line(error)}). Give a whole file.") from None


def _paragraph_rows(file: IO[str], path: Path, column: str, size: int) -> Iterator[Record]:
    """Yield plain text in pieces, cut at the first blank line after every `size` characters."""
    text = ""
    number = 1
    for line in iter(lambda: file.readline(MAX_TEXT_ROW_CHARS), ""):
        text += line
        if len(text) >= (size if line.isspace() else MAX_TEXT_ROW_CHARS):
            yield Record(f"{path}, part {number}", {column: text})
            text = ""
            number += 1
    yield Record(f"{path}, part {number}", {column: text})


def _files_in(folder: Path, suffixes: set[str]) -> list[Path]:
    files = sorted(
        path
        for path in folder.iterdir()
        if path.is_file() and suffixes & set(map(str.lower, path.suffixes[-2:])) and not path.name.startswith(".")
    )
    if not files:
        raise InputError(f"{folder} holds no data file. Name a folder with {', '.join(sorted(suffixes))} files.")
    splits = {word for path in files for word in re.findall(r"(?<![a-z])(train|test|val|dev)", path.name.lower())}
    is_corpus = suffixes > SUFFIXES and len(files) > 10  # the names of its files hold such words by chance
    if len(splits) > 1 and not is_corpus:
        raise InputError(f"{folder} holds several splits ({', '.join(sorted(splits))}). Name the files of one.")
    return files


def _file_table(path: Path, config: DataKeys) -> Iterator[Table]:
    limit = None if config.data_kind == "text" else MAX_FILE_BYTES  # text is streamed
    if path.suffix.lower() == ".parquet" and path.is_file():
        yield Table(str(path), _parquet_rows(path, limit), class_names=_parquet_class_names(path))
        return
    with open_text(path, limit, config.encoding) as file:
        suffixes = set(map(str.lower, path.suffixes[-2:]))
        is_json = bool(suffixes & {".json", ".jsonl", ".ndjson"}) or re.match(r'\s*(\[\s*)?\{\s*"', file.read(4096))
        file.seek(0)
        if config.data_kind == "text" and (suffixes & TEXT_SUFFIXES or not (is_json or suffixes & SUFFIXES)):
            rows = _paragraph_rows(file, path, config.text_column[0], 2 * (config.max_seq_length or 1024))
            yield Table(str(path), _guarded(rows, path, file.encoding))
        elif is_json:
            yield Table(str(path), _guarded(read_json(file, path), path, file.encoding))
        else:
            rows, separator = read_table(file, path, header_names(config))
            yield Table(str(path), _guarded(rows, path, file.encoding), separator)


def _guarded(rows: Iterator[Record], path: Path, encoding: str) -> Iterator[Record]:
    """Explain a decoding error that comes up while the rows are read, which is outside `open_text`'s own frame."""
    with explained_decoding(path, encoding):
        yield from rows


def source_files(name: str, config: BaseKeys) -> list[Path]:
    """Return the files that a path stands for. A hub name has none, and nor has a task of reasoning-gym's."""
    if _is_hub_name(name) or name.startswith(GYM):
        return []
    path = Path(name).expanduser()
    if not path.is_dir():
        return [path]
    suffixes = SUFFIXES | TEXT_SUFFIXES if config.data_kind == "text" else SUFFIXES
    return _files_in(path, suffixes)


def read_tables(names: list[str], config: DataKeys, held_out: bool) -> Iterator[Table]:
    """Yield the tables of a source. Each one's rows must be read before the next is asked for."""
    is_streamed = config.data_kind == "text"
    for name in names:
        files = source_files(name, config)
        split = config.dataset_test_split if held_out else config.dataset_train_split
        if name.startswith(GYM):
            if is_needed(config, "gym"):
                safe_task(name)
            yield Table(name, gym_rows(name, config.seed, held_out))
        elif not files:
            yield _hub_table(name, config.dataset_config, split, is_streamed)
        elif Path(name).is_dir() and not is_streamed:
            note(f"{name}: reading {', '.join(path.name for path in files)}.")
        for file in files:
            yield from _file_table(file, config)
