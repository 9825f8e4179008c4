"""Run many sequences through a model as one row, with no padding and each shared prefix once.

The row is the sequences' prefix tree in depth-first order, and a token attends to its ancestors.
That shares the system prompt, each group's prompt, and whatever a group's completions start with.
The model's own `forward` does the work; only its attention function is ours.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import takewhile
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.utils import ModelOutput

from grpokit.models.image_tokens import is_image
from grpokit.models.sight import Sight
from grpokit.types import Model
from grpokit.upstream.workarounds import layout_arguments

ATTENTION_NAME = "grpokit"
MIN_BLOCK = 96  # queries in one attention call; below this, another call costs more than masked work does


class UnsupportedModelError(Exception):
    """The model does something that our attention cannot reproduce."""


class Layout(Protocol):
    """Knows which keys each query may see."""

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
            raise UnsupportedModelError(f"its attention uses {feature}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return grpokit_layout.attend(module, query, key.to(query.dtype), value.to(query.dtype), scale, sliding_window), None


AttentionInterface.register(ATTENTION_NAME, _attention)


@contextmanager
def layout_attention(model: Model) -> Iterator[None]:
    """Make the model attend by the `grpokit_layout` that its `forward` is given.

    With gradient checkpointing the backward pass runs the layers again, so it belongs inside too.
    """
    config = getattr(model, "module", model).config.get_text_config()  # DDP and DeepSpeed hold the model there
    original = config._attn_implementation
    config._attn_implementation = ATTENTION_NAME
    try:
        yield
    finally:
        config._attn_implementation = original


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def common_length(sequences: Sequence[Any]) -> int:
    """Return the number of leading items that all the sequences share."""
    first, last = min(sequences), max(sequences)
    return next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


class PackedRow:
    """Sequences as one row of tokens. With `labels`, a token is shared only where its label is too."""

    def __init__(
        self,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
        labels: Sequence[Sequence[int]] | None = None,
        sight: Sight | None = None,
    ) -> None:
        items = [tuple(zip(ids, labels[row] if labels else ids, strict=True)) for row, ids in enumerate(sequences)]
        nodes: list[tuple[int, int]] = []
        positions: list[int] = []
        subtree_ends: dict[int, int] = {}
        self.slots: list[list[int]] = [[] for _ in items]  # where in the row each sequence's tokens lie
        self._block_sizes: list[int] = []
        block_keys: list[list[int]] = []

        path: list[int] = []
        previous: tuple[tuple[int, int], ...] = ()
        room = 0
        for row in sorted(range(len(items)), key=items.__getitem__):
            shared = common_length([previous, items[row]])
            subtree_ends |= dict.fromkeys(path[shared:], len(nodes))
            previous, path = items[row], path[:shared]
            for item in previous[shared:]:
                # A run of tokens can see only itself and its first token's ancestors. Runs grow with their
                # depth, which keeps both masked work and copies of keys in proportion to the tokens.
                if room <= 0 and not (path and is_image(item[0]) and is_image(nodes[-1][0])):  # an image stays whole
                    room = max(MIN_BLOCK, len(path) // 3)
                    self._block_sizes.append(0)
                    block_keys.append(path.copy())
                room -= 1
                self._block_sizes[-1] += 1
                block_keys[-1].append(len(nodes))
                positions.append(len(path))
                path.append(len(nodes))
                nodes.append(item)
            self.slots[row] = path

        self.input_ids, self.labels = torch.tensor([nodes], device=device).permute(2, 0, 1).contiguous()
        self.position_ids = torch.tensor([positions], device=device)
        self._subtree_ends = torch.tensor(
            [subtree_ends.get(slot, len(nodes)) for slot in range(len(nodes))], device=device
        )
        # While runs see most of what lies before them, as in a prompt, they take all of it: a view, and no copy.
        self._view_ends = [keys[-1] + 1 for keys in takewhile(lambda keys: len(keys) > 0.75 * keys[-1], block_keys)]
        copied = block_keys[len(self._view_ends) :]
        self._key_counts = [len(keys) for keys in copied]
        self._key_slots = torch.tensor([slot for keys in copied for slot in keys], dtype=torch.long, device=device)
        self._masks: dict[int | None, list[Tensor]] = {}

        self._sight, self.rotary_positions = sight, self.position_ids
        if sight and sight.has_axes:
            self.rotary_positions = self.position_ids.repeat(3, 1, 1)
            for ids, path in zip(sequences, self.slots, strict=True):
                self.rotary_positions[:, 0, path] = sight.axes(ids)

    def seeing(self, input_ids: Tensor) -> AbstractContextManager[Tensor]:
        """Provide some of this row's ids as the model takes them, with their images."""
        return self._sight.seeing(input_ids) if self._sight else nullcontext(input_ids)

    def _image_runs(self) -> Tensor | None:
        """Return a number for each token, which is the same within a run of an image that attends both ways."""
        images = is_image(self.input_ids[0])
        if not (self._sight and images.any() and self._sight.attends_both_ways(int(self.input_ids[0][images][0]))):
            return None
        return (~(images & images.roll(1))).cumsum(0)

    def run(self, model: Model, call: Callable[..., ModelOutput] | None = None, **options: Any) -> ModelOutput:
        """Run the model's forward pass on this row. `call` replaces the model's own call."""
        with layout_attention(model), self.seeing(self.input_ids) as input_ids:
            inputs = {"input_ids": input_ids, "position_ids": self.rotary_positions} | layout_arguments(model, self)
            return (call or model)(**inputs, **options)

    def _by_block(self, keys: Tensor, dim: int) -> list[Tensor]:
        """Cut a tensor into blocks with one gather and one split, so that the backward pass is linear in the tokens."""
        views = [keys.narrow(dim, 0, end) for end in self._view_ends]
        return [*views, *keys.index_select(dim, self._key_slots).split_with_sizes(self._key_counts, dim)]

    def _block_queries(self) -> list[Tensor]:
        """Return the slots in each block whose tokens the model runs."""
        return list(torch.arange(self.input_ids.shape[1], device=self.input_ids.device).split(self._block_sizes))

    def _block_masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        if window not in self._masks:
            positions, runs = self.position_ids[0], self._image_runs()
            self._masks[window] = []
            slots = torch.arange(len(positions), device=positions.device)
            for own, keys in zip(self._block_queries(), self._by_block(slots, 0), strict=True):
                queries = own[:, None]
                visible = (keys <= queries) & (queries < self._subtree_ends[keys])
                if runs is not None:
                    visible |= runs[queries] == runs[keys]
                if window is not None:
                    visible &= positions[queries] - positions[keys] < window
                self._masks[window].append(additive_mask(visible, dtype))
        return self._masks[window]

    @torch.compiler.disable  # Unsloth compiles each layer, and every row has other blocks
    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if query.is_cuda:  # CUDA's memory-efficient kernel takes a mask or grouped heads, but not both
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        masks, keys, values = self._block_masks(window, query.dtype), self._by_block(key, 2), self._by_block(value, 2)
        outputs = [
            torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=not query.is_cuda)
            for q, k, v, mask in zip(query.split(list(map(len, masks)), dim=2), keys, values, masks, strict=True)
            if len(mask)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)
