"""Log-probabilities of chosen tokens, with memory that does not grow with tokens × vocabulary."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpokit.cpu.bfloat16 import product
from grpokit.types import Context

CHUNK_LOGITS = 1 << 23  # held at once
CPU_TILE_LOGITS = 1 << 20  # held at once by the frozen head on a CPU, where they then stay in the cache
HEAD_TOKENS = 2048  # in one call of the frozen head; with more, its tiles would be too narrow


class _FrozenHead(torch.autograd.Function):
    """With a frozen head, a token's gradient is a fixed vector, times whatever the loss sends back.

    So the forward pass keeps that vector, and the backward pass needs no logits at all. The vocabulary is taken a tile
    at a time, with sums that are relative to the highest logit so far. That reads the head once for many tokens.
    """

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scale: float) -> Any:
        size = max(1, (CPU_TILE_LOGITS if hidden.is_cpu else CHUNK_LOGITS) // max(1, len(hidden)))
        chosen, logit_sum, mass, moment = hidden.new_zeros(4, len(hidden), 1, dtype=torch.float32)
        top, expected = torch.full_like(mass, -1e30), torch.zeros_like(hidden, dtype=torch.float32)
        for start in range(0, len(weight), size):
            tile, places = weight[start : start + size], labels[:, None] - start
            logits = _logits(hidden, tile, None if bias is None else bias[start : start + size], scale, None, 1.0)
            chosen = logits.gather(1, places.clamp(0, len(tile) - 1)).where(places >= 0, chosen)
            logit_sum += logits.sum(-1, keepdim=True)
            before, top = top, top.maximum(logits.amax(-1, keepdim=True))
            odds, decay = logits.sub_(top).exp(), (before - top).exp()
            moment = (moment + mass * (before - top)) * decay + logits.mul_(odds).sum(-1, keepdim=True)
            mass = mass * decay + odds.sum(-1, keepdim=True)
            expected.mul_(decay).add_(product(odds, tile.T))
        ctx.save_for_backward(hidden, weight, bias, (weight[labels] - expected / mass) * scale)
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        columns = chosen - top - mass.log(), mass.log() - moment / mass, logit_sum / len(weight), chosen >= top
        return tuple(column[:, 0] for column in columns)

    @staticmethod
    def backward(ctx: Context, chosen_grad: Tensor | None, entropy_grad: Tensor | None, *unused: object) -> Any:
        hidden, weight, bias, direction = ctx.saved_tensors
        grad = torch.zeros_like(direction) if chosen_grad is None else chosen_grad[:, None] * direction
        if entropy_grad is not None:  # only with an entropy bonus
            for total, part, sent in zip(*(x.split(_rows(weight)) for x in (grad, hidden, entropy_grad)), strict=True):
                with torch.enable_grad():
                    part = part.detach().requires_grad_()
                    entropy = _entropy(_logits(part, weight, bias, ctx.scale, None, 1.0).log_softmax(-1))
                total += torch.autograd.grad(entropy, part, sent)[0]
        return grad.to(hidden.dtype), None, None, None, None


def _rows(weight: Tensor) -> int:
    """Return the tokens of one chunk."""
    return max(1, CHUNK_LOGITS // len(weight))


def _logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, cap: float | None, temperature: float
) -> Tensor:
    logits = product(hidden, weight) if bias is None else product(hidden, weight) + bias
    logits = logits if scale == 1 else logits * scale
    logits = logits if cap is None else (logits / cap).tanh() * cap
    return logits if temperature == 1 else logits / temperature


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
    """Stands in for TRL's Triton kernel, with its signature."""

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
        if unknown := set(outputs) - {"log_probs", "entropy", "mean_logits", "is_top1"}:
            raise NotImplementedError(f"Without Triton, {sorted(unknown)} cannot be computed.")
        details = "is_top1" in outputs or "mean_logits" in outputs

        learns = torch.is_grad_enabled()
        tiled = learns and softcap is None and not (weight.requires_grad or (bias is not None and bias.requires_grad))

        def score(hidden: Tensor, labels: Tensor) -> Any:
            if tiled:
                return _FrozenHead.apply(hidden, weight, bias, labels, logit_scale / temperature)
            arguments = (details, labels, hidden, weight, bias, logit_scale, softcap, temperature)
            return checkpoint(_score, *arguments, use_reentrant=False) if learns else _score(*arguments)

        rows = HEAD_TOKENS if tiled else _rows(weight)
        chunks = map(score, hidden.split(rows), labels.split(rows))
        chosen, entropy, *more = map(torch.cat, zip(*chunks, strict=True))
        return chosen, entropy, None, *(more if details else (None, None))
