"""The interface that every rollout engine offers."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from grpokit.engines.grammar import Grammar, GrammarMatcher
from grpokit.engines.prefix_cache import PrefixCache

if TYPE_CHECKING:  # an engine needs no config, so that it runs on a bare PyTorch image
    from grpokit.tokens.image_processor import ImageBatch

BLOCK_TOKENS = 128  # of the vocabulary, when a token is drawn
STOP_WINDOW = 96  # the latest tokens that are searched for a stop string


@dataclass(frozen=True)
class Sampling:
    """The settings for drawing completions. They alone decide, and the model's own defaults never apply."""

    max_tokens: int
    end_tokens: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    suppress_tokens: tuple[int, ...] = ()
    grammar: Grammar | None = None  # only the tokens that it allows are drawn
    holds_to_labels: bool = False  # whether the answer must be one of the sampler's labels, if it has any
    extra: dict[str, Any] = field(default_factory=dict)  # further options of `generate` or of vLLM
    # This is called with the tokens of a single prompt's completion as they grow. vLLM does not call it.
    watch: Callable[[list[int]], None] | None = None
    # On a CPU, this is called with the number of completions that have just ended.
    on_finished: Callable[[int], None] | None = None
    holds_stop: Callable[[list[int]], bool] | None = None  # whether tokens spell a stop string
    stop_texts: tuple[str, ...] = ()  # those strings, for an engine that can look for them itself
    image_batch: "ImageBatch | None" = None  # the images among the prompts' tokens
    prefix_cache: PrefixCache | None = None  # where the native engine keeps keys and values between calls

    def greedy(self) -> "Sampling":
        """Return the settings for evaluation."""
        return replace(self, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, extra={})

    @property
    def filters(self) -> bool:
        """Whether tokens are drawn from another distribution than the model's at this temperature."""
        truncates = self.top_k > 0 or self.top_p < 1 or self.min_p
        return bool(truncates or self.suppress_tokens or self.grammar or self.extra)

    def guide(self) -> GrammarMatcher | None:
        return GrammarMatcher(self.grammar, self.end_tokens) if self.grammar else None

    def trim(self, token_ids: list[int]) -> list[int]:
        """Cut after the first end token, or after the token that completes a stop string."""
        ends = (index + 1 for index, token in enumerate(token_ids) if token in self.end_tokens)
        ids = token_ids[: next(ends, len(token_ids))]
        holds_stop = self.holds_stop
        if not holds_stop:
            return ids
        last = bisect_left(range(len(ids)), True, key=lambda index: holds_stop(ids[: index + 1]))
        return ids[: last + 1]


@dataclass(frozen=True)
class Completion:
    """The tokens sampled for one prompt. They include the end token, unless the completion was cut off."""

    token_ids: list[int]
    logprobs: list[float] | None = None  # the model's at the sampling temperature, before any filter or penalty

    def first(self, count: int) -> "Completion":
        """Return the completion's first `count` tokens."""
        return Completion(self.token_ids[:count], self.logprobs and self.logprobs[:count])


def _in_blocks(x: Tensor, filler: float) -> Tensor:
    """Cut the vocabulary into blocks. To search the blocks and then one block is quicker than to search every token."""
    missing = -x.shape[1] % BLOCK_TOKENS
    return (torch.nn.functional.pad(x, (0, missing), value=filler) if missing else x).unflatten(1, (-1, BLOCK_TOKENS))


def _likeliest(scores: Tensor, rows: Tensor) -> Tensor:
    blocks = _in_blocks(scores, -torch.inf)
    chosen = blocks.amax(-1).argmax(-1)[rows]
    return chosen * BLOCK_TOKENS + blocks[rows, chosen].argmax(-1)


def _sampled(weights: Tensor, rows: Tensor) -> Tensor:
    """Invert the CDF, which needs one random number for each row. `multinomial` draws one for each token."""
    blocks = _in_blocks(weights, 0)
    ends = blocks.sum(-1).cumsum(-1)[rows]
    target = (1 - torch.rand_like(ends[:, -1:])) * ends[:, -1:]  # in (0, total]
    chosen = torch.searchsorted(ends, target).clamp_(max=ends.shape[1] - 1)
    target -= torch.nn.functional.pad(ends, (1, 0)).gather(1, chosen)
    within = blocks[rows, chosen[:, 0]].cumsum(-1)
    return (chosen * BLOCK_TOKENS + torch.searchsorted(within, target.minimum(within[:, -1:])))[:, 0]


def draw(
    logits: Tensor, rows: Tensor, sampling: Sampling, suppressed: Tensor, forbidden: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Pick one token from each of `logits[rows]`. Its log-probability is the model's, before any is filtered out."""
    scores: Any = logits.float() if sampling.temperature in (0, 1) else logits.float() / sampling.temperature
    unfiltered = scores
    probs = scores.softmax(-1)
    if len(suppressed):
        scores = scores.index_fill(1, suppressed, -torch.inf)
    if forbidden is not None:
        scores = scores.masked_fill(forbidden, -torch.inf)
    if sampling.temperature == 0:
        tokens = _likeliest(scores, rows)
    else:
        if sampling.top_k > 0:
            scores = TopKLogitsWarper(sampling.top_k)(None, scores)
        if sampling.top_p < 1:
            scores = TopPLogitsWarper(sampling.top_p)(None, scores)
        weights = probs if scores is unfiltered else scores.softmax(-1)
        if sampling.min_p > 0:
            weights = weights.where(weights >= sampling.min_p * weights.amax(-1, keepdim=True), 0)
        tokens = _sampled(weights, rows)
    # NaN logits give an index past the vocabulary. The gradient check will name the cause.
    tokens.clamp_(max=logits.shape[1] - 1)
    return tokens, probs[rows, tokens].clamp_(min=1e-37).log_()


class Engine(Protocol):
    """A rollout engine, which samples completions from the model that is being trained."""

    name: str

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        """Draw one completion for each prompt from the model's current weights. Repeat a prompt to get a group."""


@contextmanager
def inference(model: torch.nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and put the model back in its mode afterwards."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
