"""Measure rows in tokens, raise unset limits to fit them, and leave out those that are still too long."""

from grpokit.config.recipe_keys import AutoKeys
from grpokit.config.shared_config import C, SharedConfig
from grpokit.console import warn
from grpokit.data.problems import Problem
from grpokit.errors import InputError
from grpokit.models.source import context_length, prompt_limit, read_model_config, read_tokenizer, sequence_limit
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.dropped_fields import whole_rows
from grpokit.types import ModelConfig

LONGEST_REPLY = {False: 1024, True: 4096}  # tokens, where the user set no limit, by whether the model thinks


def fitting_rows(lengths: list[int], limit: int, what: str, whole: bool = False) -> list[int]:
    """Return the indices of the rows whose prompt, or whole conversation, fits.

    A warning counts the others, which are never cut.
    """
    rows = [index for index, length in enumerate(lengths) if length <= limit]
    kind, key = ("conversation", "max_seq_length") if whole else ("prompt", "max_prompt_length")
    if len(rows) < len(lengths):
        fix = f"Raise {key} to {max(lengths)}, if the model's context allows, or shorten them."
        if not rows:
            raise InputError(f"Every {what} {kind} is longer than {limit} tokens. {fix}")
        count = f"{len(lengths) - len(rows):,} of {len(lengths):,}"
        warn(f"Leaving out {count} {what} {kind}s longer than {limit} tokens. {fix}")
    return rows


def row_lengths(codec: PromptCodec, rows: list[Problem], whole: bool) -> list[int]:
    """Count the tokens of each row's prompt, or of its prompt with its longest reply."""
    if not whole or (rows and "text" in rows[0] and isinstance(rows[0]["prompt"], str)):
        return codec.lengths([row["text" if whole else "prompt"] for row in rows])
    sides = ("chosen", "rejected") if rows and rows[0].get("chosen") else ("completion",)
    lengths = [codec.lengths([[*row["prompt"], *row[side]] for row in rows], whole=True) for side in sides]
    return [max(by_side) for by_side in zip(*lengths, strict=True)]


def length_limit(config: SharedConfig, model_config: ModelConfig, whole: bool) -> int:
    if whole:
        return sequence_limit(config, model_config)
    return prompt_limit(config, model_config)


def fitting(
    codec: PromptCodec, rows: list[Problem], config: SharedConfig, model_config: ModelConfig, what: str, whole: bool
) -> list[Problem]:
    """Return the rows that the model can see whole, and warn of those that are too long. Text is split to fit."""
    if config.data_kind == "text":
        return rows
    rows = whole_rows(codec, rows, config)
    lengths = row_lengths(codec, rows, whole)
    kept = fitting_rows(lengths, length_limit(config, model_config, whole), what, whole)
    return [rows[index] for index in kept]


def with_room_for(rows: list[Problem], config: C) -> C:
    """Return a config whose unset limits are high enough for every row that the model's context can hold."""
    if not config.is_sized_by_data:
        return config
    codec = PromptCodec(read_tokenizer(config), config)
    context = context_length(read_model_config(config))
    replied = [row for row in rows if row.get("completion") or row.get("chosen")]
    prompt_lengths = row_lengths(codec, rows, whole=False)
    whole_lengths = row_lengths(codec, replied, whole=True)
    prompt = max((length for length in prompt_lengths if length <= context - config.max_completion_length), default=0)
    if isinstance(config, AutoKeys) and "max_completion_length" not in config.model_fields_set:
        room = min(context - max(prompt, config.max_prompt_length or 0), LONGEST_REPLY[codec.thinks])
        config = config.with_keys(max_completion_length=max(config.max_completion_length, room))
    sequence = max((length for length in whole_lengths if length <= context), default=0)
    return config.with_room(prompt, sequence)
