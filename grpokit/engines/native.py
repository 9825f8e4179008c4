"""Our own rollout engine: one prefill for what prompts share, and a batch that refills as rows finish.

This file decodes on a CPU, where each row costs time, so rows are shared and dropped. static.py decodes on a GPU.
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from grpokit.engines.decoder import Decoder, decoder
from grpokit.engines.interface import STOP_WINDOW, Completion, Sampling, draw, inference
from grpokit.engines.kv_cache import JoinedCaches, KeyValueCache
from grpokit.engines.prefix_cache import Prefill
from grpokit.engines.static_batch import StaticBatch
from grpokit.forward.vision_features import vision_features_of
from grpokit.signals import stop_if_asked
from grpokit.types import Model
from grpokit.upstream.model_parts import base_of

MAX_ROWS = 128  # of one wave
MAX_CACHED_TOKENS = 49_152  # of one wave: for long sequences, fewer rows


class _Wave:
    """Prompts that start together, and so share a cache."""

    def __init__(self, prompts: Sequence[Sequence[int]], sampling: Sampling, decode: Decoder, model: Model) -> None:
        device = model.device
        row_of_prompt: dict[tuple[int, ...], int] = {}
        rows = [row_of_prompt.setdefault(tuple(ids), len(row_of_prompt)) for ids in prompts]
        packed = Prefill(
            list(row_of_prompt), device, sampling.prefix_cache, vision_features_of(model, sampling.image_batch)
        )
        self.cache = KeyValueCache(packed, len(prompts), sampling.max_tokens)
        self.logits = packed.logits(decode, self.cache)

        self._prompts, self._sampling, self._guide, self._step = prompts, sampling, sampling.guide(), 0
        self._token_ids = torch.zeros(len(prompts), sampling.max_tokens, dtype=torch.long, device=device)
        self._logprobs = torch.zeros(len(prompts), sampling.max_tokens, device=device)
        self._end_tokens = torch.tensor(sampling.end_tokens, dtype=torch.long, device=device)
        self._suppressed = torch.tensor(sampling.suppress_tokens, dtype=torch.long, device=device)
        self._samples = torch.arange(len(prompts), device=device)  # those still running
        self._rows = torch.tensor(rows, device=device)  # each one's row in the cache
        self._shifts = packed.shifts[self._rows]

    def _forbidden(self) -> Tensor | None:
        if not self._guide:
            return None
        written = self._token_ids.new_zeros(len(self.logits), self._step)
        written[self._rows] = self._token_ids[self._samples, : self._step]
        return self._guide.forbidden(written.tolist(), self.logits)

    def sample(self) -> bool:
        """Draw the next tokens from `logits` into `input_ids`, and return whether any row goes on."""
        tokens, logprobs = draw(self.logits, self._rows, self._sampling, self._suppressed, self._forbidden())
        self._token_ids[self._samples, self._step], self._logprobs[self._samples, self._step] = tokens, logprobs
        live = (tokens[:, None] != self._end_tokens).all(-1)
        if stops := self._sampling.holds_stop:
            recent = self._token_ids[self._samples, max(0, self._step - STOP_WINDOW) : self._step + 1]
            live &= live.new_tensor([not stops(ids) for ids in recent.tolist()])
        if prefix_cache := self._sampling.prefix_cache:
            ending = ~live | (self._step + 1 == self._sampling.max_tokens)
            for sample, row in zip(self._samples[ending].tolist(), self._rows[ending].tolist(), strict=True):
                read = self._token_ids[sample, : self._step].tolist()
                prefix_cache.extend(self._prompts[sample], read, self.cache.decoded(row), tokens.device)
        tokens = self._keep(live, tokens)
        self._step += 1
        if self._sampling.on_finished:
            self._sampling.on_finished(len(live) if self._step == self._sampling.max_tokens else int((~live).sum()))
        if self._sampling.watch:
            self._sampling.watch(self._sampling.trim(self._token_ids[0, : self._step].tolist()))
        self.input_ids = tokens.new_empty(self.cache.rows).index_put_((self._rows,), tokens)[:, None]
        return self.cache.rows > 0 and self._step < self._sampling.max_tokens

    def _keep(self, live: Tensor, tokens: Tensor) -> Tensor:
        self._samples, rows, tokens = self._samples[live], self._rows[live], tokens[live]
        histories = list(zip(rows.tolist(), tokens.tolist(), strict=True))  # samples share a row while they agree
        distinct = list(dict.fromkeys(histories))
        places = dict(zip(distinct, self.cache.branch([row for row, _ in distinct]), strict=True))
        self._rows = rows.new_tensor([places[history] for history in histories])
        return tokens

    def positions(self) -> Tensor:
        """Make room for each row's next token, and return its rotary position, shaped (rows, 1)."""
        shifts = self._shifts.new_empty(self.cache.rows).index_put_((self._rows,), self._shifts[self._samples])
        return self.cache.advance() + shifts[:, None]

    def completions(self) -> list[Completion]:
        trimmed = map(self._sampling.trim, self._token_ids.tolist())
        return [Completion(ids, row[: len(ids)]) for ids, row in zip(trimmed, self._logprobs.tolist(), strict=True)]


def _wave_size(prompts: Sequence[Sequence[int]], max_tokens: int) -> int:
    """Return the size of about equal waves that fit the limits."""
    rows = max(1, min(MAX_ROWS, MAX_CACHED_TOKENS // (max(map(len, prompts)) + max_tokens)))
    return -(-len(prompts) // -(-len(prompts) // rows))


class NativeEngine:
    name = "native"

    def __init__(self, model: Model, static: bool | None = None) -> None:
        self.model = base_of(model)
        self._is_static = self.model.device.type != "cpu" if static is None else static

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        with inference(self.model), decoder(self.model, sampling.prefix_cache) as decode:
            if self._is_static:
                return StaticBatch(self.model, decode, prompts, sampling).run()
            return self._in_waves(decode, prompts, sampling)

    def _in_waves(self, decode: Decoder, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        size = _wave_size(prompts, sampling.max_tokens)
        waiting = deque(range(0, len(prompts), size))
        running: dict[int, _Wave] = {}  # by the index of its first prompt
        finished: dict[int, list[Completion]] = {}
        while waiting or running:
            stop_if_asked()
            # The next wave joins once half the rows are free. Two caches at most bound the memory.
            if waiting and len(running) < 2 and sum(wave.cache.rows for wave in running.values()) <= size / 2:
                start = waiting.popleft()
                running[start] = _Wave(prompts[start : start + size], sampling, decode, self.model)
            for start in [start for start, wave in running.items() if not wave.sample()]:
                finished[start] = running.pop(start).completions()
            if running:
                _advance(list(running.values()), decode)
        return [completion for start in sorted(finished) for completion in finished[start]]


def _advance(waves: list[_Wave], decode: Decoder) -> None:
    caches = [wave.cache for wave in waves]
    input_ids, positions = torch.cat([wave.input_ids for wave in waves]), torch.cat([w.positions() for w in waves])
    logits = decode(input_ids, positions, JoinedCaches(caches) if len(caches) > 1 else caches[0], None)
    for wave, own in zip(waves, logits.split([cache.rows for cache in caches]), strict=True):
        wave.logits = own
