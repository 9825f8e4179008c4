"""Have the model answer held-out problems greedily, without paying for the whole of each endless loop."""

from collections.abc import Callable
from dataclasses import replace

from grpokit.console import world_size
from grpokit.data.problems import Problem
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Group
from grpokit.rollout.sampler import Sampler
from grpokit.timing import ProgressLines

FIRST_TRY = 256  # tokens
CPU_BATCH, GPU_BATCH = 512, 2048  # rows for each rank; a batch waits for its longest reply, so small ones are slow


def is_looping(tokens: list[int]) -> bool:
    """Say whether over half of the last hundred tokens go on as they have before, six at a time."""
    runs = [tuple(tokens[place : place + 6]) for place in range(len(tokens) - 5)]
    return len(set(runs[-100:]) - set(runs[:-100])) < len(runs[-100:]) / 2


def _answers(sampler: Sampler, rows: list[Problem], on_finished: Callable[[int], None]) -> list[Group]:
    """Return one rollout for each row. Only a reply that is not looping gets the whole limit."""
    sampling = replace(sampler.sampling.greedy(), holds_to_labels=True)
    if sampling.max_tokens <= FIRST_TRY or sampler.codec.thinks or sampler.keys.has_episodes:
        return collect(sampler, rows, 1, replace(sampling, on_finished=on_finished))
    groups = collect(sampler, rows, 1, replace(sampling, max_tokens=FIRST_TRY, on_finished=on_finished))
    tried = [group.rollouts[0] for group in groups]
    longer = [place for place, each in enumerate(tried) if each.cut_off and not is_looping(each.sampled_ids)]
    again = dict(zip(longer, collect(sampler, [rows[place] for place in longer], 1, sampling), strict=True))
    return [again.get(place, group) for place, group in enumerate(groups)]


def batch_size(sampler: Sampler) -> int:
    """Return the rows that are answered at once. Rounding depends on the batch, so every command takes the same."""
    return (CPU_BATCH if sampler.model.device.type == "cpu" else GPU_BATCH) * world_size()


def greedy_batch(sampler: Sampler, rows: list[Problem], progress: ProgressLines) -> list[Group]:
    """Return one rollout for each row of a batch, and count them."""
    done = progress.done
    groups = _answers(sampler, rows, lambda count: progress.advance(count * world_size()))
    progress.done = done + len(rows)
    return groups


def greedy_groups(sampler: Sampler, rows: list[Problem]) -> list[Group]:
    """Return one rollout for each row. Every rank calls this."""
    size = batch_size(sampler)
    with ProgressLines("Answering", len(rows)) as progress:
        batches = (rows[start : start + size] for start in range(0, len(rows), size))
        return [group for batch in batches for group in greedy_batch(sampler, batch, progress)]
