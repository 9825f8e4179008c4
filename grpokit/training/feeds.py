"""Where a step's examples come from: a file's rows, a stream of text, or rounds of scored groups.

A feed's examples depend only on the seed, the step and its `state`.
"""

import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from grpokit.data.documents import Documents
from grpokit.data.examples import Example, learnt_tokens, text_examples
from grpokit.data.problems import Problem
from grpokit.models.source import sequence_limit
from grpokit.rollout.groups import Group
from grpokit.training.group_feed import GroupFeed
from grpokit.training.selection import Selector
from grpokit.training.update import Lesson
from grpokit.types import State

if TYPE_CHECKING:
    from grpokit.training.loop import StepTrainer


class Feed:
    def __init__(self, trainer: "StepTrainer", steps_per_epoch: int) -> None:
        self._trainer, self.batches_per_epoch = trainer, steps_per_epoch * trainer.args.gradient_accumulation_steps
        self.state: State = {}  # it is replaced and never changed, because the trainer keeps the one from before a step

    def examples(self, step: int) -> list[Example]:
        """Return the examples of a step, which are the same on every rank."""
        raise NotImplementedError

    def lessons(self, step: int) -> list[Lesson]:
        trainer, whole = self._trainer, self.examples(step)
        total = sum(map(trainer.size, whole)) / trainer.args.world_size  # the ranks' gradients are averaged
        return [Lesson(trainer.own_part(whole), whole, total)]


class RowFeed(Feed):
    def __init__(
        self, trainer: "StepTrainer", selector: Selector, convert: Callable[[list[Problem]], list[Example]]
    ) -> None:
        super().__init__(trainer, selector.rounds_per_epoch)
        self._selector, self._convert = selector, convert

    def examples(self, step: int) -> list[Example]:
        return self._convert([self._selector.rows[place] for place in self._selector.planned(step)])


class TextFeed(Feed):
    def __init__(self, trainer: "StepTrainer", documents: Documents) -> None:
        super().__init__(trainer, (config := trainer.run_config).max_steps)
        self._documents, self._limit = documents, sequence_limit(config, trainer.model.config)
        self._stream: Iterator[str] | None = None
        self.state = {"epoch": 0, "read": 0, "waiting": []}  # documents read in this epoch, and pieces of the last

    def examples(self, step: int) -> list[Example]:
        epoch, read, waiting = self.state["epoch"], self.state["read"], list(self.state["waiting"])
        self._stream = self._stream or islice(self._documents.shuffled(epoch), read, None)
        examples, room = [], self._trainer.run_config.rows_per_step * (self._limit - 1)
        while room > 0:
            if waiting:
                examples.append(waiting.pop(0))
                room -= learnt_tokens(examples[-1])
            elif (text := next(self._stream, None)) is None:
                epoch, read, self._stream = epoch + 1, 0, self._documents.shuffled(epoch + 1)
            else:
                read, waiting = read + 1, text_examples(self._trainer.codec, text, self._limit)
        self.state = {"epoch": epoch, "read": read, "waiting": waiting}
        self._trainer.record({"passes_over_text": epoch})
        return examples


class RoundFeed(Feed):
    """A round samples for `steps_per_round` steps, and is then gone through `num_iterations` times."""

    def __init__(self, groups: GroupFeed, convert: Callable[[list[Group]], list[Example]]) -> None:
        keys = groups.trainer.run_config
        self._groups, self._convert, self._parts = groups, convert, keys.steps_per_round
        self._steps = keys.steps_per_round * keys.num_iterations
        super().__init__(groups.trainer, groups.selector.rounds_per_epoch * self._steps)

    def examples(self, step: int) -> list[Example]:
        number, place = divmod(step, self._steps)
        if place == 0:
            groups, _ = self._groups.take(number)
            self._groups.log(groups, groups)
            self.state = {"round": self._convert(groups)}
        (iteration, part), whole = divmod(place, self._parts), self.state["round"]
        shuffled = random.Random(f"{self._groups.selector.seed} {number} {iteration}").sample(whole, len(whole))
        return shuffled[part :: self._parts]
