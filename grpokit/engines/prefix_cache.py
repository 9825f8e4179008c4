"""The keys and values that the native engine keeps between the turns of episodes, so that it runs each token once."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from grpokit.forward.packing import Layout, PackedRow
from grpokit.forward.vision_features import VisionFeatures
from grpokit.models.hardware import free_memory
from grpokit.tokens.token_ids import common_length

MEMORY_SHARE = 0.2  # of the memory that is free at the first turn. Tokens that do not fit are run again.
Layers = Iterable[tuple[object, Tensor, Tensor]]  # each layer's keys and values, shaped (heads, tokens, dim)


class PrefixCache:
    """A cache of keys and values for prompt prefixes. It is valid until the weights change.

    Each layer has one long row of keys and values, and each cached token has an index in that row.
    """

    def __init__(self) -> None:
        self._indices: dict[tuple[int, ...], list[int]] = {}  # of the tokens of each cached sequence
        self._parts: dict[object, list[Tensor]] = defaultdict(list)  # each is (2, heads, tokens, dim)
        self._token_count = 0
        self._bytes = 0
        self._max_bytes: float | None = None
        self._made: dict[object, object] = {}

    def once(self, make: Callable[..., object], *arguments: object) -> Any:
        """Return `make(*arguments)`, which is computed only once and so must depend only on the weights."""
        if make not in self._made:
            self._made[make] = make(*arguments)
        return self._made[make]

    def known(self, sequences: Sequence[Sequence[int]]) -> list[list[int]]:
        """Return, for each sequence, the indices of as many of its first tokens as are cached."""
        ordered = [(), *sorted(self._indices)]
        found = []
        for ids in map(tuple, sequences):
            nearest = ordered[bisect_right(ordered, ids) - 1]
            shared = common_length([nearest, ids])
            found.append(self._indices.get(nearest, [])[:shared])
        return found

    def read(self, layer: object, indices: Tensor) -> Tensor:
        parts = self._parts[layer]
        if len(parts) > 1:
            parts[:] = [torch.cat(parts, 2)]
        return parts[0].index_select(2, indices)

    def reserve(self, tokens: int, device: torch.device) -> range | None:
        """Reserve indices for tokens that the caller will `write` for each layer. Return None if there is no room."""
        if self._max_bytes is None:
            self._max_bytes = MEMORY_SHARE * free_memory(device)
        new_bytes = tokens * self._bytes / max(1, self._token_count)
        if self._bytes + new_bytes > self._max_bytes:
            return None
        start = self._token_count
        self._token_count += tokens
        return range(start, self._token_count)

    def write(self, layer: object, key: Tensor, value: Tensor) -> None:
        part = torch.stack([key, value.to(key.dtype)])
        self._parts[layer].append(part)
        self._bytes += part.nbytes

    def remember(self, sequence: Sequence[int], indices: list[int]) -> None:
        self._indices[tuple(sequence)] = indices

    def extend(self, prompt: Sequence[int], tokens: Sequence[int], layers: Layers, device: torch.device) -> None:
        """Add sampled tokens to a cached prompt, if there is room for them."""
        sequence = (*prompt, *tokens)
        prompt_indices = self._indices.get(tuple(prompt))
        if not prompt_indices or sequence in self._indices:
            return
        new_indices = self.reserve(len(tokens), device)
        if new_indices:
            for layer, key, value in layers:
                self.write(layer, key, value)
            self.remember(sequence, [*prompt_indices, *new_indices])


class Prefill(PackedRow):
    """A packed row of prompts. The model runs only its `fresh` tokens, which are those that `prefix_cache` lacks."""

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        device: torch.device,
        prefix_cache: PrefixCache | None,
        vision_features: VisionFeatures | None = None,
    ) -> None:
        super().__init__(prompts, device, vision_features=vision_features)
        self._prefix_cache = prefix_cache
        cached: dict[int, int] = {}  # from a token's slot in this row to its index in the prefix cache
        if prefix_cache:
            for path, indices in zip(self.slots, prefix_cache.known(prompts), strict=True):
                cached.update(zip(path, indices, strict=False))
        for path in self.slots:
            cached.pop(path[-1], None)  # a prompt's last token always runs, because its logits are needed
        fresh = [slot for slot in range(self.input_ids.shape[1]) if slot not in cached]

        tensor = self.input_ids.new_tensor
        self.fresh = tensor(fresh)
        self._cached_slots = tensor(list(cached))
        self._cached_indices = tensor(list(cached.values()))
        self.last = torch.searchsorted(self.fresh, tensor([path[-1] for path in self.slots]))

        self._new_indices = prefix_cache.reserve(len(fresh), device) if prefix_cache else None
        if prefix_cache and self._new_indices:
            index_of_slot = cached | dict(zip(fresh, self._new_indices, strict=True))
            for prompt, path in zip(prompts, self.slots, strict=True):
                prefix_cache.remember(prompt, [index_of_slot[slot] for slot in path])

    def logits(self, decode: Callable[..., Tensor], layout: Layout) -> Tensor:
        """Run the fresh tokens, and return the logits after each prompt."""
        with self.with_images(self.input_ids[:, self.fresh]) as input_ids:
            return decode(input_ids, self.rotary_positions[..., self.fresh], layout, self.last)

    @property
    def shifts(self) -> Tensor:
        """How far each prompt's last rotary position lies from its token index. Qwen-VL's images cause such a shift."""
        ends = [path[-1] for path in self.slots]
        return self.rotary_positions.flatten(0, -2)[0, ends] - self.position_ids[0, ends]

    def whole(self, layer: object, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values of all the tokens, given those of the fresh ones."""
        if not self._prefix_cache:
            return key, value
        both = torch.stack([key[0], value[0].to(key.dtype)])
        joined = both.new_empty(2, both.shape[1], self.input_ids.shape[1], both.shape[3])
        joined.index_copy_(2, self.fresh, both)
        if len(self._cached_slots):
            joined.index_copy_(
                2, self._cached_slots, self._prefix_cache.read(layer, self._cached_indices).to(key.dtype)
            )
        if self._new_indices:
            self._prefix_cache.write(layer, key[0], value[0])
        return joined[:1], joined[1:]
