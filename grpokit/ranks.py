"""Share work between the ranks."""

import math
from collections.abc import Callable
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

T = TypeVar("T")
R = TypeVar("R")


def rank_slice(items: list[T]) -> list[T]:
    """Return this rank's part. Every rank gets as many, which a vLLM server needs, so the last item may repeat."""
    ranks = PartialState()
    size = math.ceil(len(items) / ranks.num_processes)
    return (items + items[-1:] * ranks.num_processes)[ranks.process_index * size :][:size]


def map_over_ranks(work: Callable[[list[T]], list[R]], items: list[T]) -> list[R]:
    """Work on this rank's part of the items, and return the results of all. Every rank calls this with the same."""
    return gather_object(work(rank_slice(items)))[: len(items)] if items else []


def pad_to_longest_rank(items: list[T], filler: T) -> list[T]:
    """Add fillers until all ranks have as many items, and at least one, as each one may have to meet the others."""
    return items + [filler] * (max(1, *gather_object([len(items)])) - len(items))
