"""Move problems into and out of the `datasets.Dataset` that TRL trains on."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from grpokit.config.shared_config import C, SharedConfig
from grpokit.data.conversion import Source
from grpokit.data.documents import Documents
from grpokit.data.mixing import ADDED, without_added
from grpokit.data.problems import Problem
from grpokit.data.splits import hold_out, read_source
from grpokit.types import Dataset

_SETTLED = "Read by grpokit, with "
_SETTLED_BY_READING = ("labels", "list_labels", "vision", "_layouts")


def _as_array(values: list[object]) -> Any:
    """Return the values as an Arrow array, or None if Arrow has no type for them."""
    import pyarrow as pa

    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        return pa.array(values)
    return None


def _as_json(values: list[object]) -> str:
    return json.dumps(values, sort_keys=True, default=str)


def to_dataset(problems: list[Problem]) -> Dataset:
    """Make a data set in which each value keeps its type, and each object its keys. A missing field is None."""
    import datasets
    import pyarrow as pa

    from grpokit.upstream.exact_json import ExactJson

    arrays = {}
    for name in dict.fromkeys(name for problem in problems for name in problem):
        values = [problem.get(name) for problem in problems]
        array = _as_array(values)
        if array is None or not (pa.types.is_string(array.type) or _as_json(array.to_pylist()) == _as_json(values)):
            # Arrow would refuse or change these values, so they are stored as JSON.
            array = pa.array([json.dumps(value, default=str) for value in values]).cast(datasets.Json().pa_type)
        arrays[name] = array
    table = pa.table(arrays)
    features = datasets.Features.from_arrow_schema(table.schema)
    features.update({name: ExactJson() for name, kind in features.items() if isinstance(kind, datasets.Json)})
    return datasets.Dataset(table, datasets.DatasetInfo(features=features))


def as_fingerprinted(rows: list[Problem]) -> list[Problem]:
    """Return the rows as a fingerprint takes them: with no added column, and in Arrow's own types."""
    added = {ADDED} | {name for row in rows for name in row.get(ADDED) or ()}
    plain = list(map(without_added, rows))
    columns = {}
    for name in dict.fromkeys(name for row in plain for name in row):
        values = [row.get(name) for row in plain]
        if name not in added or any(value is not None for value in values):
            array = None if all(isinstance(value, str) for value in values) else _as_array(values)
            columns[name] = values if array is None else array.to_pylist()
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def load_dataset(source: Source, config: SharedConfig) -> Dataset | Documents:
    """Read the recipe's rows as a data set with `prompt`, `question` and their other columns.

    Plain text is streamed, and comes back as `Documents`.
    """
    rows, settled = read_source(source, config)
    if isinstance(rows, Documents):
        return rows
    dataset = to_dataset(rows)
    keys = {key: getattr(settled, key) for key in _SETTLED_BY_READING if getattr(settled, key) != getattr(config, key)}
    dataset.info.description = _SETTLED + json.dumps(keys)  # it survives a program's `map` and `filter`
    return dataset


def with_keys_of(dataset: Dataset, config: C) -> C:
    """Return the config with the keys that were settled as the data set was read, such as its labels."""
    description = getattr(getattr(dataset, "info", None), "description", "").partition("\n")[0]
    keys = json.loads(description.removeprefix(_SETTLED)) if description.startswith(_SETTLED) else {}
    unset = [key for key in _SETTLED_BY_READING if getattr(config, key) in ("auto", None)]
    return config.with_keys(**{key: keys[key] for key in keys if key == "_layouts" or key in unset})


def to_problems(dataset: Iterable[dict[str, object]]) -> list[Problem]:
    """Return the rows of a data set, which a program may have built itself with only `prompt` and `answer`."""

    def question(prompt: Any) -> str:
        return prompt if isinstance(prompt, str) else prompt[-1]["content"]

    if isinstance(dataset, Documents):
        return dataset.known_rows()
    return [{"question": question(row["prompt"]), **row} for row in dataset]


def split_and_settle(dataset: Dataset, config: C) -> tuple[Dataset, list[Problem], C]:
    """Return the data to train on, the held-out problems, and the config with the keys that reading them settled."""
    config = with_keys_of(dataset, config)
    if not (config.eval_fraction or config.max_train_rows) or isinstance(dataset, Documents):
        return hold_out(dataset, config)
    train, held_out, config = hold_out(to_problems(dataset), config)
    return to_dataset(train), held_out, config


def split_dataset(dataset: Dataset, config: SharedConfig) -> tuple[Dataset, list[Problem]]:
    """Return the data to train on, and the problems that `eval_data_path` or `eval_fraction` holds out."""
    return split_and_settle(dataset, config)[:2]
