"""Move problems into and out of the `datasets.Dataset` that TRL trains on."""

import json
from collections.abc import Iterable
from typing import Any

from grpokit.config.keys import SharedConfig
from grpokit.data.documents import Documents
from grpokit.data.problems import Problem
from grpokit.data.reading import Source
from grpokit.data.splits import hold_out, read_rows
from grpokit.types import Dataset


def to_dataset(problems: list[Problem]) -> Dataset:
    """A column that some rows lack is None there, and a column of mixed types keeps each value's own."""
    import datasets
    import pyarrow as pa

    arrays = {}
    for name in dict.fromkeys(name for problem in problems for name in problem):
        values = [problem.get(name) for problem in problems]
        try:
            arrays[name] = pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            arrays[name] = pa.array([json.dumps(value, default=str) for value in values]).cast(datasets.Json().pa_type)
    return datasets.Dataset(pa.table(arrays))


def load_dataset(source: Source, config: SharedConfig) -> Dataset | Documents:
    """Read the recipe's rows as a data set with `prompt`, `question`, and what else they have. Text is streamed."""
    rows = read_rows(source, config)
    return rows if isinstance(rows, Documents) else to_dataset(rows)


def to_problems(dataset: Iterable[dict[str, Any]]) -> list[Problem]:
    """The rows of a data set, which a program may have built itself with only `prompt` and `answer`."""

    def question(prompt: Any) -> str:
        return prompt if isinstance(prompt, str) else prompt[-1]["content"]

    if isinstance(dataset, Documents):
        return dataset.known_rows()
    return [{"question": question(row["prompt"]), **row} for row in dataset]


def split_dataset(dataset: Dataset, config: SharedConfig) -> tuple[Dataset, list[Problem]]:
    """Return the data to train on, and the problems that `eval_data_path` or `eval_fraction` holds out."""
    if not config.eval_fraction or isinstance(dataset, Documents):
        return hold_out(dataset, config)
    train, held_out = hold_out(to_problems(dataset), config)
    return to_dataset(train), held_out
