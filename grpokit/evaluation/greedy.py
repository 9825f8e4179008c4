"""Have the model answer held-out problems greedily, without paying for the whole of each endless loop."""

from dataclasses import replace

from grpokit.data.problems import Problem
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Group
from grpokit.rollout.sampler import Sampler

FIRST_TRY = 256  # tokens


def is_looping(tokens: list[int]) -> bool:
    """Say whether over half of the last hundred tokens go on as they have before, six at a time."""
    runs = [tuple(tokens[place : place + 6]) for place in range(len(tokens) - 5)]
    return len(set(runs[-100:]) - set(runs[:-100])) < len(runs[-100:]) / 2


def greedy_groups(sampler: Sampler, rows: list[Problem]) -> list[Group]:
    """Return one rollout for each row. Only a reply that is not looping gets the whole limit."""
    sampling = replace(sampler.sampling.greedy(), holds_to_labels=True)
    if sampling.max_tokens <= FIRST_TRY or sampler.codec.thinks or sampler.keys.has_episodes:
        return collect(sampler, rows, 1, sampling)
    groups = collect(sampler, rows, 1, replace(sampling, max_tokens=FIRST_TRY))
    tried = [group.rollouts[0] for group in groups]
    longer = [place for place, each in enumerate(tried) if each.cut_off and not is_looping(each.sampled_ids)]
    again = dict(zip(longer, collect(sampler, [rows[place] for place in longer], 1, sampling), strict=True))
    return [again.get(place, group) for place, group in enumerate(groups)]
