"""Choose the problems of a rollout: in TRL's order, or others, to refill a batch or to pass over dull ones."""

import json
import random
import zlib
from functools import lru_cache

import torch

from grpokit.config.keys import SharedConfig
from grpokit.data.problems import Problem
from grpokit.errors import InputError
from grpokit.types import Dataset, TrlConfig

MAX_DRAWS = 20  # for one place in the batch; then the last one drawn is tried, whatever its record


def _key(problem: Problem) -> int:
    return zlib.crc32(json.dumps(problem["prompt"], default=str).encode())


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    """That of TRL's sampler, which draws each epoch's from one generator."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epoch):
        torch.randperm(count, generator=generator)
    return torch.randperm(count, generator=generator).tolist()


class PromptSelector:
    """It gives rows of the data. They depend only on the seed, the step and `streaks`, so all ranks agree."""

    def __init__(self, dataset: Dataset, config: SharedConfig, args: TrlConfig) -> None:
        self.per_rollout = args.generation_batch_size // args.num_generations
        self.rollouts_per_epoch = len(dataset) // self.per_rollout  # as in TRL, a last, smaller one is left out
        if not self.rollouts_per_epoch:
            raise InputError(
                f"One rollout takes {self.per_rollout} prompts, and the data has {len(dataset)}. "
                "Add problems, or lower per_device_train_batch_size or gradient_accumulation_steps."
            )
        self.skipped = 0  # in this rollout
        self.streaks: dict[int, int] = {}  # for each prompt, its latest groups in a row that had no signal
        self._dataset, self._seed, self._keys, self._args = dataset, config.seed, config.recipe_keys, args
        self._random = random.Random(config.seed)

    def planned(self, rollout: int) -> list[int]:
        """Start a rollout: the next rows in TRL's order, each of which is replaced if it is skipped."""
        args, count = self._args, len(self._dataset)
        self._random.seed(f"{self._seed} {rollout * args.steps_per_generation * args.num_iterations}")
        self.skipped = 0
        epoch, place = divmod(rollout, self.rollouts_per_epoch)
        order = _order(count, args.seed, epoch) if args.shuffle_dataset else range(count)
        return [self._or_another(row) for row in order[place * self.per_rollout : (place + 1) * self.per_rollout]]

    def draw(self, count: int) -> list[int]:
        return [self._or_another(self._random.randrange(len(self._dataset))) for _ in range(count)]

    def record(self, problem: Problem, has_signal: bool) -> None:
        if has_signal:
            self.streaks.pop(_key(problem), None)
        elif self._keys.skip_prompts:
            self.streaks[_key(problem)] = self.streaks.get(_key(problem), 0) + 1

    def _or_another(self, row: int) -> int:
        for _ in range(MAX_DRAWS):
            streak = self.streaks.get(_key(self._dataset[row]), 0)
            if self._random.random() < self._keys.skip_prompts_exploration**streak:
                break
            self.skipped += 1
            row = self._random.randrange(len(self._dataset))
        return row
