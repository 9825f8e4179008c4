"""Have the model answer ordinary prompts briefly, with no tools and nothing else of its task."""

from dataclasses import replace

from grpokit.config.recipe_keys import EpisodeKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.data.problems import Problem
from grpokit.models.source import sequence_limit
from grpokit.rollout.episodes import collect_with_progress
from grpokit.rollout.groups import Group
from grpokit.rollout.sampler import Sampler


def ordinary_replies(sampler: Sampler, rows: list[Problem], tokens: int, config: SharedConfig) -> list[Group]:
    """Return a greedy reply of at most so many tokens to each prompt that fits. Every rank calls this."""
    codec = sampler.codec.offering([])
    codec.toolbox = None
    limit = sequence_limit(config, sampler.model.config)
    tokens = min(tokens, limit // 2)
    lengths = codec.lengths([row["prompt"] for row in rows])
    fitting = [row for row, length in zip(rows, lengths, strict=True) if length + tokens <= limit]
    plain = replace(sampler, codec=codec, keys=EpisodeKeys.model_construct(), agent=None)
    sampling = replace(sampler.sampling.greedy(), max_tokens=tokens)
    return collect_with_progress("Asking ordinary questions", plain, fitting, 1, sampling)
