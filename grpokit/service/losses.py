"""The built-in losses. Each gives a value for each token; `new` is the model's log-probability of that token."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from grpokit.errors import InputError
from grpokit.service.registry import register_loss

AtLeast0 = Annotated[float, Field(ge=0)]
Weights = Tensor | float

# The losses that the Tinker SDK defines. `logprobs` are the sampler's log-probabilities.


@register_loss
def cross_entropy(new: Tensor, weights: Weights = 1.0) -> Tensor:
    return -new * weights


@register_loss
def importance_sampling(new: Tensor, logprobs: Tensor, advantages: Tensor, weights: Weights = 1.0) -> Tensor:
    return -(new - logprobs).exp() * advantages * weights


@register_loss
def ppo(
    new: Tensor,
    logprobs: Tensor,
    advantages: Tensor,
    weights: Weights = 1.0,
    *,
    clip_low_threshold: AtLeast0 = 0.8,
    clip_high_threshold: AtLeast0 = 1.2,
) -> Tensor:
    ratio = (new - logprobs).exp()
    clipped = ratio.clamp(clip_low_threshold, clip_high_threshold)
    return -torch.minimum(ratio * advantages, clipped * advantages) * weights


@register_loss
def cispo(
    new: Tensor,
    logprobs: Tensor,
    advantages: Tensor,
    weights: Weights = 1.0,
    *,
    clip_low_threshold: AtLeast0 = 0.0,
    clip_high_threshold: AtLeast0 = 4.0,
) -> Tensor:
    ratio = (new.detach() - logprobs).exp()
    return -ratio.clamp(clip_low_threshold, clip_high_threshold) * new * advantages * weights


@register_loss
def dro(new: Tensor, logprobs: Tensor, advantages: Tensor, weights: Weights = 1.0, *, beta: AtLeast0 = 0.05) -> Tensor:
    return (beta / 2 * (new - logprobs).square() - new * advantages) * weights


# The losses that grpokit adds.


@register_loss
def focal(new: Tensor, weights: Weights = 1.0, *, gamma: AtLeast0 = 2.0) -> Tensor:
    """Return a cross-entropy that cares less for the tokens that the model already gets right."""
    return -(-new.expm1()).clamp(min=1e-12).pow(gamma) * new * weights


@register_loss
def smooth_l1(new: Tensor, logprobs: Tensor, weights: Weights = 1.0, *, beta: AtLeast0 = 1.0) -> Tensor:
    """Draw the model's log-probabilities to the given ones, such as a teacher's."""
    return torch.nn.functional.smooth_l1_loss(new, logprobs, reduction="none", beta=beta) * weights


@register_loss
def contrastive(new: Tensor, weights: Weights = 1.0, *, temperature: Annotated[float, Field(gt=0)] = 1.0) -> Tensor:
    """Return InfoNCE. `target_tokens` is (tokens, candidates), with the right one first, and `weights` is (tokens,)."""
    if new.ndim != 2 or getattr(weights, "ndim", 1) != 1:
        raise InputError("contrastive needs target_tokens shaped (tokens, candidates), and weights shaped (tokens,).")
    return -(new / temperature).log_softmax(1)[:, 0] * weights
