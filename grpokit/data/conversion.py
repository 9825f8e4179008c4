"""Convert the rows of a source, and stop at a bad one or count it."""

from collections.abc import Callable, Iterator
from typing import Any

from grpokit.config.key_groups import DataKeys
from grpokit.config.sources_and_rewards import RowsInMemory, holds_rows, sources_of
from grpokit.console import warn
from grpokit.data.derived import dotted_paths, with_derived
from grpokit.data.layouts import in_our_layout
from grpokit.data.mixing import with_source
from grpokit.data.records import Fields, Record
from grpokit.data.roles import ColumnSample
from grpokit.data.sources import Table, class_names_of, read_tables
from grpokit.errors import InputError, MissingColumnError

Source = Any  # a value of train_data_path: a path, a list of sources, or rows in memory
# A function from a row's fields and location to the converted row.
# It raises ValueError, with the cause and the fix, for a row that cannot be trained on.
Convert = Callable[[Fields, str], Fields]


def source_names(source: Source) -> list[str]:
    return [part.path for part in sources_of(source)]


def describe_source(source: Source) -> str:
    """Return the name of a source for an error message."""
    return "The rows in memory" if holds_rows(source) else ", ".join(source_names(source)) or str(source)


def _tables(source: Source, config: DataKeys, held_out: bool) -> Iterator[tuple[Table, str | None]]:
    """Yield each table, with the name of its source in a run that has a list of them."""
    if isinstance(source, RowsInMemory):
        rows = (
            Record(f"the rows in memory, row {number}", dict(fields)) for number, fields in enumerate(source.rows, 1)
        )
        yield Table("the rows in memory", rows, None, class_names_of(getattr(source.rows, "features", None))), None
    values = (source, config.train_data_path, config.eval_data_path)
    is_named = any(isinstance(value, list | tuple) for value in values)
    for part in sources_of(source):
        for table in read_tables([part.path], config, held_out):
            yield table, (part.name if is_named and config.data_kind != "text" else None)


def converted_rows(
    source: Source,
    config: DataKeys,
    held_out: bool,
    converter: Callable[[Table], Convert],
    sample: ColumnSample | None = None,
    wants_next: Callable[[], bool] = lambda: True,
) -> Iterator[Fields]:
    """Read a file, a folder, a list of files or a hub data set. `sample` collects some values of each column.

    `wants_next` is asked before each row, and one that it declines is passed over.
    """
    source = RowsInMemory(source) if holds_rows(source) else source
    good = bad = 0
    first_fault = ""
    for table, name in _tables(source, config, held_out):
        convert = converter(table)
        paths = dotted_paths(config)
        records = table.rows if config.data_kind == "text" else in_our_layout(table.rows)
        for place, fields, fault in records:
            if not (fault or wants_next()):
                continue
            try:
                if fault:
                    raise ValueError(fault)
                row = convert(with_derived(fields, paths, config.question_template, place), place)
                if sample:
                    sample.add(fields, row, place)
                yield with_source(row, name)
                good += 1
            except ValueError as error:
                is_skippable = config.skip_bad_rows and isinstance(error, MissingColumnError)
                if isinstance(error, InputError) and not is_skippable:
                    raise
                message = str(error) if isinstance(error, InputError) else f"{place}: {error}."
                if not config.skip_bad_rows:
                    raise InputError(f"{message} To leave such rows out, set skip_bad_rows: true.") from None
                bad += 1
                first_fault = first_fault or message
    if not good:
        raise InputError(
            first_fault or f"{describe_source(source)} holds no {config.data_kind}. Give a file with rows."
        )
    if bad:
        warn(f"Skipped {bad:,} bad rows of {bad + good:,}. The first: {first_fault}")
