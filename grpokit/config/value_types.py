"""The types of config values, and the base of every group of keys."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def as_list(value: object) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) or callable(value) else value


T = TypeVar("T")
List = Annotated[list[T], BeforeValidator(as_list)]  # also takes one value, or several with commas between
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Tag = Annotated[str, Field(pattern=r"^[\w-]+$")]


# What a recipe's rows hold. Prompts may come with a gold answer or a reply, and need neither.
DataKind = Literal["problems", "prompts", "conversations", "pairs", "text"]


# The findings of `grpokit check`. docs/check.md explains each.
CheckName = Literal[
    "overlap", "long_prompts", "short_completions", "small_data", "think_tag", "memory", "disk", "reward_fault",
    "wrong_answers", "line_breaks", "unscored", "min_reward", "cheats", "no_held_out", "duplicates", "untold_format",
    "hedging", "padding", "constant_reward", "other_layout", "grader", "versions", "output_dir", "no_format",
    "no_signal", "cut_off", "reference_fails", "empty_passes", "agent_fault",
]  # fmt: skip


class Keys(BaseModel):
    """The base of every group of config keys. It refuses unknown keys, and takes a field's docstring as its help."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True, defer_build=True
    )
