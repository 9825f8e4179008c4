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
# Rows for each rank. A batch waits for its longest reply, so small ones are slow.
CPU_BATCH = 512
GPU_BATCH = 2048


def is_looping(tokens: list[int]) -> bool:
    """Say whether over half of the last hundred 6-grams of tokens are repeats."""
    ngrams = [tuple(tokens[index : index + 6]) for index in range(len(tokens) - 5)]
    recent = ngrams[-100:]
    new = set(recent) - set(ngrams[:-100])
    return len(new) < len(recent) / 2


def _answers(sampler: Sampler, rows: list[Problem], on_finished: Callable[[int], None]) -> list[Group]:
    """Return one rollout for each row. Only a reply that is not looping gets the whole limit."""
    sampling = replace(sampler.sampling.greedy(), holds_to_labels=True)
    if sampling.max_tokens <= FIRST_TRY or sampler.codec.thinks or sampler.keys.has_episodes:
        return collect(sampler, rows, 1, replace(sampling, on_finished=on_finished))
    groups = collect(sampler, rows, 1, replace(sampling, max_tokens=FIRST_TRY, on_finished=on_finished))
    tried = [group.rollouts[0] for group in groups]
    unfinished = [
        index for index, rollout in enumerate(tried) if rollout.cut_off and not is_looping(rollout.sampled_ids)
    ]
    retried_groups = collect(sampler, [rows[index] for index in unfinished], 1, sampling)
    retried = dict(zip(unfinished, retried_groups, strict=True))
    return [retried.get(index, group) for index, group in enumerate(groups)]


def batch_size(sampler: Sampler) -> int:
    """Return how many rows are answered at once. Rounding depends on the batch, so every command uses this size."""
    return (CPU_BATCH if sampler.model.device.type == "cpu" else GPU_BATCH) * world_size()


def greedy_batch(sampler: Sampler, rows: list[Problem], progress: ProgressLines) -> list[Group]:
    """Return one rollout for each row of a batch, and add the rows to `progress`."""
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
