"""Run many sequences through a model as one row, with no padding and each shared prefix once.

The row is the sequences' prefix tree in depth-first order, and a token attends to its ancestors.
That shares the system prompt, each group's prompt, and whatever a group's completions start with.
The model's own `forward` does the work; only its attention function is ours.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.utils import ModelOutput

from grpokit.cpu.kernels import load_kernels
from grpokit.forward.tree_attention import (
    BlockAttention,
    Branch,
    CpuAttention,
    FlashAttention,
    suits_cpu_attention,
    suits_flash_attention,
)
from grpokit.forward.vision_features import VisionFeatures
from grpokit.models.proofs import ProofError
from grpokit.tokens.token_ids import common_length, is_image
from grpokit.types import Model
from grpokit.upstream.workarounds import layout_arguments

ATTENTION_NAME = "grpokit"


class Layout(Protocol):
    """An arrangement of tokens in a batch, which knows the keys that each query may see and computes attention."""

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Take (batch, heads, tokens, dim) inputs and return (batch, tokens, heads, dim)."""


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    grpokit_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "position_bias"):
        if kwargs.get(feature) is not None:
            raise ProofError(f"its attention uses {feature}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return grpokit_layout.attend(module, query, key.to(query.dtype), value.to(query.dtype), scale, sliding_window), None


AttentionInterface.register(ATTENTION_NAME, _attention)


@contextmanager
def layout_attention(model: Model) -> Iterator[None]:
    """Make the model attend by the `grpokit_layout` that its `forward` is given.

    With gradient checkpointing the backward pass runs the layers again, so it belongs inside too.
    """
    unwrapped = getattr(model, "module", model)  # DDP and DeepSpeed hold the model there
    config = unwrapped.config.get_text_config()
    original = config._attn_implementation
    config._attn_implementation = ATTENTION_NAME
    try:
        yield
    finally:
        config._attn_implementation = original


class PackedRow:
    """One row of tokens that holds many sequences. With `labels`, a token is shared only where its label is too."""

    def __init__(
        self,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
        labels: Sequence[Sequence[int]] | None = None,
        vision_features: VisionFeatures | None = None,
    ) -> None:
        # Each item is one sequence, as pairs of a token and its label.
        items = [tuple(zip(ids, labels[row] if labels else ids, strict=True)) for row, ids in enumerate(sequences)]
        nodes: list[tuple[int, int]] = []
        positions: list[int] = []
        self.slots: list[list[int]] = [[] for _ in items]  # where in the row each sequence's tokens lie
        self._branches: list[Branch] = []

        path: list[int] = []
        previous: tuple[tuple[int, int], ...] = ()
        for row in sorted(range(len(items)), key=items.__getitem__):
            current = items[row]
            shared = common_length([previous, current])
            new_slots = range(len(nodes), len(nodes) + len(current) - shared)
            path = [*path[:shared], *new_slots]
            self.slots[row] = path
            nodes += current[shared:]
            positions += range(shared, len(current))
            if shared < len(path):
                self._branches.append(Branch(path, shared))
            previous = current

        self.input_ids, self.labels = torch.tensor([nodes], device=device).permute(2, 0, 1).contiguous()
        self.position_ids = torch.tensor([positions], device=device)
        self.fresh = torch.arange(len(nodes), device=device)  # the slots of the tokens that the model runs
        self._attention: Callable[..., Tensor] | None = None

        self._vision_features = vision_features
        self.rotary_positions = self.position_ids
        if vision_features and vision_features.has_axes:
            self.rotary_positions = self.position_ids.repeat(3, 1, 1)
            for ids, path in zip(sequences, self.slots, strict=True):
                self.rotary_positions[:, 0, path] = vision_features.axes(ids)

    def with_images(self, input_ids: Tensor) -> AbstractContextManager[Tensor]:
        """Provide some of this row's ids as the model takes them, with their images."""
        return self._vision_features.with_images(input_ids) if self._vision_features else nullcontext(input_ids)

    def _image_runs(self) -> Tensor | None:
        """Return a number for each token, which is the same within a run of an image that attends both ways."""
        images = is_image(self.input_ids[0])
        if not self._vision_features or not images.any():
            return None
        first_image_token = int(self.input_ids[0][images][0])
        if not self._vision_features.attends_both_ways(first_image_token):
            return None
        return (~(images & images.roll(1))).cumsum(0)

    def run(self, model: Model, call: Callable[..., ModelOutput] | None = None, **options: Any) -> ModelOutput:
        """Run the model's forward pass on this row. `call` replaces the model's own call."""
        with layout_attention(model), self.with_images(self.input_ids) as input_ids:
            inputs = {"input_ids": input_ids, "position_ids": self.rotary_positions} | layout_arguments(model, self)
            return (call or model)(**inputs, **options)

    def _choose_attention(self, query: Tensor, value: Tensor) -> Callable[..., Tensor]:
        image_runs = self._image_runs()
        if image_runs is None and suits_flash_attention(self._branches, query, value):
            return FlashAttention(self._branches, self.fresh)
        if image_runs is None and suits_cpu_attention(query, value) and (kernels := load_kernels()):
            return CpuAttention(kernels, self.position_ids[0], self.fresh)
        return BlockAttention(self._branches, self.fresh, self.input_ids[0], image_runs)

    @torch.compiler.disable  # Unsloth compiles each layer, and every row has another shape
    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self._attention = self._attention or self._choose_attention(query, value)
        return self._attention(query, key, value, scale, window)
