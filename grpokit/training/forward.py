"""Run examples through a model: packed into one row where the model allows it, and else padded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpokit.data.examples import IGNORED, Example
from grpokit.data.tokens import PromptCodec
from grpokit.models.packing import PackedRow, layout_attention
from grpokit.training.passes import plan_passes
from grpokit.types import Model


def _unwrapped(model: Model) -> Any:
    return getattr(model, "module", model)  # DDP and DeepSpeed hold it there


def pad(rows: list[Any], value: float, device: torch.device | str) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(device)


def padded(examples: list[Example], codec: PromptCodec, device: torch.device) -> dict[str, Any]:
    """A batch as TRL's collators make it."""
    batch = {"labels": pad([example["labels"] for example in examples], IGNORED, device)}
    if "turns" in examples[0]:
        inputs = codec.with_pixels([example["turns"] for example in examples], whole=True)
        return batch | {
            name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()
        }
    return batch | {
        "input_ids": pad([example["input_ids"] for example in examples], codec.tokenizer.pad_token_id, device),
        "attention_mask": pad([[1] * len(example["input_ids"]) for example in examples], 0, device),
    }


def plan_examples(examples: list[Example], budget: int, most_rows: int | None) -> list[list[Example]]:
    """Split examples into passes of about `budget` tokens. Padded ones have `most_rows`, and packed ones None."""
    if most_rows is None:
        starts = [next((n for n, label in enumerate(e["labels"]) if label != IGNORED), 0) for e in examples]
        prompts = [tuple(example["input_ids"][:start]) for example, start in zip(examples, starts, strict=True)]
        rests = [tuple(example["input_ids"][start:]) for example, start in zip(examples, starts, strict=True)]
        return [
            [examples[row] for row in rows] for rows in plan_passes(prompts, rests, list(range(len(examples))), budget)
        ]
    passes: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: ("turns" in example, len(example["input_ids"]))):
        room = min(most_rows, budget // len(example["input_ids"]))
        if not passes or len(passes[-1]) >= room or ("turns" in example) != ("turns" in passes[-1][0]):
            passes.append([])
        passes[-1].append(example)
    return passes


def packing(model: Model, call: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Stands in for a model with TRL's fused head. It takes a padded batch, runs it packed, and pads the result.

    So TRL's losses run as they are. `call` replaces the model's own call.
    """

    def forward(input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **options: Any) -> Any:
        lengths = attention_mask.sum(1).tolist()
        sequences = [ids[: length - 1] for ids, length in zip(input_ids.tolist(), lengths, strict=True)]
        targets = [row[1:length] for row, length in zip(labels.tolist(), lengths, strict=True)]
        row = PackedRow(sequences, input_ids.device, targets)
        inputs = {"input_ids": row.input_ids, "position_ids": row.position_ids, "shift_labels": row.labels}
        with layout_attention(_unwrapped(model)):
            output = (call or model)(**inputs, **options, grpokit_layout=row)
        slots, learnt = pad(row.slots, 0, input_ids.device), labels[:, 1 : max(lengths)] != IGNORED
        for name, values in list(output.items()):
            if values.ndim == 2:
                output[name] = values[0, slots] * learnt
        return output

    return forward


def learnt_logits(model: Model, examples: list[Example], codec: PromptCodec, packed: bool) -> Tensor:
    """The logits that predict each label, shaped (labels, vocabulary), example after example."""
    device = _unwrapped(model).device
    if not packed:
        batch = padded(examples, codec, device)
        learnt = batch.pop("labels")[:, 1:] != IGNORED
        return model(**batch, use_cache=False).logits[:, :-1][learnt]
    row = PackedRow([example["input_ids"][:-1] for example in examples], device)
    places = zip(row.slots, examples, strict=True)
    slots = [slot for path, e in places for slot, label in zip(path, e["labels"][1:], strict=True) if label != IGNORED]
    inputs = {
        "input_ids": row.input_ids,
        "position_ids": row.position_ids,
        "logits_to_keep": row.input_ids.new_tensor(slots),
    }
    with layout_attention(_unwrapped(model)):
        return model(**inputs, use_cache=False, grpokit_layout=row).logits[0]


def learnt_labels(examples: list[Example], device: torch.device) -> Tensor:
    return torch.tensor([label for e in examples for label in e["labels"][1:] if label != IGNORED], device=device)
