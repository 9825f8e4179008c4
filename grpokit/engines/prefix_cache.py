"""The keys and values that our engine keeps between the turns of episodes, so that it reads each token once."""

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

MEMORY_SHARE = 0.2  # of what is free at the first turn. Past that, tokens are read again.
Layers = Iterable[tuple[object, Tensor, Tensor]]  # each layer's keys and values, shaped (heads, tokens, dim)


class PrefixCache:
    """It holds for one version of the weights. Each token that it knows has a place in one long row for each layer."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], list[int]] = {}
        self._parts: dict[object, list[Tensor]] = defaultdict(list)  # each is (2, heads, tokens, dim)
        self._size = self._bytes = 0
        self._room: float | None = None
        self._made: dict[object, object] = {}

    def once(self, make: Callable[..., object], *arguments: object) -> Any:
        """Make something that depends only on the weights, and keep it."""
        if make not in self._made:
            self._made[make] = make(*arguments)
        return self._made[make]

    def known(self, sequences: Sequence[Sequence[int]]) -> list[list[int]]:
        """Return, for each sequence, the places of as many of its first tokens as are known."""
        ordered = [(), *sorted(self._places)]
        nearest = (ordered[bisect_right(ordered, tuple(ids)) - 1] for ids in sequences)
        return [
            self._places.get(stored, [])[: common_length([stored, tuple(ids)])]
            for stored, ids in zip(nearest, sequences, strict=True)
        ]

    def read(self, layer: object, places: Tensor) -> Tensor:
        if len(parts := self._parts[layer]) > 1:
            parts[:] = [torch.cat(parts, 2)]
        return parts[0].index_select(2, places)

    def reserve(self, tokens: int, device: torch.device) -> range | None:
        """Reserve places for tokens that the caller will `write` for each layer. Return None if there is no room."""
        self._room = MEMORY_SHARE * free_memory(device) if self._room is None else self._room
        if self._bytes + tokens * self._bytes / max(1, self._size) > self._room:
            return None
        self._size += tokens
        return range(self._size - tokens, self._size)

    def write(self, layer: object, key: Tensor, value: Tensor) -> None:
        self._parts[layer].append(part := torch.stack([key, value.to(key.dtype)]))
        self._bytes += part.nbytes

    def remember(self, sequence: Sequence[int], places: list[int]) -> None:
        self._places[tuple(sequence)] = places

    def extend(self, prompt: Sequence[int], tokens: Sequence[int], layers: Layers, device: torch.device) -> None:
        """Add sampled tokens to a known prompt."""
        whole, before = (*prompt, *tokens), self._places.get(tuple(prompt))
        if before and whole not in self._places and (places := self.reserve(len(tokens), device)):
            for layer, key, value in layers:
                self.write(layer, key, value)
            self.remember(whole, [*before, *places])


class Prefill(PackedRow):
    """Packed prompts, of which the model runs only the `fresh` tokens: those that `prefix_cache` does not know."""

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        device: torch.device,
        prefix_cache: PrefixCache | None,
        vision_features: VisionFeatures | None = None,
    ) -> None:
        super().__init__(prompts, device, vision_features=vision_features)
        found = zip(self.slots, prefix_cache.known(prompts), strict=True) if prefix_cache else ()
        old = {slot: place for path, places in found for slot, place in zip(path, places, strict=False)}
        for path in self.slots:
            old.pop(path[-1], None)  # its logits are needed
        fresh = [slot for slot in range(self.input_ids.shape[1]) if slot not in old]
        tensor, self._prefix_cache = self.input_ids.new_tensor, prefix_cache
        self.fresh, self._old_slots, self._old_places = tensor(fresh), tensor(list(old)), tensor(list(old.values()))
        self.last = torch.searchsorted(self.fresh, tensor([path[-1] for path in self.slots]))

        self._new_places = prefix_cache and prefix_cache.reserve(len(fresh), device)
        if prefix_cache and self._new_places:
            place_of = old | dict(zip(fresh, self._new_places, strict=True))
            for prompt, path in zip(prompts, self.slots, strict=True):
                prefix_cache.remember(prompt, [place_of[slot] for slot in path])

    def logits(self, decode: Callable[..., Tensor], layout: Layout) -> Tensor:
        """Run the fresh tokens, and return the logits after each prompt."""
        with self.with_images(self.input_ids[:, self.fresh]) as input_ids:
            return decode(input_ids, self.rotary_positions[..., self.fresh], layout, self.last)

    @property
    def shifts(self) -> Tensor:
        """How far each prompt's rotary positions have come from its places, as they do after an image of Qwen-VL's."""
        ends = [path[-1] for path in self.slots]
        return self.rotary_positions.flatten(0, -2)[0, ends] - self.position_ids[0, ends]

    def whole(self, layer: object, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values of all the tokens, given those of the fresh ones."""
        if not self._prefix_cache:
            return key, value
        both = torch.stack([key[0], value[0].to(key.dtype)])
        joined = both.new_empty(2, both.shape[1], self.input_ids.shape[1], both.shape[3])
        joined.index_copy_(2, self.fresh, both)
        if len(self._old_slots):
            joined.index_copy_(2, self._old_slots, self._prefix_cache.read(layer, self._old_places).to(key.dtype))
        if self._new_places:
            self._prefix_cache.write(layer, key[0], value[0])
        return joined[:1], joined[1:]
