"""The native engine's key-value cache on a CPU. It is preallocated, shared within a group, and drops finished rows.

It holds float32 whatever the model's type: Qwen2's keys are so large that 16-bit scores overflow or lose their order.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from grpokit.cpu.kernels import load_kernels
from grpokit.engines.prefix_cache import Layers, Prefill
from grpokit.forward.tree_attention import additive_mask
from grpokit.tokens.token_ids import common_length


@dataclass
class _Layer:
    """The keys and values of one layer: those that the rows of a group share, and each row's own."""

    shared_keys: Tensor  # (groups * kv heads, dim, shared tokens), times the attention's scale
    shared_values: Tensor  # (groups * kv heads, shared tokens, dim)
    own_keys: Tensor  # (rows * kv heads, capacity, dim)
    own_values: Tensor


def _left_pad(slots: list[list[int]], device: torch.device, multiple: int = 1) -> Tensor:
    width = multiple * math.ceil(max(map(len, slots)) / multiple)
    return torch.tensor([[-1] * (width - len(row)) + row for row in slots], dtype=torch.long, device=device)


class KeyValueCache:
    """A cache that serves one prefill of the packed prompts, and then one token for each live row at a time.

    It starts with one row for each prompt, and `branch` adds and drops rows. A row's keys lie in two places:
    those that it shares with its group, and its own. Where prompts will branch, a group is the rows
    of one prompt. Otherwise they all form one group, which shares their common prefix.
    """

    def __init__(self, packed: Prefill, max_rows: int, max_tokens: int) -> None:
        self._packed = packed
        self._max_rows = max_rows
        self._max_tokens = max_tokens
        self._device = device = packed.input_ids.device
        self._layers: dict[object, _Layer] = {}
        self._masks: dict[object, tuple[Tensor, Tensor]] = {}
        self._grids: dict[int, list[Tensor]] = {}
        self._prefilling = True

        paths = packed.slots
        will_branch = max_rows >= 2 * len(paths)
        cut = max(map(len, paths)) if will_branch else common_length(paths)
        groups: dict[tuple[int, ...], int] = {}
        self._group_of_row = [groups.setdefault(tuple(path[:cut]), len(groups)) for path in paths]
        # A multiple of 16 lets the kernels read whole vectors.
        self._shared_slots = _left_pad([list(path) for path in groups], device, multiple=16)
        self._own_slots = _left_pad([path[cut:] for path in paths], device)
        self._length = self._own_slots.shape[1]

        # These hold the position of every cached token, and -1 for padding.
        position_of_slot = torch.cat([packed.position_ids[0], packed.position_ids.new_tensor([-1])])
        future = torch.tensor([len(path) for path in paths])[:, None] + torch.arange(max_tokens)
        self._shared_positions = position_of_slot[self._shared_slots][self._group_of_row]
        self._own_positions = torch.cat([position_of_slot[self._own_slots], future.to(device)], dim=1)

    @property
    def rows(self) -> int:
        return len(self._group_of_row)

    def advance(self) -> Tensor:
        """Make room for one more token in each row, and return its position, shaped (rows, 1)."""
        self._prefilling = False
        self._masks.clear()
        self._length += 1
        return self._own_positions[:, self._length - 1 : self._length]

    def decoded(self, row: int) -> Layers:
        """Return a row's keys and values since the prefill."""
        span = slice(self._own_slots.shape[1], self._length)
        for name, layer in self._layers.items():
            heads = len(layer.own_keys) // self._max_rows
            own = slice(row * heads, (row + 1) * heads)
            yield name, layer.own_keys[own, span], layer.own_values[own, span]

    def branch(self, parents: list[int]) -> list[int]:
        """Replace the rows by new ones that each continue a parent row, and return the index of each new row.

        A parent's first child keeps the parent's index if it can, so that few rows are copied.
        """
        first_child: dict[int, int] = {}
        for child, parent in enumerate(parents):
            if parent < len(parents):
                first_child.setdefault(parent, child)
        free = (index for index in range(len(parents)) if index not in first_child)
        indices = [parent if first_child.get(parent) == child else next(free) for child, parent in enumerate(parents)]
        sources = [parent for _, parent in sorted(zip(indices, parents, strict=True))]
        if sources == list(range(self.rows)):
            return indices
        moves = [(index, parent) for index, parent in enumerate(sources) if index != parent]
        if moves and self._length:
            targets, origins = torch.tensor(moves, device=self._device).T
            for layer in self._layers.values():
                for own in (layer.own_keys, layer.own_values):
                    filled = own.unflatten(0, (self._max_rows, -1))[:, :, : self._length]
                    filled.index_copy_(0, targets, filled.index_select(0, origins))
        self._group_of_row = [self._group_of_row[row] for row in sources]
        self._shared_positions = self._shared_positions[sources]
        self._own_positions = self._own_positions[sources]
        self._grids.clear()
        return indices

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if self._prefilling:
            key, value = self._packed.whole(layer, key, value)
            self._layers[layer] = self._allocate(key[0].float(), value[0].float(), scale)
            return self._packed.attend(layer, query, key, value, scale, window)
        if query.dtype == torch.float32:
            return self._decode(self._layers[layer], query, key, value, scale, window)
        with torch.autocast("cpu", enabled=False):
            return self._decode(self._layers[layer], query.float(), key, value, scale, window).to(query.dtype)

    def _decode(
        self, cached: _Layer, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        rows, kv_heads, _, dim = key.shape
        shared_mask, own_mask = self._row_masks(window, kv_heads)
        sources, to_grid, from_grid = self._grid(kv_heads)
        kernels = load_kernels() if value.shape[-1] == dim else None
        if kernels:
            shared = cached.shared_keys, cached.shared_values, shared_mask
            own = cached.own_keys, cached.own_values, own_mask
            return kernels.attend((query, key, value), shared, own, sources, scale)
        length = self._length
        own_keys = cached.own_keys[: rows * kv_heads, :length]
        own_values = cached.own_values[: rows * kv_heads, :length]
        own_keys.select(1, -1).view_as(key).copy_(key)
        own_values.select(1, -1).view_as(value).copy_(value)
        query = query.reshape(rows * kv_heads, -1, dim)  # the query heads of one kv head lie together

        def times_shared(per_row: Tensor, shared: Tensor) -> Tensor:
            """Multiply each row by its group's matrix, reading that matrix once."""
            _, heads, width = per_row.shape
            product = torch.bmm(per_row.index_select(0, to_grid).view(shared.shape[0], -1, width), shared)
            return product.view(-1, heads, shared.shape[2]).index_select(0, from_grid)

        own_scores = torch.baddbmm(own_mask, query, own_keys.mT, alpha=scale)
        shared_length = shared_mask.shape[-1]
        if shared_length:
            scores = torch.cat([times_shared(query, cached.shared_keys).add_(shared_mask), own_scores], -1)
            shared_weights, own_weights = scores.softmax(-1).split_with_sizes([shared_length, length], -1)
            output = times_shared(shared_weights, cached.shared_values).baddbmm(own_weights, own_values)
        else:
            output = torch.bmm(own_scores.softmax(-1), own_values)
        return output.view(rows, 1, -1, value.shape[-1])

    def _allocate(self, keys: Tensor, values: Tensor, scale: float) -> _Layer:
        def shared(packed: Tensor) -> Tensor:
            return packed[:, self._shared_slots].transpose(0, 1).flatten(0, 1)

        def own(packed: Tensor) -> Tensor:
            rows, filled = self._own_slots.shape
            store = packed.new_empty(self._max_rows, len(packed), filled + self._max_tokens, packed.shape[-1])
            store[:rows, :, :filled] = packed[:, self._own_slots].transpose(0, 1)
            return store.flatten(0, 1)

        return _Layer(shared(keys * scale).mT.contiguous(), shared(values).contiguous(), own(keys), own(values))

    def _grid(self, kv_heads: int) -> list[Tensor]:
        """Return three index tensors that relate the rows to their groups.

        The first gives the (group, kv head) of each (row, kv head). The second gathers the rows into a grid of
        (group, kv head, member), in which unused positions borrow row 0. The third gathers them back.
        """
        if kv_heads not in self._grids:
            sizes = [0] * len(self._shared_slots)
            members = []
            for group in self._group_of_row:
                members.append(sizes[group])
                sizes[group] += 1
            head_of_group = torch.tensor(self._group_of_row)[:, None] * kv_heads + torch.arange(kv_heads)
            from_grid = (head_of_group * max(sizes) + torch.tensor(members)[:, None]).flatten()
            to_grid = torch.zeros(len(sizes) * kv_heads * max(sizes), dtype=torch.long)
            to_grid[from_grid] = torch.arange(len(from_grid))
            self._grids[kv_heads] = [index.flatten().to(self._device) for index in (head_of_group, to_grid, from_grid)]
        return self._grids[kv_heads]

    def _row_masks(self, window: int | None, kv_heads: int) -> tuple[Tensor, Tensor]:
        kind = (window, kv_heads)
        if kind not in self._masks:
            own = self._own_positions[:, : self._length]
            oldest = 0 if window is None else (own[:, -1:] - window + 1).clamp(min=0)
            shared_mask, own_mask = (
                additive_mask(positions >= oldest, torch.float32).repeat_interleave(kv_heads, dim=0)[:, None]
                for positions in (self._shared_positions, own)
            )
            self._masks[kind] = shared_mask, own_mask
        return self._masks[kind]


class JoinedCaches:
    """Several caches whose rows decode in one batch, so that the weights are read once for all of them."""

    def __init__(self, caches: list[KeyValueCache]) -> None:
        self._caches = caches

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        sizes = [cache.rows for cache in self._caches]
        parts = zip(self._caches, query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
        return torch.cat([cache.attend(layer, q, k, v, scale, window) for cache, q, k, v in parts])
