"""Where data and rewards come from: a name in a file, or an object that a program passes in its place."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidatorFunctionWrapHandler, WrapValidator

Name = Annotated[str, Field(min_length=1)]
GYM = "gym:"  # the prefix of a source that is a reasoning-gym task
_ASKED = {"question", "prompt", "messages"}


class DataSource(BaseModel):
    """A source of data in a list of several, with its name and its weight."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    path: Name
    name: Name | None = None  # unset: the file's name, without its suffixes
    weight: float = Field(1.0, gt=0, le=100)


class RowsInMemory:
    """The rows that a program passes in place of a path: a `datasets.Dataset`, or a list of dicts."""

    def __init__(self, rows: Iterable[Mapping[str, object]]) -> None:
        self.rows: Any = rows if hasattr(rows, "column_names") else list(rows)  # a data set decodes images as it goes

    def __str__(self) -> str:
        return f"<{len(self.rows)} rows in memory>"


def holds_rows(value: object) -> bool:
    """Say whether a value holds rows. A mapping in a list is a source only if it has a `path` and asks nothing."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, Mapping) and ("path" not in item or item.keys() & _ASKED) for item in value)
    return hasattr(value, "column_names")


def sources_of(value: Any) -> list[DataSource]:
    """Return the sources in a value of `train_data_path`, each with a name of its own."""
    if isinstance(value, RowsInMemory):
        return []
    items = [value] if isinstance(value, str | Path) else (value or [])
    sources = [
        DataSource.model_validate({"path": str(item)} if isinstance(item, str | Path) else item) for item in items
    ]
    stems = [re.split(r"[.?]", Path(source.path.removeprefix(GYM)).name)[0] for source in sources]
    named = []
    for source, stem in zip(sources, stems, strict=True):
        default_name = stem if stem and stems.count(stem) == 1 else source.path
        named.append(source.model_copy(update={"name": source.name or default_name}))
    return named


def name_of(function: Callable[..., object]) -> str:
    inner = getattr(function, "func", function)  # the function inside a partial
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def _data(value: Any, check: ValidatorFunctionWrapHandler) -> object:
    if isinstance(value, RowsInMemory):
        return value
    if holds_rows(value):
        return RowsInMemory(value)
    if isinstance(value, list):
        for item in value:
            if isinstance(item, Mapping):
                DataSource.model_validate(item)  # first, because a union's error would name no key
    return check(value)


def _stored(value: object) -> object:
    """Return a value as config.yaml stores it. An object that a program passed leaves only its name."""
    if isinstance(value, list):
        return [item.model_dump() if isinstance(item, DataSource) else item for item in value]
    return name_of(value) if callable(value) else str(value)


DataPath = Annotated[Name | list[Name | DataSource], WrapValidator(_data), PlainSerializer(_stored)]
RewardSpec = Annotated[
    str, WrapValidator(lambda value, check: value if callable(value) else check(value)), PlainSerializer(_stored)
]
