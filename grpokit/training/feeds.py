"""Where a step's examples come from: a file's rows, a stream of text, or rounds of rollouts.

A feed gives every rank the same examples, and they depend only on the seed, the step and its `state`.
"""

import math
import random
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from grpokit.data.documents import Documents
from grpokit.data.examples import Example, learnt_tokens, text_examples
from grpokit.data.problems import Problem
from grpokit.models.source import sequence_limit
from grpokit.rollout.groups import Group, rollouts_of
from grpokit.training.base import RecipeTrainer
from grpokit.training.metrics import answer_metrics, logged_samples, rollout_metrics


@lru_cache(maxsize=1)
def _order(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


class Feed:
    steps_per_epoch: int

    def __init__(self, trainer: RecipeTrainer) -> None:
        self._trainer, self._config = trainer, trainer.run_config
        self.state: dict[str, Any] = {}  # replaced, never changed: the trainer keeps the one from before a step

    def examples(self, step: int) -> list[Example]:
        raise NotImplementedError

    def _batch(self, rows: list[Problem], size: int, number: int) -> list[Problem]:
        """Each epoch has an order of its own, and its last batch may be smaller."""
        epoch, place = divmod(number, math.ceil(len(rows) / size))
        shuffles = self._config.trl_options.get("shuffle_dataset", True)
        order = _order(len(rows), f"{self._config.seed} {epoch}") if shuffles else range(len(rows))
        return [rows[row] for row in order[place * size : (place + 1) * size]]


class RowFeed(Feed):
    def __init__(
        self, trainer: RecipeTrainer, rows: list[Problem], convert: Callable[[list[Problem]], list[Example]]
    ) -> None:
        super().__init__(trainer)
        self._rows, self._convert = rows, convert
        self.steps_per_epoch = math.ceil(len(rows) / self._config.rows_per_step)

    def examples(self, step: int) -> list[Example]:
        return self._convert(self._batch(self._rows, self._config.rows_per_step, step))


class TextFeed(Feed):
    def __init__(self, trainer: RecipeTrainer, documents: Documents) -> None:
        super().__init__(trainer)
        self._documents, self._limit = documents, sequence_limit(self._config, trainer.model.config)
        self._stream: Iterator[str] | None = None
        self.steps_per_epoch = self._config.max_steps
        self.state = {"epoch": 0, "read": 0, "waiting": []}  # documents read in this epoch, and pieces of the last

    def examples(self, step: int) -> list[Example]:
        epoch, read, waiting = self.state["epoch"], self.state["read"], list(self.state["waiting"])
        self._stream = self._stream or islice(self._documents.shuffled(epoch), read, None)
        examples, room = [], self._config.rows_per_step * (self._limit - 1)
        while room > 0:
            if waiting:
                examples.append(waiting.pop(0))
                room -= learnt_tokens(examples[-1])
            elif (text := next(self._stream, None)) is None:
                epoch, read, self._stream = epoch + 1, 0, self._documents.shuffled(epoch + 1)
            else:
                read, waiting = read + 1, text_examples(self._trainer.sampler.codec, text, self._limit)
        self.state = {"epoch": epoch, "read": read, "waiting": waiting}
        self._trainer.record({"passes_over_text": epoch})
        return examples


def sample_groups(trainer: RecipeTrainer, problems: list[Problem]) -> list[Group]:
    """Sample, score and log a group for each problem."""
    groups, names = trainer.roll_out(problems, trainer.run_config.group_size), trainer.scorer.names
    metrics = rollout_metrics(rollouts_of(groups), names)
    trainer.record({name: value for name, value in metrics.items() if not math.isnan(value)})
    trainer.record(answer_metrics(groups, trainer.run_config))
    trainer.latest_samples += logged_samples(groups, names, trainer.state.global_step + 1)
    return groups


class RoundFeed(Feed):
    """A round samples for `steps_per_round` steps, and is then gone through `num_iterations` times."""

    def __init__(
        self, trainer: RecipeTrainer, rows: list[Problem], convert: Callable[[list[Group]], list[Example]]
    ) -> None:
        super().__init__(trainer)
        self._rows, self._convert = rows, convert
        self._prompts = self._config.rows_per_step * self._config.recipe_keys.steps_per_round
        self._steps = self._config.recipe_keys.steps_per_round * self._config.recipe_keys.num_iterations
        self.steps_per_epoch = math.ceil(len(rows) / self._prompts) * self._steps

    def examples(self, step: int) -> list[Example]:
        number, place = divmod(step, self._steps)
        if place == 0:
            groups = sample_groups(self._trainer, self._batch(self._rows, self._prompts, number))
            self.state = {"round": self._convert(groups)}
        iteration, part = divmod(place, parts := self._config.recipe_keys.steps_per_round)
        whole = self.state["round"]
        shuffled = random.Random(f"{self._config.seed} {number} {iteration}").sample(whole, len(whole))
        return shuffled[part::parts]
