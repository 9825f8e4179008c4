"""Choose other prompts than the data loader's: to refill a batch, or to pass over those that teach nothing."""

import json
import random
import zlib

from grpokit.config.keys import SharedConfig
from grpokit.data.problems import Problem
from grpokit.types import Dataset

MAX_DRAWS = 20  # for one place in the batch; then the last one drawn is tried, whatever its record


def _key(problem: Problem) -> int:
    return zlib.crc32(json.dumps(problem["prompt"], default=str).encode())


class PromptSelector:
    """Its choices depend only on the seed, the step and `streaks`, so all ranks and a resumed run make the same."""

    def __init__(self, dataset: Dataset, config: SharedConfig) -> None:
        self.streaks: dict[int, int] = {}  # for each prompt, its latest groups in a row that had no signal
        self.skipped = 0  # in this rollout
        self._dataset, self._config = dataset, config
        self._random = random.Random(config.seed)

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
