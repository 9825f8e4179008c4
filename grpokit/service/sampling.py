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
    completions: list[Completion]
    stopped: list[bool]  # for each: whether it ended before max_tokens cut it off
    prompt_logprobs: list[float] | None = None


def draw(
    sampler: Sampler,
    params: SamplingParams,
    calls: list[tuple[list[int], int]],
    watch: Callable[[list[int]], None] | None = None,
    images: Sequence[str] = (),
) -> list[Sampled]:
    """Sample for `calls`, each a prompt and a number of samples. A call with a seed comes alone, so that it repeats."""
    drawn = replace(sampler.sampling.greedy(), temperature=params.temperature, top_k=params.top_k, top_p=params.top_p)
    sampling = replace(params.applied_to(drawn, sampler.codec), image_batch=sampler.codec.image_batch(images))
    if watch:
        sampling = replace(sampling, watch=lambda ids: watch([each for each in ids if each not in drawn.end_tokens]))
    torch.manual_seed(params.seed) if params.seed is not None else torch.seed()
    completions = sampler.generate([prompt for prompt, count in calls for _ in range(count)], sampling)
    if any(math.isnan(value) for done in completions for value in done.logprobs or ()):
        raise InputError(
            "These weights give NaN, so they cannot be sampled. Go back to a checkpoint, with a lower rate."
        )
    stream, holds_stop = iter(completions), sampling.holds_stop or (lambda _: False)
    groups = [list(islice(stream, count)) for _, count in calls]
    return [
        Sampled(group, [done.token_ids[-1] in sampling.end_tokens or holds_stop(done.token_ids) for done in group])
        for group in groups
    ]
