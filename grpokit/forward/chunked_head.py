"""Log-probabilities of chosen tokens, with memory that does not grow with tokens × vocabulary."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpokit.cpu.bfloat16 import product
from grpokit.types import Context

CHUNK_LOGITS = 1 << 23  # the most logits that are held at once
CPU_TILE_LOGITS = 1 << 20  # the same for the frozen head on a CPU, where so few stay in the cache
HEAD_TOKENS = 2048  # the most tokens in one call of the frozen head; with more, its tiles would be too narrow


class _FrozenHead(torch.autograd.Function):
    """The autograd function for log-probabilities and entropy under a head that is not trained.

    With a frozen head, a token's gradient is a fixed vector, times whatever the loss sends back. So the forward pass
    keeps that vector, and the backward pass needs no logits at all. The vocabulary is taken a tile at a time, with sums
    that are relative to the highest logit so far. That reads the head once for many tokens.
    """

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scale: float) -> Any:
        tile_logits = CPU_TILE_LOGITS if hidden.is_cpu else CHUNK_LOGITS
        size = 2 * max(1, tile_logits // max(1, 2 * len(hidden)))  # bfloat16s are multiplied in pairs
        # `top` is the highest logit so far, and `odds` is exp(logit - top). Over the vocabulary, `mass` sums the odds,
        # `moment` sums odds * (logit - top), and `expected` sums the head's rows weighted by their odds.
        chosen, logit_sum, mass, moment = hidden.new_zeros(4, len(hidden), 1, dtype=torch.float32)
        top = torch.full_like(mass, -1e30)
        expected = torch.zeros_like(hidden, dtype=torch.float32)
        for start in range(0, len(weight), size):
            tile = weight[start : start + size]
            tile_bias = None if bias is None else bias[start : start + size]
            indices = labels[:, None] - start
            logits = _logits(hidden, tile, tile_bias, scale, cap=None, temperature=1.0)
            chosen = logits.gather(1, indices.clamp(0, len(tile) - 1)).where(indices >= 0, chosen)
            logit_sum += logits.sum(-1, keepdim=True)
            old_top = top
            top = top.maximum(logits.amax(-1, keepdim=True))
            odds = logits.sub_(top).exp()
            decay = (old_top - top).exp()
            moment = (moment + mass * (old_top - top)) * decay + logits.mul_(odds).sum(-1, keepdim=True)
            mass = mass * decay + odds.sum(-1, keepdim=True)
            expected.mul_(decay).add_(product(odds, tile.T))
        ctx.save_for_backward(hidden, weight, bias, (weight[labels] - expected / mass) * scale)
        ctx.state = scale
        ctx.set_materialize_grads(False)

        logprobs = chosen - top - mass.log()
        entropy = mass.log() - moment / mass
        mean_logits = logit_sum / len(weight)
        is_top1 = chosen >= top
        return tuple(column[:, 0] for column in (logprobs, entropy, mean_logits, is_top1))

    @staticmethod
    def backward(ctx: Context, chosen_grad: Tensor | None, entropy_grad: Tensor | None, *unused: object) -> Any:
        hidden, weight, bias, direction = ctx.saved_tensors
        grad = torch.zeros_like(direction) if chosen_grad is None else chosen_grad[:, None] * direction
        if entropy_grad is not None:  # only with an entropy bonus
            size = _chunk_tokens(weight)
            chunks = zip(grad.split(size), hidden.split(size), entropy_grad.split(size), strict=True)
            for total, part, part_grad in chunks:
                with torch.enable_grad():
                    part = part.detach().requires_grad_()
                    entropy = _entropy(_logits(part, weight, bias, ctx.state, None, 1.0).log_softmax(-1))
                total += torch.autograd.grad(entropy, part, part_grad)[0]
        return grad.to(hidden.dtype), None, None, None, None


def _chunk_tokens(weight: Tensor) -> int:
    """Return the number of tokens whose logits fit in one chunk."""
    return max(1, CHUNK_LOGITS // len(weight))


def _logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, cap: float | None, temperature: float
) -> Tensor:
    logits = product(hidden, weight) if bias is None else product(hidden, weight) + bias
    if scale != 1:
        logits = logits * scale
    if cap is not None:
        logits = (logits / cap).tanh() * cap
    if temperature != 1:
        logits = logits / temperature
    return logits


def _entropy(logprobs: Tensor) -> Tensor:
    return -torch.linalg.vecdot(logprobs.exp(), logprobs)


@torch.no_grad()
def _details(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean logit, and whether the label is the likeliest token, for TRL's metrics."""
    return logits.mean(-1), logits.gather(1, labels[:, None])[:, 0] >= logits.amax(-1)


def _score(details: bool, labels: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    logits = _logits(*arguments)
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, labels[:, None])[:, 0]
    return chosen, _entropy(logprobs), *(_details(logits, labels) if details else ())


class ChunkedLogProbs:
    """A replacement for TRL's Triton kernel for log-probabilities, with the same signature."""

    @staticmethod
    def apply(
        hidden: Tensor,  # (tokens, width)
        weight: Tensor,  # (vocabulary, width)
        bias: Tensor | None,
        labels: Tensor,  # (tokens,)
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
    ) -> tuple[Tensor | None, ...]:
        unknown = set(outputs) - {"log_probs", "entropy", "mean_logits", "is_top1"}
        if unknown:
            raise NotImplementedError(f"Without Triton, {sorted(unknown)} cannot be computed.")
        details = "is_top1" in outputs or "mean_logits" in outputs

        needs_grad = torch.is_grad_enabled()
        trains_head = weight.requires_grad or (bias is not None and bias.requires_grad)
        tiled = needs_grad and softcap is None and not trains_head

        def score(hidden: Tensor, labels: Tensor) -> Any:
            if tiled:
                return _FrozenHead.apply(hidden, weight, bias, labels, logit_scale / temperature)
            arguments = (details, labels, hidden, weight, bias, logit_scale, softcap, temperature)
            return checkpoint(_score, *arguments, use_reentrant=False) if needs_grad else _score(*arguments)

        rows = HEAD_TOKENS if tiled else _chunk_tokens(weight)
        chunks = map(score, hidden.split(rows), labels.split(rows))
        chosen, entropy, *more = map(torch.cat, zip(*chunks, strict=True))
        return chosen, entropy, None, *(more if details else (None, None))
