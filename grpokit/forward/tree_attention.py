"""Three ways to attend within a prefix tree, in which each token sees itself and its ancestors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from grpokit.cpu.kernels import Kernels, Tree
from grpokit.tokens.token_ids import is_image
from grpokit.types import Context

# The fewest queries in one masked call. Below this, another call costs more than the masked work does.
MIN_BLOCK = {"cpu": 96, "cuda": 1024}
MAX_KEYS_PER_TOKEN = 16  # the most that FlashAttention may copy; many short replies to a long prompt need more


@dataclass(frozen=True)
class Branch:
    """The path of one sequence through the prefix tree."""

    path: list[int]  # where in the row each of its tokens lies
    shared: int  # how many of them an earlier sequence has added


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def suits_cpu_attention(query: Tensor, value: Tensor) -> bool:
    is_float32 = query.dtype == value.dtype == torch.float32
    return query.is_cpu and is_float32 and query.shape[-1] == value.shape[-1]


def suits_flash_attention(branches: Sequence[Branch], query: Tensor, value: Tensor) -> bool:
    """Say whether torch's FlashAttention kernel takes these tensors, and whether the copies of the keys stay small."""
    if not query.is_cuda or torch.version.hip or torch.cuda.get_device_capability(query.device) < (8, 0):
        return False
    dim = query.shape[-1]
    is_supported = query.dtype != torch.float32 and dim == value.shape[-1] and dim % 8 == 0 and dim <= 128
    if not is_supported:
        return False
    copied_keys = sum(len(branch.path) for branch in branches)
    return copied_keys <= MAX_KEYS_PER_TOKEN * value.shape[2]


class FlashAttention:
    """Tree attention in one kernel call. Each branch is a sequence whose keys are a copy of its whole path."""

    def __init__(self, branches: Sequence[Branch], queries: Tensor) -> None:
        """`queries` are the slots of the tokens that the model runs. Within a branch, they must be its last."""
        query_slots = set(queries.tolist())
        counts = [len(query_slots.intersection(branch.path[branch.shared :])) for branch in branches]
        paths = [branch.path for branch, count in zip(branches, counts, strict=True) if count]
        query_lengths = [count for count in counts if count]
        key_lengths = [len(path) for path in paths]
        self._key_slots = queries.new_tensor([slot for path in paths for slot in path])
        self._query_starts = queries.new_tensor([0, *accumulate(query_lengths)], dtype=torch.int32)
        self._key_starts = queries.new_tensor([0, *accumulate(key_lengths)], dtype=torch.int32)
        self._max_queries = max(query_lengths)
        self._max_keys = max(key_lengths)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        # The copies pass through float32, so that the gradients of a shared token are summed in that.
        keys, values = (x[0].transpose(0, 1).float().index_select(0, self._key_slots).to(x.dtype) for x in (key, value))
        output: Any = varlen_attn(
            query[0].transpose(0, 1).contiguous(),
            keys,
            values,
            self._query_starts,
            self._key_starts,
            self._max_queries,
            self._max_keys,
            scale=scale,
            window_size=(-1 if window is None else window - 1, 0),  # its causal mask aligns the last query and key
            enable_gqa=True,
        )
        return output[None]


class _InTree(torch.autograd.Function):
    """Our kernel's attention. It keeps only its inputs, and the backward pass finds the weights again."""

    @staticmethod
    def forward(ctx: Context, attend: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> Tensor:
        ctx.state = attend
        ctx.save_for_backward(*inputs)
        return attend(inputs)[0]

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.state(ctx.saved_tensors, grad=grads[0])


class CpuAttention:
    """Tree attention by our kernel, in float32 on a CPU. It needs no mask, and no copies of the keys."""

    def __init__(self, kernels: Kernels, positions: Tensor, queries: Tensor) -> None:
        """`queries` are the slots of the tokens that the model runs."""
        query_of = torch.full_like(positions, -1).index_copy_(0, queries, torch.arange(len(queries)))
        self._attend = partial(
            kernels.attend_in_tree, Tree(positions, query_of, len(queries), int(positions.max()) + 1)
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        # Under autocast, a layer with no rotary embedding has 16 bits where the others have 32.
        inputs = (x.squeeze(0).transpose(0, 1).float().contiguous() for x in (query, key, value))
        return _InTree.apply(partial(self._attend, scale=scale, window=window), *inputs)[None].to(query.dtype)


class BlockAttention:
    """Tree attention in one masked call for each block of tokens.

    A block can see only itself and its first token's ancestors. Blocks grow with their depth, which keeps both the
    masked work and the copies of keys in proportion to the tokens.
    """

    def __init__(self, branches: Sequence[Branch], queries: Tensor, tokens: Tensor, image_runs: Tensor | None) -> None:
        """Tokens with the same number in `image_runs` see each other both ways."""
        ids = tokens.tolist()
        room = 0  # the tokens that the current block can still take
        sizes: list[int] = []
        block_keys: list[list[int]] = []
        positions: list[int] = []
        subtree_ends = [0] * len(ids)
        for branch in branches:
            for depth, slot in enumerate(branch.path):
                subtree_ends[slot] = max(subtree_ends[slot], branch.path[-1] + 1)
                if depth < branch.shared:
                    continue
                # A full block ends here, unless that would split an image.
                if room <= 0 and not (depth and is_image(ids[slot]) and is_image(ids[slot - 1])):
                    room = max(MIN_BLOCK[tokens.device.type], depth // 3)
                    sizes.append(0)
                    block_keys.append(branch.path[:depth])
                room -= 1
                sizes[-1] += 1
                block_keys[-1].append(slot)
                positions.append(depth)

        self._positions = tokens.new_tensor(positions)
        self._subtree_ends = tokens.new_tensor(subtree_ends)
        self._image_runs = image_runs
        self._slots = torch.arange(len(ids), device=tokens.device)
        self._queries = [slots[torch.isin(slots, queries)] for slots in self._slots.split(sizes)]
        # While blocks see most of what lies before them, as in a prompt, they take all of it: a view, and no copy.
        viewed = takewhile(lambda keys: len(keys) > 0.75 * keys[-1], block_keys)
        self._view_ends = [keys[-1] + 1 for keys in viewed]
        copied = block_keys[len(self._view_ends) :]
        self._key_counts = [len(keys) for keys in copied]
        self._key_slots = tokens.new_tensor([slot for keys in copied for slot in keys])
        self._masks: dict[int | None, list[Tensor]] = {}

    def _by_block(self, keys: Tensor, dim: int) -> list[Tensor]:
        """Cut a tensor into blocks with one gather and one split, so that the backward pass is linear in the tokens."""
        views = [keys.narrow(dim, 0, end) for end in self._view_ends]
        return [*views, *keys.index_select(dim, self._key_slots).split_with_sizes(self._key_counts, dim)]

    def _block_masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        if window not in self._masks:
            self._masks[window] = []
            for block_queries, keys in zip(self._queries, self._by_block(self._slots, 0), strict=True):
                queries = block_queries[:, None]
                visible = (keys <= queries) & (queries < self._subtree_ends[keys])
                if self._image_runs is not None:
                    visible |= self._image_runs[queries] == self._image_runs[keys]
                if window is not None:
                    visible &= self._positions[queries] - self._positions[keys] < window
                self._masks[window].append(additive_mask(visible, dtype))
        return self._masks[window]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if query.is_cuda:  # CUDA's memory-efficient kernel takes a mask or grouped heads, but not both
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        masks = self._block_masks(window, query.dtype)
        keys = self._by_block(key, 2)
        values = self._by_block(value, 2)
        queries = query.split([len(mask) for mask in masks], dim=2)
        outputs = [
            scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=not query.is_cuda)
            for q, k, v, mask in zip(queries, keys, values, masks, strict=True)
            if len(mask)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)
