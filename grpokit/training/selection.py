"""Choose the problems of a rollout: in TRL's order, or others, to refill a batch or to pass over dull ones."""

import json
import random
import zlib
from functools import lru_cache
from typing import Any

import torch

from grpokit.config.keys import SharedConfig
from grpokit.data.mixing import SOURCE
from grpokit.data.problems import Problem
from grpokit.errors import InputError
from grpokit.rollout.groups import Group
from grpokit.types import Dataset, TrlConfig

LEAST_CHANCE = 0.1  # of a prompt with a low priority, so that it comes back when the model can learn from it
SOURCE_RATE, PROMPT_RATE = 0.3, 0.5  # the weight of the latest group in each running mean of priorities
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
    """It gives rows of the data. They depend only on the seed, the step and `state`, so all ranks choose the same."""

    def __init__(self, dataset: Dataset, config: SharedConfig, args: TrlConfig) -> None:
        self.per_rollout = args.generation_batch_size // args.num_generations
        self.rollouts_per_epoch = len(dataset) // self.per_rollout  # as in TRL, a last, smaller one is left out
        if not self.rollouts_per_epoch:
            raise InputError(
                f"One rollout takes {self.per_rollout} prompts, and the data has {len(dataset)}. "
                "Add problems, or lower per_device_train_batch_size or gradient_accumulation_steps."
            )
        self.skipped = 0  # in this rollout
        self._streaks: dict[int, int] = {}  # for each prompt, its latest groups in a row that had no signal
        self._by_prompt: dict[int, float] = {}  # running means of priorities
        self._by_source: dict[str, float] = {}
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

    def record(self, group: Group, priority: float) -> None:
        key, source = _key(group.problem), str(group.problem.get(SOURCE))
        if group.has_signal:
            self._streaks.pop(key, None)
        elif self._keys.skip_prompts:
            self._streaks[key] = self._streaks.get(key, 0) + 1
        if self._keys.prioritize_prompts:  # a source starts level with the best, and a prompt with its source
            of_source = self._by_source.get(source, max([priority, *self._by_source.values()]))
            own = self._by_prompt.get(key, of_source)
            self._by_prompt[key] = own + PROMPT_RATE * (priority - own)
            self._by_source[source] = of_source + SOURCE_RATE * (priority - of_source)

    def state(self) -> dict[str, Any]:
        return {"streaks": dict(self._streaks), "priorities": [dict(self._by_prompt), dict(self._by_source)]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._streaks, (self._by_prompt, self._by_source) = state["streaks"], state.get("priorities", [{}, {}])

    def _chance(self, problem: Problem) -> float:
        """That it is taken when it comes up."""
        chance = self._keys.skip_prompts_exploration ** self._streaks.get(key := _key(problem), 0)
        if best := max(self._by_source.values(), default=0):
            of_source = self._by_source.get(str(problem.get(SOURCE)), best)
            chance *= max(LEAST_CHANCE, min(of_source, self._by_prompt.get(key, best)) / best)
        return chance

    def _or_another(self, row: int) -> int:
        for _ in range(MAX_DRAWS):
            if self._random.random() < self._chance(self._dataset[row]):
                break
            self.skipped += 1
            row = self._random.randrange(len(self._dataset))
        return row
