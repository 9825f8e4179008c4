"""Where a step's examples come from: a file's rows, a stream of text, or rounds of scored groups.

A feed's examples depend only on the seed, the step's number and the state that it is given.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from transformers import TrainerState

from grpokit.data.documents import Documents
from grpokit.data.problems import Problem
from grpokit.rollout.groups import Group
from grpokit.runs.step_log import StepLog
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.examples import Example, learnt_tokens, text_examples
from grpokit.training.group_feed import GroupFeed
from grpokit.training.selection import Selector
from grpokit.training.update import Minibatch, local_share
from grpokit.types import State, TrlConfig


@dataclass(frozen=True)
class StepInfo:
    """The current step, as TRL's training loop describes it."""

    progress: TrainerState  # rewards get it as `trainer_state`
    batches: int  # the number of batches that the step accumulates. The last step of an epoch may have fewer.

    @property
    def number(self) -> int:
        """The step's number, counted from 0."""
        return self.progress.global_step


class Feed:
    """The source of each step's minibatches. A subclass implements either `examples` or `minibatches`."""

    def __init__(self, args: TrlConfig, steps_per_epoch: int, size: Callable[[Example], int] = learnt_tokens) -> None:
        """`size` gives the number of terms that an example adds to the loss's mean."""
        self.batches_per_epoch = steps_per_epoch * args.gradient_accumulation_steps
        self.first_state: State = {}
        self._args, self._size = args, size

    def examples(self, step: StepInfo, state: State) -> tuple[list[Example], State]:
        """Return a step's examples, which are the same on every rank, and the next state. `state` stays unchanged."""
        raise NotImplementedError

    def minibatches(self, step: StepInfo, state: State) -> tuple[list[Minibatch], State]:
        examples, state = self.examples(step, state)
        normaliser = sum(map(self._size, examples)) / self._args.world_size  # the ranks' gradients are averaged
        return [Minibatch(local_share(examples, self._args), examples, normaliser)], state

    def end_step(self) -> None:
        """Wait for any work that ran beside the update."""


class RowFeed(Feed):
    """A feed of the data's own rows, for a recipe such as SFT."""

    def __init__(
        self,
        args: TrlConfig,
        selector: Selector,
        convert: Callable[[list[Problem]], list[Example]],
        size: Callable[[Example], int],
    ) -> None:
        super().__init__(args, selector.rounds_per_epoch, size)
        self._selector, self._convert = selector, convert

    def examples(self, step: StepInfo, state: State) -> tuple[list[Example], State]:
        rows = [self._selector.rows[index] for index in self._selector.planned(step.number)]
        return self._convert(rows), state


class TextFeed(Feed):
    """A feed of streamed documents. Its state has the documents read in this epoch, and the rest of the last one."""

    def __init__(
        self, args: TrlConfig, documents: Documents, codec: PromptCodec, rows: int, max_length: int, log: StepLog
    ) -> None:
        """A step has as many tokens as `rows` sequences of `max_length`."""
        super().__init__(args, args.max_steps)
        self.first_state = {"epoch": 0, "read": 0, "waiting": []}
        self._documents, self._codec, self._log = documents, codec, log
        self._rows, self._max_length = rows, max_length
        self._stream: Iterator[str] | None = None

    def examples(self, step: StepInfo, state: State) -> tuple[list[Example], State]:
        epoch, read, waiting = state["epoch"], state["read"], list(state["waiting"])
        self._stream = self._stream or islice(self._documents.shuffled(epoch), read, None)
        examples = []
        room = self._rows * (self._max_length - 1)
        while room > 0:
            if waiting:
                examples.append(waiting.pop(0))
                room -= learnt_tokens(examples[-1])
                continue
            text = next(self._stream, None)
            if text is None:
                epoch += 1
                read = 0
                self._stream = self._documents.shuffled(epoch)
            else:
                read += 1
                waiting = text_examples(self._codec, text, self._max_length)
        self._log.record({"passes_over_text": epoch})
        return examples, {"epoch": epoch, "read": read, "waiting": waiting}


class RoundFeed(Feed):
    """A feed of rounds of rollouts. A round fills `steps_per_round` steps, and is used `num_iterations` times."""

    def __init__(
        self,
        args: TrlConfig,
        groups: GroupFeed,
        convert: Callable[[list[Group]], list[Example]],
        size: Callable[[Example], int],
    ) -> None:
        self._groups, self._convert = groups, convert
        self._parts = groups.config.steps_per_round
        self._steps = self._parts * groups.config.num_iterations  # the steps that one round lasts
        super().__init__(args, groups.selector.rounds_per_epoch * self._steps, size)

    def examples(self, step: StepInfo, state: State) -> tuple[list[Example], State]:
        round_number, index = divmod(step.number, self._steps)
        if index == 0:
            groups, _ = self._groups.take(round_number, step.progress)
            self._groups.log(groups, groups, step.number)
            state = {"round": self._convert(groups)}
        iteration, part = divmod(index, self._parts)
        generator = random.Random(f"{self._groups.selector.seed} {round_number} {iteration}")
        shuffled = generator.sample(state["round"], len(state["round"]))
        return shuffled[part :: self._parts], state
