"""Run a batch through a model, in one of two layouts: packed into one row, or as it is, padded on the right.

Padding on the left would not do, because Unsloth's forward pass ignores the attention mask in training.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from grpokit.forward.packing import PackedRow
from grpokit.forward.vision_features import ImageSource, VisionFeatures, padded_inputs, vision_features_of
from grpokit.tokens.token_ids import IGNORED
from grpokit.types import Model
from grpokit.upstream.workarounds import has_unsloths_forward


def pad(rows: Sequence[Sequence[float]], value: float, device: torch.device | str, multiple: int = 1) -> Tensor:
    batch = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)
    padding = (0, -batch.shape[1] % multiple) if batch.ndim == 2 else ()
    return torch.nn.functional.pad(batch, padding, value=value).to(device)


def _packed(
    input_ids: Tensor, attention_mask: Tensor, labels: Tensor, vision_features: VisionFeatures | None
) -> tuple[PackedRow, Tensor]:
    """Return the batch as one row, and where in it each of `labels[:, 1:]` is predicted."""
    lengths = attention_mask.sum(1).tolist()
    sequences = [ids[: length - 1] for ids, length in zip(input_ids.tolist(), lengths, strict=True)]
    targets = [row[1:length] for row, length in zip(labels.tolist(), lengths, strict=True)]
    row = PackedRow(sequences, input_ids.device, targets, vision_features)
    slots = [path + [0] * (labels.shape[1] - 1 - len(path)) for path in row.slots]
    return row, torch.tensor(slots, device=input_ids.device)


def token_logprobs(
    model: Model,
    packed: bool,
    call: Callable[..., ModelOutput] | None = None,
    image_batch: ImageSource | None = None,
    **batch: Any,
) -> ModelOutput:
    """Return `log_probs` and `entropy` for each of `labels[:, 1:]`. They are 0 where the label is ignored.

    The model needs TRL's fused head, which takes the vocabulary in chunks. `call` replaces the model's own call.
    """
    batch["fused_lm_head"] = True
    if not packed:
        with padded_inputs(model, image_batch, batch["input_ids"]) as inputs:
            return (call or model)(**batch | inputs)
    labels = batch.pop("labels")
    vision_features = vision_features_of(model, image_batch)
    row, slots = _packed(batch.pop("input_ids"), batch.pop("attention_mask"), labels, vision_features)
    output = row.run(model, call, shift_labels=row.labels, **batch)
    for name, values in list(output.items()):
        if values.ndim == 2:
            output[name] = values[0, slots] * (labels[:, 1:] != IGNORED)
    return output


def label_logits(
    model: Model, packed: bool, *, labels: Tensor, image_batch: ImageSource | None = None, **batch: Any
) -> tuple[Tensor, Tensor]:
    """Return the logits that predict each label, and those labels, for a loss that needs the whole distribution."""
    has_label = labels[:, 1:] != IGNORED
    if not packed:
        with padded_inputs(model, image_batch, batch["input_ids"]) as inputs:
            return model(**batch | inputs, use_cache=False).logits[:, :-1][has_label], labels[:, 1:][has_label]
    row, slots = _packed(**batch, labels=labels, vision_features=vision_features_of(model, image_batch))
    if has_unsloths_forward(model):  # Unsloth's forward pass takes no list of the logits to keep
        return row.run(model, use_cache=False).logits[0, slots[has_label]], labels[:, 1:][has_label]
    return row.run(model, use_cache=False, logits_to_keep=slots[has_label]).logits[0], labels[:, 1:][has_label]
