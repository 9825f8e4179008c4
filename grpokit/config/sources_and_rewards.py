"""Where data and rewards come from: a name in a file, or an object that a program passes in its place."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidatorFunctionWrapHandler, WrapValidator

Name = Annotated[str, Field(min_length=1)]
GYM = "gym:"  # what the name of a task of reasoning-gym's starts with
_ASKED = {"question", "prompt", "messages"}


class DataSource(BaseModel):
    """One entry of a list of sources."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    path: Name
    name: Name | None = None  # unset: the file's name, without its suffixes
    weight: float = Field(1.0, gt=0, le=100)


class RowsInMemory:
    """A `datasets.Dataset`, or a list of dicts."""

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
    entries = [value] if isinstance(value, str | Path) else [] if isinstance(value, RowsInMemory) else value or []
    sources = [DataSource.model_validate({"path": str(e)} if isinstance(e, str | Path) else e) for e in entries]
    stems = [re.split(r"[.?]", Path(source.path.removeprefix(GYM)).name)[0] for source in sources]
    return [
        source.model_copy(update={"name": source.name or (stem if stem and stems.count(stem) == 1 else source.path)})
        for source, stem in zip(sources, stems, strict=True)
    ]


def name_of(function: Callable[..., object]) -> str:
    inner = getattr(function, "func", function)  # a partial's
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def _data(value: Any, check: ValidatorFunctionWrapHandler) -> object:
    if isinstance(value, RowsInMemory) or holds_rows(value):
        return value if isinstance(value, RowsInMemory) else RowsInMemory(value)
    for entry in value if isinstance(value, list) else ():  # first, because a union's error would name no key
        if isinstance(entry, Mapping):
            DataSource.model_validate(entry)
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
