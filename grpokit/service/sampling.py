"""Draw completions for the calls of one batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch

from grpokit.api.sampling_params import SamplingParams
from grpokit.engines.interface import Completion
from grpokit.errors import InputError
from grpokit.rollout.sampler import Sampler


@dataclass
class Sampled:
    """The completions that were sampled for one call."""

    completions: list[Completion]
    stopped: list[bool]  # whether each completion ended before max_tokens cut it off
    prompt_logprobs: list[float] | None = None


def draw(
    sampler: Sampler,
    params: SamplingParams,
    calls: list[tuple[list[int], int]],
    watch: Callable[[list[int]], None] | None = None,
    images: Sequence[str] = (),
) -> list[Sampled]:
    """Sample for `calls`, each of which is a prompt and a number of samples.

    A call with a seed must be the only one, so that its result can be repeated.
    """
    base = replace(sampler.sampling.greedy(), temperature=params.temperature, top_k=params.top_k, top_p=params.top_p)
    sampling = params.applied_to(base, sampler.codec)
    sampling = replace(sampling, image_batch=sampler.codec.image_batch(images))
    if watch:
        sampling = replace(sampling, watch=lambda ids: watch([token for token in ids if token not in base.end_tokens]))
    if params.seed is not None:
        torch.manual_seed(params.seed)
    else:
        torch.seed()
    completions = sampler.generate([prompt for prompt, count in calls for _ in range(count)], sampling)
    if any(math.isnan(value) for completion in completions for value in completion.logprobs or ()):
        raise InputError(
            "These weights give NaN, so they cannot be sampled. Go back to a checkpoint, with a lower rate."
        )
    holds_stop = sampling.holds_stop or (lambda _: False)

    def has_stopped(token_ids: list[int]) -> bool:
        return token_ids[-1] in sampling.end_tokens or holds_stop(token_ids)

    remaining = iter(completions)
    groups = [list(islice(remaining, count)) for _, count in calls]
    return [Sampled(group, [has_stopped(completion.token_ids) for completion in group]) for group in groups]
