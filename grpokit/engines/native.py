"""The native rollout engine, which prefills shared prompt tokens once and refills its batch as rows finish.

This file decodes on a CPU, where each row costs time. Identical sequences therefore share a row, and finished rows
are dropped. static_batch.py decodes on a GPU.
"""

import math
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

MAX_ROWS = 128  # in one wave
MAX_CACHED_TOKENS = 49_152  # in one wave, which therefore has fewer rows if sequences are long


class _Wave:
    """A batch of prompts that start decoding together, and so share a key-value cache."""

    def __init__(self, prompts: Sequence[Sequence[int]], sampling: Sampling, decode: Decoder, model: Model) -> None:
        device = model.device
        row_of_prompt: dict[tuple[int, ...], int] = {}
        rows = [row_of_prompt.setdefault(tuple(ids), len(row_of_prompt)) for ids in prompts]
        vision_features = vision_features_of(model, sampling.image_batch)
        packed = Prefill(list(row_of_prompt), device, sampling.prefix_cache, vision_features)
        self.cache = KeyValueCache(packed, len(prompts), sampling.max_tokens)
        self.logits = packed.logits(decode, self.cache)

        self._prompts = prompts
        self._sampling = sampling
        self._guide = sampling.guide()
        self._step = 0
        self._token_ids = torch.zeros(len(prompts), sampling.max_tokens, dtype=torch.long, device=device)
        self._logprobs = torch.zeros(len(prompts), sampling.max_tokens, device=device)
        self._end_tokens = torch.tensor(sampling.end_tokens, dtype=torch.long, device=device)
        self._suppressed = torch.tensor(sampling.suppress_tokens, dtype=torch.long, device=device)
        self._samples = torch.arange(len(prompts), device=device)  # the completions that are still running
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
        self._token_ids[self._samples, self._step] = tokens
        self._logprobs[self._samples, self._step] = logprobs

        live = (tokens[:, None] != self._end_tokens).all(-1)
        if holds_stop := self._sampling.holds_stop:
            window_start = max(0, self._step - STOP_WINDOW)
            recent = self._token_ids[self._samples, window_start : self._step + 1]
            live &= live.new_tensor([not holds_stop(ids) for ids in recent.tolist()])
        if prefix_cache := self._sampling.prefix_cache:
            ending = ~live | (self._step + 1 == self._sampling.max_tokens)
            for sample, row in zip(self._samples[ending].tolist(), self._rows[ending].tolist(), strict=True):
                cached_ids = self._token_ids[sample, : self._step].tolist()
                prefix_cache.extend(self._prompts[sample], cached_ids, self.cache.decoded(row), tokens.device)
        tokens = self._keep(live, tokens)
        self._step += 1

        if self._sampling.on_finished:
            is_last_step = self._step == self._sampling.max_tokens
            self._sampling.on_finished(len(live) if is_last_step else int((~live).sum()))
        if self._sampling.watch:
            self._sampling.watch(self._sampling.trim(self._token_ids[0, : self._step].tolist()))
        self.input_ids = tokens.new_empty(self.cache.rows).index_put_((self._rows,), tokens)[:, None]
        return self.cache.rows > 0 and self._step < self._sampling.max_tokens

    def _keep(self, live: Tensor, tokens: Tensor) -> Tensor:
        """Drop the samples that have finished, and return the new tokens of the others.

        Samples share a row of the cache for as long as they draw the same tokens.
        """
        self._samples = self._samples[live]
        rows = self._rows[live]
        tokens = tokens[live]
        histories = list(zip(rows.tolist(), tokens.tolist(), strict=True))
        distinct = list(dict.fromkeys(histories))
        new_rows = self.cache.branch([row for row, _ in distinct])
        row_of_history = dict(zip(distinct, new_rows, strict=True))
        self._rows = rows.new_tensor([row_of_history[history] for history in histories])
        return tokens

    def positions(self) -> Tensor:
        """Make room for each row's next token, and return its rotary position, shaped (rows, 1)."""
        shifts = self._shifts.new_empty(self.cache.rows).index_put_((self._rows,), self._shifts[self._samples])
        return self.cache.advance() + shifts[:, None]

    def completions(self) -> list[Completion]:
        trimmed = map(self._sampling.trim, self._token_ids.tolist())
        pairs = zip(trimmed, self._logprobs.tolist(), strict=True)
        return [Completion(ids, logprobs[: len(ids)]) for ids, logprobs in pairs]


def _wave_size(prompts: Sequence[Sequence[int]], max_tokens: int) -> int:
    """Return the number of prompts in a wave, so that waves fit the limits and are about equal in size."""
    longest = max(map(len, prompts)) + max_tokens
    max_rows = max(1, min(MAX_ROWS, MAX_CACHED_TOKENS // longest))
    wave_count = math.ceil(len(prompts) / max_rows)
    return math.ceil(len(prompts) / wave_count)


class NativeEngine:
    """The engine that samples from the training model itself: in waves on a CPU, and in a static batch on a GPU."""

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
            # The next wave joins once half the rows are free. At most two run at once, to bound the memory.
            if waiting and len(running) < 2 and sum(wave.cache.rows for wave in running.values()) <= size / 2:
                start = waiting.popleft()
                running[start] = _Wave(prompts[start : start + size], sampling, decode, self.model)
            ended = [start for start, wave in running.items() if not wave.sample()]
            for start in ended:
                finished[start] = running.pop(start).completions()
            if running:
                _advance(list(running.values()), decode)
        return [completion for start in sorted(finished) for completion in finished[start]]


def _advance(waves: list[_Wave], decode: Decoder) -> None:
    """Run the latest tokens of all the waves in one forward pass, and give each wave its next logits."""
    caches = [wave.cache for wave in waves]
    input_ids = torch.cat([wave.input_ids for wave in waves])
    positions = torch.cat([wave.positions() for wave in waves])
    logits = decode(input_ids, positions, JoinedCaches(caches) if len(caches) > 1 else caches[0], None)
    for wave, wave_logits in zip(waves, logits.split([cache.rows for cache in caches]), strict=True):
        wave.logits = wave_logits
