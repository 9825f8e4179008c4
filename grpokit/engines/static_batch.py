"""The native engine's decoding on a GPU, with a fixed number of rows in tensors whose shapes and addresses stay.

A step can therefore be replayed as a CUDA graph, and the attention kernel plans once. The host waits for the device
only every `LOOK_EVERY` tokens. It then takes the finished completions out, and gives their rows to waiting prompts.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from grpokit.engines.cuda_graphs import captured
from grpokit.engines.decoder import Decoder
from grpokit.engines.interface import STOP_WINDOW, Completion, Sampling, draw
from grpokit.engines.prefix_cache import Layers, Prefill
from grpokit.forward.vision_features import vision_features_of
from grpokit.models.hardware import free_memory
from grpokit.signals import stop_if_asked
from grpokit.types import Model
from grpokit.upstream.model_parts import is_sharded

LOOK_EVERY = 16
MAX_ROWS = 512
MEMORY_SHARE = 0.6  # of the free memory; the rest is for a prefill's activations
PREFILL_TOKENS = 8192  # the most that the distinct prompts of one prefill have, unless one alone is longer
MIN_WIDTH = 256  # the fewest keys that a step reads; the width doubles as rows grow, so there are few shapes
LOGIT_COPIES = 8  # the float32 copies of a row's logits that drawing a token may hold at once


def rows_that_fit(model: Model, tokens: int) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    element_size = model.get_input_embeddings().weight.element_size()
    bytes_per_token = 2 * config.num_hidden_layers * heads * dim * element_size
    bytes_per_row = tokens * bytes_per_token + 4 * LOGIT_COPIES * config.vocab_size
    rows = int(MEMORY_SHARE * free_memory(model.device) / bytes_per_row)
    return max(1, min(MAX_ROWS, rows))


class StaticCache:
    """A key-value cache of a fixed size, in which a token's index in its row is its position.

    `positions` holds the position of the token that each row is decoding. A step reads the first `width` keys.
    """

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.positions = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self.width = capacity
        self._capacity = capacity
        self._key_positions = torch.arange(capacity, device=device)
        self._layers: dict[object, list[Tensor]] = {}

    def of(self, layer: object, *like: Tensor) -> list[Tensor]:
        """Return a layer's keys and values, each shaped (rows, heads, capacity, dim).

        The first call for a layer allocates them, with the heads, dim and type of the tensors in `like`.
        """
        if layer not in self._layers:
            rows = len(self.positions)
            self._layers[layer] = [x.new_zeros(rows, x.shape[1], self._capacity, x.shape[3]) for x in like]
        return self._layers[layer]

    def decoded(self, row: int, span: slice) -> Layers:
        for layer, (keys, values) in self._layers.items():
            yield layer, keys[row, :, span], values[row, :, span]

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        keys, values = (
            store.scatter_(2, self.positions[:, None, None].expand_as(new), new)[:, :, : self.width]
            for store, new in zip(self.of(layer), (key, value), strict=True)
        )
        age = self.positions - self._key_positions[: self.width]
        visible = age >= 0 if window is None else (age >= 0) & (age < window)
        rows, heads, _, dim = query.shape
        # The query heads that share a key head are treated as that head's tokens.
        grouped = query.reshape(rows, key.shape[1], -1, dim)
        output = torch.nn.functional.scaled_dot_product_attention(
            grouped, keys, values, visible[:, None, None], scale=scale
        )
        return output.reshape(rows, 1, heads, -1)


@dataclass
class _PrefillLayout:
    """The attention layout of a prefill, which also copies each prompt's keys and values to its rows of the cache."""

    packed: Prefill
    cache: StaticCache
    rows: Tensor  # these three have one item for each token that is copied
    positions: Tensor
    slots: Tensor

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        key, value = self.packed.whole(layer, key, value)
        for store, new in zip(self.cache.of(layer, key, value), (key, value), strict=True):
            store[self.rows, :, self.positions] = new[0].transpose(0, 1)[self.slots]
        return self.packed.attend(layer, query, key, value, scale, window)


class StaticBatch:
    """A fixed number of rows that decode a list of prompts. A row takes the next prompt when its completion ends."""

    def __init__(self, model: Model, decode: Decoder, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
        self._decode = decode
        self._prompts = prompts
        self._sampling = sampling
        self._device = model.device
        self._last_position = max(map(len, prompts)) + sampling.max_tokens - 2  # the last token is never read
        self._capacity = 16 * math.ceil((self._last_position + 1) / 16)  # attention kernels want whole vectors
        size = min(len(prompts), rows_that_fit(model, self._capacity))

        self._cache = StaticCache(size, self._capacity, self._device)
        self._input_ids = torch.zeros_like(self._cache.positions)
        self._shifts = torch.zeros_like(self._cache.positions)
        self._vision_features = vision_features_of(model, sampling.image_batch)
        self._logits = torch.empty(0)
        self._rows = torch.arange(size, device=self._device)
        self._suppressed = self._rows.new_tensor(sampling.suppress_tokens)

        self._waiting = deque(range(len(prompts)))
        self._running: dict[int, int] = {}  # from a row to the index of its prompt
        # These are the tokens and their log-probabilities that have been drawn for each prompt.
        self._drawn: list[tuple[list[int], list[float]]] = [([], []) for _ in prompts]
        self._steps: dict[int, Callable[[], None]] = {}  # by width
        self._guide = sampling.guide()
        self._uses_graphs = sampling.max_tokens > LOOK_EVERY and not is_sharded(model)

    def run(self) -> list[Completion]:
        try:
            while self._waiting or self._running:
                stop_if_asked()
                while self._waiting and len(self._running) < len(self._rows):
                    self._admit()
                self._take(*self._advance())
        finally:
            self._steps.clear()  # they refer to this batch, and would keep its cache until a garbage collection
        completions = []
        for ids, logprobs in self._drawn:
            trimmed = self._sampling.trim(ids)
            completions.append(Completion(trimmed, logprobs[: len(trimmed)]))
        return completions

    def _admit(self) -> None:
        """Give free rows to as many waiting prompts as one prefill takes, and run that prefill."""
        distinct: dict[tuple[int, ...], int] = {}  # from a prompt to its index in the prefill
        admitted: dict[int, int] = {}  # from a row to its prompt's index in the prefill
        free_rows = sorted(set(range(len(self._rows))) - self._running.keys())
        for row in free_rows[: len(self._waiting)]:
            prompt = tuple(self._prompts[self._waiting[0]])
            if distinct and prompt not in distinct and sum(map(len, distinct)) + len(prompt) > PREFILL_TOKENS:
                break
            admitted[row] = distinct.setdefault(prompt, len(distinct))
            self._running[row] = self._waiting.popleft()

        packed = Prefill(list(distinct), self._device, self._sampling.prefix_cache, self._vision_features)
        copies = [
            (row, position, slot)
            for row, index in admitted.items()
            for position, slot in enumerate(packed.slots[index])
        ]
        logits = packed.logits(self._decode, _PrefillLayout(packed, self._cache, *self._rows.new_tensor(copies).T))
        self._shifts[list(admitted), 0] = packed.shifts[list(admitted.values())]
        if not len(self._logits):
            self._logits = logits.new_zeros(len(self._rows), logits.shape[1])
        self._logits[list(admitted)] = logits[list(admitted.values())]

    def _step(self, width: int) -> None:
        self._cache.width = width
        self._logits.copy_(self._decode(self._input_ids, self._cache.positions + self._shifts, self._cache, None))

    def _advance(self) -> tuple[list[list[int]], list[list[float]]]:
        """Draw each row's next few tokens, without waiting for the device in between."""
        drawn_so_far = {row: len(self._drawn[index][0]) for row, index in self._running.items()}
        count = min(LOOK_EVERY, self._sampling.max_tokens - min(drawn_so_far.values()))
        lengths = [0] * len(self._rows)
        for row, index in self._running.items():
            lengths[row] = len(self._prompts[index]) + drawn_so_far[row]
        next_power_of_two = 1 << (max(lengths) + count - 1).bit_length()
        width = min(self._capacity, max(MIN_WIDTH, next_power_of_two))
        starts = self._rows.new_tensor(lengths)[:, None]

        forbidden = None
        if self._guide:
            count = 1  # the grammar needs each token on the host
            written = [
                self._drawn[self._running[row]][0] if row in self._running else [] for row in range(len(lengths))
            ]
            forbidden = self._guide.forbidden(written, self._logits)
        drawn = []
        for offset in range(count):
            drawn.append(draw(self._logits, self._rows, self._sampling, self._suppressed, forbidden))
            self._input_ids.copy_(drawn[-1][0][:, None])
            self._cache.positions.copy_((starts + offset).clamp(max=self._last_position))
            if width not in self._steps:
                step = partial(self._step, width)
                self._steps[width] = captured(step, self._device) if self._uses_graphs else step
            self._steps[width]()
        token_ids, logprobs = (torch.stack(column, 1).tolist() for column in zip(*drawn, strict=True))
        return token_ids, logprobs

    def _take(self, token_ids: list[list[int]], logprobs: list[list[float]]) -> None:
        """Add each row's new tokens to its completion, and free the rows whose completions have ended."""
        sampling = self._sampling
        for row, index in list(self._running.items()):
            ids, values = self._drawn[index]
            ids += token_ids[row][: sampling.max_tokens - len(ids)]
            values += logprobs[row]
            has_ended = (
                len(ids) == sampling.max_tokens
                or any(token in sampling.end_tokens for token in token_ids[row])
                or (sampling.holds_stop and sampling.holds_stop(ids[-STOP_WINDOW - LOOK_EVERY :]))
            )
            if not has_ended:
                continue
            del self._running[row]
            if sampling.prefix_cache:
                prompt = self._prompts[index]
                # Later steps overwrite the keys and values at the last position, so those are left out.
                cached_ids = sampling.trim(ids)[:-1][: self._last_position - len(prompt)]
                layers = self._cache.decoded(row, slice(len(prompt), len(prompt) + len(cached_ids)))
                sampling.prefix_cache.extend(prompt, cached_ids, layers, self._device)
        if sampling.watch:
            sampling.watch(sampling.trim(self._drawn[0][0]))
