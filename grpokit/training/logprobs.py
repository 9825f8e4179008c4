"""Log-probabilities of chosen tokens, with memory that does not grow with tokens × vocabulary."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 1 << 23  # held at once


class _FrozenHead(torch.autograd.Function):
    """With a frozen head, a token's gradient is a fixed vector, times whatever the loss sends back.

    So the forward pass keeps that vector, and the backward pass needs no logits at all.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scale: float, details: bool
    ) -> Any:
        logits = _logits(hidden, weight, bias, scale, None, 1.0)
        logprobs = logits.log_softmax(-1)
        chosen = logprobs.gather(1, labels[:, None])[:, 0]
        probs = logprobs.exp()
        entropy = -torch.einsum("tv,tv->t", probs, logprobs)
        ctx.save_for_backward(hidden, weight, bias, (weight[labels] - probs.to(weight.dtype) @ weight) * scale)
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        return chosen, entropy, *(_details(logits, labels) if details else ())

    @staticmethod
    def backward(ctx: Any, chosen_grad: Tensor | None, entropy_grad: Tensor | None, *unused: Any) -> Any:
        hidden, weight, bias, direction = ctx.saved_tensors
        grad = torch.zeros_like(direction) if chosen_grad is None else chosen_grad[:, None] * direction
        if entropy_grad is not None:  # only with an entropy bonus
            with torch.enable_grad():
                hidden = hidden.detach().requires_grad_()
                entropy = _entropy(_logits(hidden, weight, bias, ctx.scale, None, 1.0).log_softmax(-1))
            grad = grad + torch.autograd.grad(entropy, hidden, entropy_grad)[0]
        return grad.to(hidden.dtype), None, None, None, None, None


def _logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, cap: float | None, temperature: float
) -> Tensor:
    logits = torch.nn.functional.linear(hidden.to(weight.dtype), weight, bias).float()
    logits = logits if scale == 1 else logits * scale
    logits = logits if cap is None else (logits / cap).tanh() * cap
    return logits if temperature == 1 else logits / temperature


def _entropy(logprobs: Tensor) -> Tensor:
    return -torch.linalg.vecdot(logprobs.exp(), logprobs)


@torch.no_grad()
def _details(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For TRL's metrics: the mean logit, and whether the label is the likeliest token."""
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

        def score(hidden: Tensor, labels: Tensor) -> Any:
            arguments = (details, labels, hidden, weight, bias, logit_scale, softcap, temperature)
            if not torch.is_grad_enabled():
                return _score(*arguments)
            if softcap is None and not weight.requires_grad and not (bias is not None and bias.requires_grad):
                return _FrozenHead.apply(hidden, weight, bias, labels, logit_scale / temperature, details)
            return checkpoint(_score, *arguments, use_reentrant=False)

        rows = max(1, CHUNK_LOGITS // len(weight))
        chunks = map(score, hidden.split(rows), labels.split(rows))
        chosen, entropy, *more = map(torch.cat, zip(*chunks, strict=True))
        return chosen, entropy, None, *(more or (None, None))
