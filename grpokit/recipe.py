"""What every recipe does in the same way. It loads no torch until one of its methods needs it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from grpokit.config.shared_config import SharedConfig
from grpokit.cpu.heap import frozen_collector
from grpokit.data.dataset import load_dataset, with_keys_of
from grpokit.data.mixing import ADDED
from grpokit.errors import InputError
from grpokit.scoring.loading import load_rewards
from grpokit.timing import Stopwatch
from grpokit.types import Dataset, Model, Progress, Tokenizer, TrlConfig
from grpokit.unset_keys import resolve

if TYPE_CHECKING:
    from grpokit.data.conversion import Source
    from grpokit.data.problems import Problem
    from grpokit.models.plan import Plan
    from grpokit.scoring.rewards import Reward
    from grpokit.training.recipe_trainer import RecipeTrainer
    from grpokit.training.stages.run import Run


READING = "reading and checking the data"
LOADING = "loading the libraries and the model"


class Recipe:
    """The base class of every recipe's `ModelTrainer`, which adds `trl_config` and `train`.

    A recipe may also replace any other method.
    """

    name: ClassVar[str]  # the value of the `recipe` key

    def __init__(self, config: SharedConfig) -> None:
        if config.recipe != self.name:
            raise InputError(
                f"recipe: this config is for {config.recipe}, and this is train_{self.name}.py. "
                f"Run train_{config.recipe}.py, or grpokit train."
            )
        self.config = config.with_whole_groups(config.group_size).with_keys(_is_frozen=True)
        if token := config.trl_options.get("hub_token"):
            os.environ["HF_TOKEN"] = str(token)  # every download reads it from there
        self._checked: tuple[Dataset, Dataset, list[Problem]] | None = None
        self._waived: dict[str, str] = {}
        self._stopwatch = Stopwatch()
        self._checked_at = time.monotonic()

    @cached_property
    def plan(self) -> Plan:
        """What `auto` means on this machine: the backend, the dtype and the rollout engine."""
        from grpokit.models.libraries import set_up

        return set_up(self.config)

    def load_model(self) -> tuple[Model, Tokenizer]:
        """Load the model to train, by default a frozen base with a trainable adapter, and its tokenizer."""
        with self._stopwatch.phase(LOADING):
            return self._load_model()

    def _load_model(self) -> tuple[Model, Tokenizer]:
        plan = self.plan  # first: Unsloth must be imported before transformers
        from grpokit.models.backends import load_model
        from grpokit.models.source import read_model_config

        # The data decides whether a vision tower is loaded, and the lengths that Unsloth fixes now.
        may_see = self.config.vision is None and hasattr(read_model_config(self.config), "vision_config")
        needs_data = may_see or (plan.backend == "unsloth" and self.config.is_sized_by_data)
        if needs_data and not self._checked:
            with suppress(InputError):  # a program may bring its data later
                self.config = resolve(self.config, self.load_data(self.config.train_data_path), self._prepare).config
        return load_model(self.config, plan)

    def _prepare(self, config: SharedConfig) -> None:
        """Take the config as it is resolved so far, and import the libraries that it needs."""
        self.config = config
        self.load_rewards()  # a fault in one shows before torch loads
        with self._stopwatch.phase(LOADING):
            _ = self.plan

    def load_data(self, path: Source) -> Dataset:
        """Load a data set of the rows that `grpokit data` prints."""
        with self._stopwatch.phase(READING):
            dataset = load_dataset(path, self.config)
        self.config = with_keys_of(dataset, self.config)
        return dataset

    def load_rewards(self) -> list[Reward]:
        """Load the reward functions. A completion's reward is their sum, weighted by `reward_weights`."""
        config = self.config
        if not (config.samples_in_training and config.reward_funcs):
            return []
        return load_rewards(config.reward_funcs, config.reward_options, config)

    def trl_config(self) -> TrlConfig:
        """Return TRL's config. The library fills in the optimiser, the schedule and `trl_options`."""
        plan = self.plan
        from grpokit.training.arguments import sft_arguments

        return sft_arguments(self.config, plan)

    @cached_property
    def args(self) -> TrlConfig:
        return self.trl_config()

    def check(self, dataset: Dataset) -> tuple[Dataset, list[Problem]]:
        """Set the held-out rows aside, and find what would spoil the run. It needs no weights."""
        if self._checked is None or self._checked[0] is not dataset:
            with self._stopwatch.phase(READING):
                self._checked = dataset, *self._check(dataset)
        self._checked_at = time.monotonic()  # `train` calls this first, and then builds its trainer
        return self._checked[1:]

    def _check(self, dataset: Dataset) -> tuple[Dataset, list[Problem]]:
        names = set(getattr(dataset, "column_names", ["prompt"]))
        is_raw = (
            isinstance(dataset, list) or "prompt" not in names or (names & {"image", "images"} and ADDED not in names)
        )
        self.config, train_set, held_out = resolve(
            self.config, self.load_data(dataset) if is_raw else dataset, self._prepare
        )
        with self._stopwatch.phase(LOADING):
            arguments = self.trl_config()  # TRL checks its options here
            from grpokit.checks.preflight import preflight

        weights = getattr(arguments, "reward_weights", self.config.reward_weights)
        self._waived = preflight(self.config, train_set, held_out, self.load_rewards(), weights)
        return train_set, held_out

    def start(
        self, trainer: RecipeTrainer, train_set: Dataset, held_out: list[Problem], progress: Progress | None = None
    ) -> Run:
        """Return the run, to use as a context manager. It begins in the run folder, or continues there."""
        from grpokit.training.stages.run import Run

        self._stopwatch.add({LOADING: time.monotonic() - self._checked_at})
        stopwatch = self._stopwatch
        self._stopwatch = Stopwatch()
        return Run(self.config, self.plan, trainer, train_set, held_out, self._waived, stopwatch, progress)

    def run(
        self, trainer: RecipeTrainer, train_set: Dataset, held_out: list[Problem], progress: Progress | None = None
    ) -> None:
        """Take all the stages of a run, in their usual order."""
        from grpokit.training.stages.first_signal import first_signal

        with self.start(trainer, train_set, held_out, progress) as run:
            run.score("before")
            first_signal(run)
            run.train()
            run.keep_best()
            run.score("after")

    def train(self, model: Model, tokenizer: Tokenizer, dataset: Dataset, progress: Progress | None = None) -> Model:
        """Return the trained model. `progress` is called with each logged step's metrics."""
        raise NotImplementedError

    def save_model(self, model: Model, tokenizer: Tokenizer, path: str | Path | None) -> None:
        """Save a standard PEFT adapter, or the whole model where it has none, with the tokenizer and a model card."""
        from grpokit.export.adapter import save_adapter

        save_adapter(model, tokenizer, self.config, Path(path or self.config.default_save_path))

    def main(self) -> None:
        """Run the whole recipe. The data is read and checked first, so that a mistake costs no model load."""
        dataset = self.load_data(self.config.train_data_path)
        self.check(dataset)
        model, tokenizer = self.load_model()
        with frozen_collector():
            model = self.train(model, tokenizer, dataset)
        self.save_model(model, tokenizer, self.config.save_path)
