"""How our engine decodes on a GPU: a fixed number of rows, in tensors whose shapes and addresses stay the same.

So a step can be replayed as a CUDA graph, and the attention kernel plans once. The host waits for the device only
every `LOOK_EVERY` tokens. It then takes the finished rows out, and gives their places to waiting prompts.
"""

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
MEMORY_SHARE = 0.6  # of what is free; the rest is for a prefill's activations
PREFILL_TOKENS = 8192  # of the distinct prompts of one prefill, unless one alone is longer
MIN_WIDTH = 256  # keys that a step reads; it doubles as rows grow, so there are few shapes
LOGIT_COPIES = 8  # in float32, which drawing a token may hold at once


def rows_that_fit(model: Model, tokens: int) -> int:
    shape = model.config.get_text_config()
    heads = getattr(shape, "num_key_value_heads", None) or shape.num_attention_heads
    dim = getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads
    per_token = 2 * shape.num_hidden_layers * heads * dim * model.get_input_embeddings().weight.element_size()
    per_row = tokens * per_token + 4 * LOGIT_COPIES * shape.vocab_size
    return max(1, min(MAX_ROWS, int(MEMORY_SHARE * free_memory(model.device) / per_row)))


class StaticCache:
    """Each row's keys and values lie at their positions. `positions` has that of the token that a row decodes."""

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.positions = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self.width, self._capacity = capacity, capacity
        self._places = torch.arange(capacity, device=device)
        self._layers: dict[object, list[Tensor]] = {}

    def of(self, layer: object, *like: Tensor) -> list[Tensor]:
        """Return a layer's keys and values, each shaped (rows, heads, capacity, dim)."""
        if layer not in self._layers:
            self._layers[layer] = [
                x.new_zeros(len(self.positions), x.shape[1], self._capacity, x.shape[3]) for x in like
            ]
        return self._layers[layer]

    def decoded(self, row: int, span: slice) -> Layers:
        return ((name, keys[row, :, span], values[row, :, span]) for name, (keys, values) in self._layers.items())

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        keys, values = (
            store.scatter_(2, self.positions[:, None, None].expand_as(new), new)[:, :, : self.width]
            for store, new in zip(self.of(layer), (key, value), strict=True)
        )
        age = self.positions - self._places[: self.width]
        visible = age >= 0 if window is None else (age >= 0) & (age < window)
        rows, heads, _, dim = query.shape
        grouped = query.reshape(rows, key.shape[1], -1, dim)  # the heads that share keys, as if they were tokens
        output = torch.nn.functional.scaled_dot_product_attention(
            grouped, keys, values, visible[:, None, None], scale=scale
        )
        return output.reshape(rows, 1, heads, -1)


@dataclass
class _Copying:
    """Runs packed prompts, and copies each one's keys and values to its rows."""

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
    def __init__(self, model: Model, decode: Decoder, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
        self._decode, self._prompts, self._sampling, self._device = decode, prompts, sampling, model.device
        self._last_position = max(map(len, prompts)) + sampling.max_tokens - 2  # the last token is never read
        self._capacity = -(-(self._last_position + 1) // 16) * 16  # attention kernels want whole vectors
        size = min(len(prompts), rows_that_fit(model, self._capacity))
        self._cache = StaticCache(size, self._capacity, self._device)
        self._input_ids = torch.zeros_like(self._cache.positions)
        self._shifts, self._vision_features = (
            torch.zeros_like(self._cache.positions),
            vision_features_of(model, sampling.image_batch),
        )
        self._logits = torch.empty(0)
        self._rows = torch.arange(size, device=self._device)
        self._suppressed = self._rows.new_tensor(sampling.suppress_tokens)
        self._waiting, self._running = deque(range(len(prompts))), dict[int, int]()  # a row, and its prompt's number
        self._found: list[tuple[list[int], list[float]]] = [([], []) for _ in prompts]
        self._steps: dict[int, Callable[[], None]] = {}  # by width
        self._guide = sampling.guide()
        self._replays = sampling.max_tokens > LOOK_EVERY and not is_sharded(model)

    def run(self) -> list[Completion]:
        try:
            while self._waiting or self._running:
                stop_if_asked()
                while self._waiting and len(self._running) < len(self._rows):
                    self._admit()
                self._take(*self._advance())
        finally:
            self._steps.clear()  # they refer to this batch, and would keep its cache until a garbage collection
        trimmed = [self._sampling.trim(ids) for ids, _ in self._found]
        return [Completion(ids, logprobs[: len(ids)]) for ids, (_, logprobs) in zip(trimmed, self._found, strict=True)]

    def _admit(self) -> None:
        """Give free rows to waiting prompts, as many as one prefill takes."""
        distinct: dict[tuple[int, ...], int] = {}
        admitted: dict[int, int] = {}  # a row, and its place in `distinct`
        for row in sorted(set(range(len(self._rows))) - self._running.keys())[: len(self._waiting)]:
            prompt = tuple(self._prompts[self._waiting[0]])
            if distinct and prompt not in distinct and sum(map(len, distinct)) + len(prompt) > PREFILL_TOKENS:
                break
            admitted[row], self._running[row] = distinct.setdefault(prompt, len(distinct)), self._waiting.popleft()
        packed, tensor = (
            Prefill(list(distinct), self._device, self._sampling.prefix_cache, self._vision_features),
            self._rows.new_tensor,
        )
        copies = [(row, *token) for row, place in admitted.items() for token in enumerate(packed.slots[place])]
        logits = packed.logits(self._decode, _Copying(packed, self._cache, *tensor(copies).T))
        self._shifts[list(admitted), 0] = packed.shifts[list(admitted.values())]
        if not len(self._logits):
            self._logits = logits.new_zeros(len(self._rows), logits.shape[1])
        self._logits[list(admitted)] = logits[list(admitted.values())]

    def _step(self, width: int) -> None:
        self._cache.width = width
        self._logits.copy_(self._decode(self._input_ids, self._cache.positions + self._shifts, self._cache, None))

    def _advance(self) -> tuple[list[list[int]], list[list[float]]]:
        """Draw each row's next few tokens, with no wait in between."""
        drawn_so_far = {row: len(self._found[number][0]) for row, number in self._running.items()}
        count = min(LOOK_EVERY, self._sampling.max_tokens - min(drawn_so_far.values()))
        lengths = [0] * len(self._rows)
        for row, number in self._running.items():
            lengths[row] = len(self._prompts[number]) + drawn_so_far[row]
        width = min(self._capacity, max(MIN_WIDTH, 1 << (max(lengths) + count - 1).bit_length()))
        starts, drawn = self._rows.new_tensor(lengths)[:, None], []
        forbidden = None
        if self._guide:
            written = [self._found[self._running[n]][0] if n in self._running else [] for n in range(len(lengths))]
            count, forbidden = 1, self._guide.forbidden(written, self._logits)  # it needs each token on the host
        for offset in range(count):
            drawn.append(draw(self._logits, self._rows, self._sampling, self._suppressed, forbidden))
            self._input_ids.copy_(drawn[-1][0][:, None])
            self._cache.positions.copy_((starts + offset).clamp(max=self._last_position))
            if width not in self._steps:
                step = partial(self._step, width)
                self._steps[width] = captured(step, self._device) if self._replays else step
            self._steps[width]()
        token_ids, logprobs = (torch.stack(column, 1).tolist() for column in zip(*drawn, strict=True))
        return token_ids, logprobs

    def _take(self, token_ids: list[list[int]], logprobs: list[list[float]]) -> None:
        sampling = self._sampling
        for row, number in list(self._running.items()):
            ids, values = self._found[number]
            ids += token_ids[row][: sampling.max_tokens - len(ids)]
            values += logprobs[row]
            has_ended = len(ids) == sampling.max_tokens or any(token in sampling.end_tokens for token in token_ids[row])
            if has_ended or (sampling.holds_stop and sampling.holds_stop(ids[-STOP_WINDOW - LOOK_EVERY :])):
                del self._running[row]
                if sampling.prefix_cache:
                    prompt = self._prompts[number]
                    read = sampling.trim(ids)[:-1][: self._last_position - len(prompt)]  # the last place is overwritten
                    layers = self._cache.decoded(row, slice(len(prompt), len(prompt) + len(read)))
                    sampling.prefix_cache.extend(prompt, read, layers, self._device)
        if sampling.watch:
            sampling.watch(sampling.trim(self._found[0][0]))
