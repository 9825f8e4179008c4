"""What the trainers of all recipes share: TRL's loop, which takes a whole step at a time, and can stop at any."""

import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import torch
from torch import Tensor
from transformers import PrinterCallback, set_seed
from transformers.utils import ModelOutput
from trl.trainer.utils import use_adapter

from grpokit.config.keys import SharedConfig
from grpokit.console import note
from grpokit.data.album import Album
from grpokit.data.dataset import to_problems
from grpokit.data.examples import Example, example_of, learnt_tokens
from grpokit.data.lengths import fitting
from grpokit.data.mixing import SOURCE, weighted_places
from grpokit.data.passes import plan_examples
from grpokit.data.problems import Problem
from grpokit.errors import InputError, NoSignalError, RunError, UserCodeError
from grpokit.models.adalora import Pruner
from grpokit.models.deferred import shard
from grpokit.models.forward import token_logprobs
from grpokit.models.head import ChunkedLogProbs
from grpokit.models.libraries import captured_output
from grpokit.models.plan import Plan
from grpokit.models.source import explained_vllm_start
from grpokit.rollout.groups import Group, Rollout
from grpokit.rollout.linear import why_no_cpu_kernels
from grpokit.rollout.sampler import make_sampler
from grpokit.rollout.vllm import start_vllm
from grpokit.rollout.vllm_server import require_server
from grpokit.scoring.loading import environment_reward
from grpokit.scoring.reward_model import reward_model
from grpokit.scoring.rewards import Reward
from grpokit.scoring.scorer import Scorer
from grpokit.signals import Stopped, stop_together
from grpokit.training.feeds import Feed, RoundFeed, RowFeed, TextFeed
from grpokit.training.group_feed import GroupFeed
from grpokit.training.metrics import kept_rows
from grpokit.training.saving import read_checkpoint, write_checkpoint
from grpokit.training.selection import Selector, shuffled
from grpokit.training.update import Lesson, update
from grpokit.types import Dataset, Model, State
from grpokit.upstream.overrides import TrainerOverrides
from grpokit.upstream.workarounds import (
    adapter_kept_as_it_is,
    drop_reference_adapter,
    release_recomputed_layers,
    supply_logprob_function,
)

MAX_SCALER_SKIPS = 20  # in float16, the loss scaler skips steps until it has found its scale
# Arguments of TRL's trainers that ours would not honour, and what to do instead.
_REFUSED = {
    "rollout_func": "Choose how to sample with rollout_engine",
    "tools": "Set the key tools in the config",
    "environment_factory": "Set the key environment in the config",
    "eval_dataset": "Set eval_data_path",
    "compute_metrics": "Set eval_data_path",
    "preprocess_logits_for_metrics": "Set eval_data_path",
    "formatting_func": "Format the rows in load_data",
}


class RecipeTrainer(TrainerOverrides):
    """Mix it into one of TRL's trainers, ahead of it. A subclass says what an example is, and what its loss is.

    Weights change only at the very end of a step. So a step can be abandoned, and the run saved as it began.
    """

    filler: Example = example_of([0], [0])  # stands in where a step has no example
    regroups = True  # whether a lesson's examples may be split into passes in any way

    def __init__(
        self,
        config: SharedConfig,
        plan: Plan,
        *,
        model: Model,
        train_dataset: Dataset,
        reward_funcs: Sequence[Reward] = (),
        choose: Callable[[list[Rollout]], list[Rollout]] | None = None,
        **trl: object,
    ) -> None:
        for name in filter(trl.get, _REFUSED):
            raise InputError(f"{type(self).__name__} does not take {name}. {_REFUSED[name]}.")
        self.run_config, self.plan, self._choose = config, plan, choose
        self.latest_samples: list[dict[str, object]] = []  # these three are of the step in hand, for the run folder
        self.latest_kept: list[dict[str, object]] = []
        self.held_out_score: dict[str, object] | None = None
        self.choices: State = {}  # what the run has set by itself so far
        self._seconds: dict[str, float] = defaultdict(float)  # by phase, since the last log
        self._unlogged_steps = self._saved_step = self._bad_steps = 0
        if config.vllm_server_base_url:
            require_server(config.vllm_server_base_url, config.trl_options.get("vllm_server_timeout", 240))
        supply_logprob_function(plan.torch_device, ChunkedLogProbs)
        with captured_output(config.verbose), explained_vllm_start(), adapter_kept_as_it_is(model):
            drop_reference_adapter(model)
            self.before_trl(model)
            trl |= {"reward_funcs": reward_funcs} if hasattr(trl["args"], "reward_weights") else {}  # GRPO's needs them
            # TRL insists on a data set, although a step takes its examples from `feed`.
            super().__init__(model=model, train_dataset=datasets.Dataset.from_dict({"input_ids": [[0]]}), **trl)
        shard(self.model, self.accelerator, plan.torch_dtype)
        if plan.sharding == "zero3":
            release_recomputed_layers(self.args)
        self.remove_callback(PrinterCallback)
        self._pruner = Pruner(model) if config.use_adalora else None
        if self._pruner:
            self.add_callback(self._pruner)
        vllm = getattr(self, "vllm_generation", None)
        if plan.rollout_engine == "vllm" and not vllm:
            vllm = start_vllm(config, self.accelerator, self.model, self.processing_class)
        self.sampler = make_sampler(config, plan, self.model, self.processing_class, vllm)
        self.sampling = self.sampler.sampling  # for training, which may allow fewer tokens than evaluation does
        if config.full_finetuning:  # it is saved with the model, which must stop where it learnt to
            model.generation_config.eos_token_id = list(self.sampling.end_tokens)
        self._announce()
        self.scorer = self.make_scorer(reward_funcs)
        self.token_budget = self._packed_budget()  # of a packed pass; it is None where passes are padded
        self.groups: GroupFeed | None = None
        self.feed = self.make_feed(train_dataset)

    def _announce(self) -> None:
        config, plan, engine = self.run_config, self.plan, self.sampler.engine.name
        base = ", a 4-bit base" if config.load_in_4bit else ", an 8-bit base" if config.load_in_8bit else ""
        base += ", frozen layers in bfloat16" if plan.halves_frozen_layers else ""
        chosen = f"backend {plan.backend}, dtype {plan.dtype}{base} and rollout_engine {engine}"
        note(f"Training on {plan.device} with {chosen}.")
        wants_kernels = config.samples_in_training and (plan.device, engine) == ("cpu", "native")
        if wants_kernels and (reason := why_no_cpu_kernels(self.model)):
            note(f"Rollouts run the model's own layers, and not the CPU kernels, because {reason}.")

    # What a subclass says

    def before_trl(self, model: Model) -> None:
        """Change the model before TRL sets it up, and before its weights are sharded."""

    def make_scorer(self, rewards: Sequence[Reward]) -> Scorer:
        config, plan, keys = self.run_config, self.plan, self.run_config.recipe_keys
        models = [reward_model(config, plan.torch_device, plan.torch_dtype)] if keys.reward_model_name else []
        return Scorer([*rewards, *models, *environment_reward(config)], keys.reward_weights)

    def make_feed(self, dataset: Dataset) -> Feed:
        config = self.run_config
        if config.data_kind == "text":
            return TextFeed(self, dataset)
        size, shuffles = (
            config.rows_per_step * config.recipe_keys.steps_per_round,
            config.trl_options.get("shuffle_dataset", True),
        )
        selector = Selector(self.usable_rows(dataset), size, config.seed, shuffled if shuffles else None)
        self.groups = GroupFeed(self, selector, config.group_size) if config.samples_in_training else None
        if self.groups and self.scorer.rewards:
            return RoundFeed(self.groups, self.from_groups)
        return RowFeed(self, selector, self.from_rows)

    def from_rows(self, rows: list[Problem]) -> list[Example]:
        raise NotImplementedError

    def from_groups(self, groups: list[Group]) -> list[Example]:
        raise NotImplementedError

    def size(self, example: Example) -> int:
        """Return how many terms the example adds to the mean that is the loss."""
        return learnt_tokens(example)

    def parts(self, lesson: Lesson) -> list[list[Example]]:
        """Return the passes that this rank runs for a lesson."""
        return self.split(lesson.own)

    def pass_loss(self, model: Model, examples: list[Example], weight: float, lesson: Lesson) -> Tensor:
        """Return the mean loss of one pass, times its weight."""
        raise NotImplementedError

    def take_step(self, model: Model) -> Tensor:
        """Leave the step's gradient on the model, and return its loss."""
        lessons = self.feed.lessons(self.state.global_step)
        with getattr(self, "maybe_activation_offload_context", nullcontext()):
            loss = update(self, model, lessons)
        if self.groups and self.groups.ahead:
            self.groups.ahead.arrive()
        return loss

    def settle(self) -> None:
        """Wait for any reward that is at work in the background."""
        if self.groups and self.groups.ahead:
            self.groups.ahead.settle()

    def loop_state(self) -> State:
        """Return whatever this rank needs to go on, besides the weights and the optimiser."""
        parts = {"pruner": self._pruner, "groups": self.groups}
        return {"feed": self.feed.state} | {name: part.state() for name, part in parts.items() if part}

    def set_loop_state(self, state: State) -> None:
        self.feed.state = state["feed"]
        for name, part in {"pruner": self._pruner, "groups": self.groups}.items():
            if part:
                part.set_state(state.get(name, {}))

    def restore_reference(self) -> None:
        """For a run that continues, rebuild whatever KL is measured against. It may change the model's weights."""

    # What it may use

    def _packed_budget(self) -> int | None:
        reason = self.sampler.why_not_packed or (not self.regroups and "the loss has an entropy or router term")
        if reason and self.run_config.option("packing", True):
            note(f"The update takes the plain, padded path, because {reason}.")
        return self.plan.token_budget if self.run_config.option("packing", True) and not reason else None

    def usable_rows(self, dataset: Dataset) -> list[Problem]:
        """Return the rows of one epoch: those that fit, each as often as its source's weight says."""
        config, rows = self.run_config, to_problems(dataset)
        if config.data_kind in ("conversations", "pairs"):
            rows = fitting(self.sampler.codec, rows, config, self.model.config, "training", whole=True)
        if config.samples_in_training:
            rows = fitting(self.sampler.codec, rows, config, self.model.config, "training", whole=False)
        return [rows[place] for place in weighted_places([row.get(SOURCE) for row in rows], config)]

    def own_part(self, examples: list[Example]) -> list[Example]:
        """Return this rank's share. Examples that start alike stay together."""
        ordered = sorted(examples, key=lambda example: example["input_ids"])
        start, end = (-(-(self.args.process_index + n) * len(ordered) // self.args.world_size) for n in (0, 1))
        return ordered[start:end]

    def split(self, examples: list[Example]) -> list[list[Example]]:
        """Split examples into forward passes."""
        most_rows = None if self.token_budget else self.args.per_device_train_batch_size
        return plan_examples(examples, self.plan.token_budget, most_rows)

    def stand_in(self, model: Model, album: Album | None) -> Callable[..., ModelOutput]:
        """Return what TRL's losses call in place of the model, with their padded batch."""
        return partial(token_logprobs, model, bool(self.token_budget), album=album)

    @contextmanager
    def reference(self) -> Iterator[Model]:
        """Provide the policy that the run started from: a frozen copy, a copy of the adapter, or the bare base."""
        if (copy := getattr(self, "ref_model", None)) is not None:
            yield copy
        else:
            with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
                yield self.model

    def chosen(self, groups: list[Group], sides: Sequence[str] = ()) -> list[list[Rollout]]:
        """Return what the recipe takes from each group, and log it. With `sides`, a group's choice is a pair."""
        assert self._choose
        # A completion that a reward could not score may be the rejected side of a pair, and is never imitated.
        offered = [[each for each in group.scored if sides or not each.is_blamed] for group in groups]
        picks = [self._choose(rollouts) if rollouts else [] for rollouts in offered]
        for group, taken in zip(groups, picks, strict=True):
            self.latest_kept += kept_rows(group, taken, sides, self.sampler.codec, self.state.global_step + 1)
        self.record(
            {"signal_rate": fmean(map(bool, picks)), "groups_sampled": len(groups), "kept": sum(map(len, picks))}
        )
        return list(filter(None, picks))

    def record(self, metrics: dict[str, float]) -> None:
        """Record some metrics. The next line of the log has the mean of what was recorded under each name."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        metrics, self._metrics["train"] = self._metrics["train"], defaultdict(list)
        try:
            yield
        finally:
            self._metrics["train"] = metrics

    @contextmanager
    def outside_steps(self) -> Iterator[None]:
        """Keep work that belongs to no step out of the metrics and the times."""
        with self.unrecorded():
            yield
        self._seconds.clear()

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - started

    # What TRL's loop calls

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: object) -> Any:
        if resume_from_checkpoint:
            read_checkpoint(self, folder := Path(resume_from_checkpoint))
            self._saved_step = int(folder.name.rpartition("-")[2])
        try:
            return super().train(resume_from_checkpoint, **kwargs)
        except (Stopped, UserCodeError, NoSignalError) as error:  # every rank raises these together
            if (step := self.state.global_step) > self._saved_step:
                self.save_checkpoint()
            command = "the same command without --overwrite" if self.run_config.overwrite else "the same command"
            saved = f"The run is saved at step {step}; {command} continues it."
            raise type(error)(f"{str(error) or 'Stopped.'} {saved if step else 'No step was taken.'}") from error

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        """Return a loader that only counts, because a step finds its own data, from the seed and its number."""
        count: Any = range(self.feed.batches_per_epoch)
        return torch.utils.data.DataLoader(count, collate_fn=lambda _: {})

    def training_step(self, model: Model, inputs: object, num_items_in_batch: object = None) -> Tensor:
        """Do the work of a whole step in its last batch, and nothing in the others."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        begun, self.held_out_score = self.loop_state(), None
        # Each step has a seed of its own, so no random state needs saving, and no two ranks sample alike.
        set_seed(zlib.crc32(f"{self.args.seed} {self.state.global_step} {self.args.process_index}".encode()))
        if hasattr(self.optimizer, "train"):  # schedule-free optimisers
            self.optimizer.train()
        try:
            stop_together()
            loss = self.take_step(model)
        except (Stopped, UserCodeError):
            self.set_loop_state(begun)
            raise
        if self._pruner:  # the same on every rank, so it needs no averaging
            self.accelerator.backward(self._pruner.penalty())
        self._unlogged_steps += 1
        return loss

    def check_gradient(self, is_finite: bool) -> None:
        self._bad_steps = 0 if is_finite else self._bad_steps + 1
        if self._bad_steps > (MAX_SCALER_SKIPS if self.args.fp16 else 0):
            raise RunError(
                f"The gradient of step {self.state.global_step + 1} is not finite, so it was not applied. The same "
                "command with a lower --learning_rate continues the run. Or start a new one, with a wider dtype."
            )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._unlogged_steps:  # seconds for each step, although not every step has a rollout
            self.record({phase: seconds / self._unlogged_steps for phase, seconds in self._seconds.items()})
            self._seconds, self._unlogged_steps = defaultdict(float, dict.fromkeys(self._seconds, 0.0)), 0
        super().log(logs, start_time)

    def save_checkpoint(self) -> None:
        write_checkpoint(self)
        self._saved_step = self.state.global_step

    def create_scheduler(self, num_training_steps: int, optimizer: object = None) -> object:
        is_new, least = self.lr_scheduler is None, self.run_config.min_learning_rate
        schedule = super().create_scheduler(num_training_steps, optimizer)
        if is_new:
            self.peak_rates = getattr(schedule, "base_lrs", None)
        if is_new and least:
            warmup = self.args.get_warmup_steps(num_training_steps)

            def raised(factor: Callable[[int], float], step: int) -> float:
                floor = min(1, least / (self.args.learning_rate * self.rate_factor)) if self.rate_factor else 0
                return factor(step) if step < warmup else floor + (1 - floor) * factor(step)

            # A checkpoint would store the fields of anything that is not a plain function.
            schedule.lr_lambdas = [lambda step, f=factor: raised(f, step) for factor in schedule.lr_lambdas]
        return schedule
