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
    """Its choices depend only on the seed, the step and `streaks`, so all ranks and a resumed run make the same."""

    def __init__(self, dataset: Dataset, config: SharedConfig, args: TrlConfig) -> None:
        self.per_rollout = args.generation_batch_size // args.num_generations
        self.rollouts_per_epoch = len(dataset) // self.per_rollout  # as in TRL, a last, smaller one is left out
        if not self.rollouts_per_epoch:
            raise InputError(
                f"One rollout takes {self.per_rollout} prompts, and the data has {len(dataset)}. "
                "Add problems, or lower per_device_train_batch_size or gradient_accumulation_steps."
            )
        self.streaks: dict[int, int] = {}  # for each prompt, its latest groups in a row that had no signal
        self.skipped = 0  # in this rollout
        self._dataset, self._config, self._args = dataset, config, args
        self._random = random.Random(config.seed)

    def planned(self, rollout: int) -> list[Problem]:
        epoch, place = divmod(rollout, self.rollouts_per_epoch)
        count = len(self._dataset)
        order = _order(count, self._args.seed, epoch) if self._args.shuffle_dataset else range(count)
        return [self._dataset[row] for row in order[place * self.per_rollout : (place + 1) * self.per_rollout]]

    def screen(self, problems: list[Problem], step: int) -> list[Problem]:
        """Start a rollout: keep each problem, or replace it if it is skipped."""
        self._random.seed(f"{self._config.seed} {step}")
        self.skipped = 0
        return [self._or_another(problem) for problem in problems]

    def draw(self, count: int) -> list[Problem]:
        return [self._or_another(self._any()) for _ in range(count)]

    def record(self, problem: Problem, has_signal: bool) -> None:
        if has_signal:
            self.streaks.pop(_key(problem), None)
        elif self._config.recipe_keys.skip_prompts:
            self.streaks[_key(problem)] = self.streaks.get(_key(problem), 0) + 1

    def _any(self) -> Problem:
        return self._dataset[self._random.randrange(len(self._dataset))]

    def _or_another(self, problem: Problem) -> Problem:
        for _ in range(MAX_DRAWS):
            if self._random.random() < self._config.recipe_keys.skip_prompts_exploration ** self.streaks.get(
                _key(problem), 0
            ):
                break
            self.skipped += 1
            problem = self._any()
        return problem
