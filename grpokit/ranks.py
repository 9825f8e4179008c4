"""Share work between the ranks."""

import math
from collections.abc import Callable
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

T = TypeVar("T")
R = TypeVar("R")


def rank_slice(items: list[T]) -> list[T]:
    """Return this rank's share of the items.

    A vLLM server needs the same number from every rank, so the last item may be repeated.
    """
    ranks = PartialState()
    size = math.ceil(len(items) / ranks.num_processes)
    padded = items + items[-1:] * ranks.num_processes
    start = ranks.process_index * size
    return padded[start : start + size]


def map_over_ranks(work: Callable[[list[T]], list[R]], items: list[T]) -> list[R]:
    """Work on this rank's share of the items, and return the results for all of them.

    Every rank calls this with the same items.
    """
    if not items:
        return []
    local_results = work(rank_slice(items))
    return gather_object(local_results)[: len(items)]


def pad_to_longest_rank(items: list[T], filler: T) -> list[T]:
    """Add fillers until all ranks have the same number of items, and at least one.

    The work on an item may include a collective call, in which every rank must take part.
    """
    longest = max(1, *gather_object([len(items)]))
    return items + [filler] * (longest - len(items))
