"""Convert the rows of a source, and stop at a bad one or count it."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from grpokit.config.keys import SharedConfig
from grpokit.console import warn
from grpokit.data.columns import MissingColumnError
from grpokit.data.sources import Table, read_tables
from grpokit.errors import InputError

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# Takes a row's cells and place. Raises ValueError, with the cause and the fix, for one that cannot be trained on.
Convert = Callable[[dict[str, Any], str], dict[str, Any]]


def source_names(source: Source) -> list[str]:
    return [os.fspath(name) for name in ([source] if isinstance(source, str | os.PathLike) else source)]


def converted_rows(
    source: Source, config: SharedConfig, split: str | None, converter: Callable[[Table], Convert]
) -> Iterator[dict[str, Any]]:
    """Read a file, a folder, a list of files or a hub data set. `split` is the hub's."""
    names, good, bad, first_fault = source_names(source), 0, 0, ""
    for table in read_tables(names, config, split or config.dataset_train_split):
        convert = converter(table)
        for place, cells, fault in table.rows:
            try:
                if fault:
                    raise ValueError(fault)
                yield convert(cells, place)
                good += 1
            except ValueError as error:
                if isinstance(error, InputError) and not (
                    config.skip_bad_rows and isinstance(error, MissingColumnError)
                ):
                    raise
                message = str(error) if isinstance(error, InputError) else f"{place}: {error}."
                if not config.skip_bad_rows:
                    raise InputError(f"{message} To leave such rows out, set skip_bad_rows: true.") from None
                bad, first_fault = bad + 1, first_fault or message
    if not good:
        raise InputError(first_fault or f"{', '.join(names)} holds no {config.data_kind}. Give a file with rows.")
    if bad:
        warn(f"Skipped {bad:,} bad rows of {bad + good:,}. The first: {first_fault}")
