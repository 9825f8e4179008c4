"""Split examples into forward passes, and make a batch of each."""

from collections.abc import Iterable
from typing import Any

import torch

from grpokit.forward.logprobs import pad
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.examples import Example
from grpokit.tokens.token_ids import IGNORED, common_length

Tokens = tuple[int, ...]


def _prompt_length(example: Example) -> int:
    return next((place for place, label in enumerate(example["labels"]) if label != IGNORED), 0)


def plan_micro_batches(
    prompts: list[Tokens], completions: list[Tokens], rows: list[int], budget: int
) -> list[list[int]]:
    """Split rows into passes of about `budget` packed tokens, keeping together the rows that start alike.

    The budget stretches to twice what rows share, so that repeating a prompt never costs more than its completions.
    """
    passes: list[list[int]] = []
    previous: Tokens = ()
    used = 0
    for sequence, row in sorted((prompts[row] + completions[row], row) for row in rows):
        shared = common_length([previous, sequence])
        used += len(sequence) - shared
        if not passes or used > max(budget, 2 * min(shared, len(prompts[row]))):
            passes.append([])
            used = len(sequence)
        passes[-1].append(row)
        previous = sequence
    return passes


def may_exceed_budget(examples: Iterable[Example], budget: int) -> bool:
    """Say whether some prompt is so long that `plan_micro_batches` may go over the budget."""
    return any(2 * _prompt_length(example) > budget for example in examples)


def plan_examples(examples: list[Example], budget: int, most_rows: int | None) -> list[list[Example]]:
    """Split examples into passes of about `budget` tokens. Padded ones have `most_rows`, and packed ones None."""
    if most_rows is None:
        starts = list(map(_prompt_length, examples))
        prompts = [tuple(example["input_ids"][:start]) for example, start in zip(examples, starts, strict=True)]
        rests = [tuple(example["input_ids"][start:]) for example, start in zip(examples, starts, strict=True)]
        return [
            [examples[row] for row in rows]
            for rows in plan_micro_batches(prompts, rests, list(range(len(examples))), budget)
        ]
    passes: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: len(example["input_ids"])):
        room = min(most_rows, budget // len(example["input_ids"]))
        if not passes or len(passes[-1]) >= room:
            passes.append([])
        passes[-1].append(example)
    return passes


def padded(examples: list[Example], codec: PromptCodec, device: torch.device, multiple: int = 1) -> dict[str, Any]:
    """Return a batch as TRL's collators make it, with any `image_batch`. Its width is a multiple of `multiple`."""
    batch: dict[str, Any] = {"labels": pad([example["labels"] for example in examples], IGNORED, device, multiple)}
    if image_batch := codec.image_batch(image for example in examples for image in example.get("images", ())):
        batch["image_batch"] = image_batch
    rows = [example["input_ids"] for example in examples]
    return batch | {
        "input_ids": pad(rows, codec.tokenizer.pad_token_id, device, multiple),
        "attention_mask": pad([[1] * len(row) for row in rows], 0, device, multiple),
    }
