"""Choose a round's rows in a seeded order. Random ones refill a round, or replace prompts that give no signal."""

import json
import math
import random
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from grpokit.data.problems import Problem

MAX_DRAWS = 20  # for one row of a round; after that the last one drawn is used, whatever its streak
Order = Callable[[int, int, int], Sequence[int]]  # maps (row count, seed, epoch) to that epoch's row indices


def shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def shuffled_as_trl(count: int, seed: int, epoch: int) -> list[int]:
    """Return the order of TRL's sampler, which draws the orders of all epochs from one generator."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epoch):
        torch.randperm(count, generator=generator)
    return torch.randperm(count, generator=generator).tolist()


def _key(problem: Problem) -> int:
    return zlib.crc32(json.dumps(problem["prompt"], default=str).encode())


@dataclass
class Selector:
    """A sampler of indices into `rows`.

    The indices depend only on the seed, the round and `streaks`, so all ranks agree on them.
    """

    rows: list[Problem]
    size: int  # the number of rows in a round
    seed: int
    order: Order | None  # None keeps the order of the data
    drops_last: bool = False  # whether an epoch leaves out a last, smaller round, as TRL does
    exploration: float = 1.0  # a prompt whose last n groups had no signal is tried with this chance to the power n
    excluded: Collection[int] = ()  # the rows that are set aside for validation
    streaks: dict[int, int] = field(default_factory=dict)  # that n, for each prompt
    skipped: int = 0  # the number of prompts that were skipped in the latest round
    _random: random.Random = field(default_factory=random.Random)
    _latest: tuple[int, Sequence[int]] = field(default=(-1, ()), init=False)  # an epoch, and its order

    @property
    def rounds_per_epoch(self) -> int:
        count = len(self.rows) - len(self.excluded)
        return count // self.size if self.drops_last else math.ceil(count / self.size)

    def order_of(self, epoch: int) -> Sequence[int]:
        """Return the indices of an epoch's rows, in their order."""
        if self._latest[0] != epoch:
            order = self.order(len(self.rows), self.seed, epoch) if self.order else range(len(self.rows))
            self._latest = epoch, [row for row in order if row not in self.excluded]
        return self._latest[1]

    def planned(self, number: int, stride: int = 1) -> list[int]:
        """Start a round, and return the indices of its rows. `stride` is the number of batches that a round lasts."""
        self._random.seed(f"{self.seed} {number * stride}")
        self.skipped = 0
        epoch, round_in_epoch = divmod(number, self.rounds_per_epoch)
        start = round_in_epoch * self.size
        return [self._or_another(row) for row in self.order_of(epoch)[start : start + self.size]]

    def draw(self, count: int) -> list[int]:
        return [self._or_another(self._any_row()) for _ in range(count)]

    def record(self, problem: Problem, has_signal: bool) -> None:
        if has_signal:
            self.streaks.pop(_key(problem), None)
        elif self.exploration < 1:
            self.streaks[_key(problem)] = self.streaks.get(_key(problem), 0) + 1

    def _any_row(self) -> int:
        row = self._random.randrange(len(self.rows))
        while row in self.excluded:
            row = self._random.randrange(len(self.rows))
        return row

    def _or_another(self, row: int) -> int:
        """Return the row, or a random one in its stead. The longer its streak with no signal, the likelier that is."""
        for _ in range(MAX_DRAWS):
            streak = self.streaks.get(_key(self.rows[row]), 0)
            if self._random.random() < self.exploration**streak:
                break
            self.skipped += 1
            row = self._any_row()
        return row
