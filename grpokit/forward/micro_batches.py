"""Split examples into micro-batches, and pad a micro-batch into tensors."""

from collections.abc import Iterable
from typing import Any

import torch

from grpokit.forward.logprobs import pad
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.examples import Example
from grpokit.tokens.token_ids import IGNORED, common_length

Tokens = tuple[int, ...]


def _prompt_length(example: Example) -> int:
    return next((index for index, label in enumerate(example["labels"]) if label != IGNORED), 0)


def plan_micro_batches(
    prompts: list[Tokens], completions: list[Tokens], rows: list[int], budget: int
) -> list[list[int]]:
    """Split rows into micro-batches of about `budget` packed tokens, keeping together the rows that start alike.

    The budget stretches to twice the prompt tokens that rows share, so that repeating a prompt in another micro-batch
    never costs more than its completions do.
    """
    micro_batches: list[list[int]] = []
    previous: Tokens = ()
    used = 0
    for sequence, row in sorted((prompts[row] + completions[row], row) for row in rows):
        shared = common_length([previous, sequence])
        used += len(sequence) - shared
        limit = max(budget, 2 * min(shared, len(prompts[row])))
        if not micro_batches or used > limit:
            micro_batches.append([])
            used = len(sequence)
        micro_batches[-1].append(row)
        previous = sequence
    return micro_batches


def may_exceed_budget(examples: Iterable[Example], budget: int) -> bool:
    """Say whether some prompt is so long that `plan_micro_batches` may go over the budget."""
    return any(2 * _prompt_length(example) > budget for example in examples)


def plan_examples(examples: list[Example], budget: int, most_rows: int | None) -> list[list[Example]]:
    """Split examples into micro-batches of about `budget` tokens.

    `most_rows` limits the rows of a padded micro-batch. It is None if the micro-batches will be packed.
    """
    if most_rows is None:
        starts = [_prompt_length(example) for example in examples]
        prompts = [tuple(example["input_ids"][:start]) for example, start in zip(examples, starts, strict=True)]
        completions = [tuple(example["input_ids"][start:]) for example, start in zip(examples, starts, strict=True)]
        planned = plan_micro_batches(prompts, completions, list(range(len(examples))), budget)
        return [[examples[row] for row in rows] for rows in planned]
    micro_batches: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: len(example["input_ids"])):
        room = min(most_rows, budget // len(example["input_ids"]))
        if not micro_batches or len(micro_batches[-1]) >= room:
            micro_batches.append([])
        micro_batches[-1].append(example)
    return micro_batches


def padded(examples: list[Example], codec: PromptCodec, device: torch.device, multiple: int = 1) -> dict[str, Any]:
    """Return a batch as TRL's collators make it, with any `image_batch`. Its width is a multiple of `multiple`."""
    labels = [example["labels"] for example in examples]
    batch: dict[str, Any] = {"labels": pad(labels, IGNORED, device, multiple)}
    image_batch = codec.image_batch(image for example in examples for image in example.get("images", ()))
    if image_batch:
        batch["image_batch"] = image_batch
    rows = [example["input_ids"] for example in examples]
    return batch | {
        "input_ids": pad(rows, codec.tokenizer.pad_token_id, device, multiple),
        "attention_mask": pad([[1] * len(row) for row in rows], 0, device, multiple),
    }
