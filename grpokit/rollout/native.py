"""Our own rollout engine. It drives the model's `forward`, so it holds no copy of an architecture."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from grpokit.models.linear import merged_layers
from grpokit.models.packing import PackedRow, layout_attention
from grpokit.rollout.cache import Cache
from grpokit.rollout.engine import Completion, Sampling, inference

MAX_ROWS = 128  # decoded together
MAX_CACHED_TOKENS = 65_536  # for long sequences, fewer rows
SYNC_EVERY = {"cpu": 1, "cuda": 16}  # tokens between looks for finished rows; each makes the host wait for a GPU


def draw(logits: Tensor, rows: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Pick one token from each of `logits[rows]`. Its log-probability is the model's, before any is filtered out."""
    logprobs = (logits.float() / (sampling.temperature or 1.0)).log_softmax(-1)
    scores: Any = logprobs
    if sampling.suppress_tokens:
        scores = scores.index_fill(1, rows.new_tensor(sampling.suppress_tokens), -torch.inf)
    if sampling.temperature == 0:
        tokens = scores.argmax(-1, keepdim=True)[rows]
    else:
        if sampling.top_k > 0:
            scores = TopKLogitsWarper(sampling.top_k)(None, scores)
        if sampling.top_p < 1:
            scores = TopPLogitsWarper(sampling.top_p)(None, scores)
        probs = scores.softmax(-1)
        if sampling.min_p > 0:
            probs.masked_fill_(probs < sampling.min_p * probs.amax(-1, keepdim=True), 0)
        # Inverse CDF needs one random number a row, where `multinomial` draws one a token.
        cumulative = probs.cumsum_(-1)[rows]
        total = cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, (1 - torch.rand_like(total)) * total)  # in (0, total]
    return tokens, logprobs[rows[:, None], tokens]


def _waves(prompts: Sequence[Sequence[int]], max_tokens: int) -> Iterator[Sequence[Sequence[int]]]:
    """Split the prompts into batches of about equal size that fit the limits."""
    rows = max(1, min(MAX_ROWS, MAX_CACHED_TOKENS // (max(map(len, prompts)) + max_tokens)))
    count = -(-len(prompts) // rows)
    size = -(-len(prompts) // count)
    return (prompts[start : start + size] for start in range(0, len(prompts), size))


class NativeEngine:
    name = "native"

    def __init__(self, model: Any) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        with inference(self.model), merged_layers(self.model), layout_attention(self.model):
            return [done for wave in _waves(prompts, sampling.max_tokens) for done in self._decode(wave, sampling)]

    def _decode(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        device = self.model.device
        sync_every = SYNC_EVERY[device.type]
        row_of_prompt: dict[tuple[int, ...], int] = {}
        rows = torch.tensor(
            [row_of_prompt.setdefault(tuple(ids), len(row_of_prompt)) for ids in prompts], device=device
        )
        packed = PackedRow(list(row_of_prompt), device)
        cache = Cache(packed, len(prompts), sampling.max_tokens)

        def forward(input_ids: Tensor, position_ids: Tensor, keep: Tensor | int = 0) -> Tensor:
            arguments = {"input_ids": input_ids, "position_ids": position_ids, "logits_to_keep": keep}
            return self.model(**arguments, use_cache=False, grpokit_layout=cache).logits.flatten(0, 1)

        last_slots = torch.tensor([slots[-1] for slots in packed.slots], device=device)
        logits = forward(packed.input_ids, packed.position_ids, last_slots)

        token_ids = torch.zeros(len(prompts), sampling.max_tokens, dtype=torch.long, device=device)
        logprobs = torch.zeros(len(prompts), sampling.max_tokens, device=device)
        end_tokens = torch.tensor(sampling.end_tokens, dtype=torch.long, device=device)
        samples = torch.arange(len(prompts), device=device)  # those still running; `rows` holds each one's cache row
        live = torch.ones_like(samples, dtype=torch.bool)
        for step in range(sampling.max_tokens):
            tokens, token_logprobs = draw(logits, rows, sampling)
            token_ids[samples, step], logprobs[samples, step] = tokens[:, 0], token_logprobs[:, 0]
            live &= (tokens != end_tokens).all(-1)
            if step % sync_every == 0:
                samples, rows, tokens, live = samples[live], rows[live], tokens[live], live[live]
                # Samples share a row for as long as they agree, which takes a look at every token.
                histories = list(
                    zip(rows.tolist(), (tokens[:, 0] if sync_every == 1 else samples).tolist(), strict=True)
                )
                distinct = list(dict.fromkeys(histories))
                places = dict(zip(distinct, cache.branch([row for row, _ in distinct]), strict=True))
                rows = rows.new_tensor([places[history] for history in histories])
            if not distinct or step + 1 == sampling.max_tokens:
                break
            logits = forward(tokens.new_empty(len(distinct), 1).index_put_((rows,), tokens), cache.advance())

        trimmed = map(sampling.trim, token_ids.tolist())
        return [Completion(ids, row[: len(ids)]) for ids, row in zip(trimmed, logprobs.tolist(), strict=True)]
