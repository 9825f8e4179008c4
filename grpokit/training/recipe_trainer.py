"""What the trainers of all recipes share: a sampler, the rewards, and the rows to train and to validate on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean

from torch import Tensor
from transformers.utils import ModelOutput
from trl.trainer.utils import use_adapter

from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.cpu.rollout_layers import why_no_cpu_kernels
from grpokit.data.dataset import to_problems
from grpokit.data.mixing import SOURCE, weighted_indices
from grpokit.data.problems import Problem
from grpokit.data.validation_rows import validation_size, validation_slice
from grpokit.errors import InputError
from grpokit.forward.chunked_head import ChunkedLogProbs
from grpokit.forward.logprobs import token_logprobs
from grpokit.models.adalora import Pruner
from grpokit.models.deferred import shard
from grpokit.models.libraries import captured_output
from grpokit.models.plan import Plan
from grpokit.models.source import sequence_limit
from grpokit.rollout.groups import Group, Rollout
from grpokit.rollout.sampler import make_sampler
from grpokit.scoring.loading import environment_reward
from grpokit.scoring.reward_model import reward_model
from grpokit.scoring.rewards import Reward
from grpokit.scoring.scorer import Scorer
from grpokit.tokens.examples import Example
from grpokit.tokens.image_processor import ImageBatch
from grpokit.tokens.lengths import fitting
from grpokit.training.collector import GroupCollector
from grpokit.training.feeds import Feed, RoundFeed, RowFeed, TextFeed
from grpokit.training.group_feed import GroupFeed
from grpokit.training.metrics import kept_rows
from grpokit.training.selection import Selector, shuffled
from grpokit.training.step_trainer import StepTrainer
from grpokit.training.update_proofs import choose_layout
from grpokit.types import Dataset, Model, State
from grpokit.upstream.workarounds import (
    adapter_kept_as_it_is,
    drop_reference_adapter,
    release_recomputed_layers,
    supply_logprob_function,
)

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


class RecipeTrainer(StepTrainer):
    """The trainer of a recipe, with its sampler and its rewards. Mix it into one of TRL's trainers, ahead of it."""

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
        for name, advice in _REFUSED.items():
            if trl.get(name):
                raise InputError(f"{type(self).__name__} does not take {name}. {advice}.")
        self.run_config, self.plan, self._choose = config, plan, choose
        supply_logprob_function(plan.torch_device, ChunkedLogProbs)
        with captured_output(config.verbose), adapter_kept_as_it_is(model):
            drop_reference_adapter(model)
            self.before_trl(model)
            if hasattr(trl["args"], "reward_weights"):  # TRL's GRPO trainer needs the rewards
                trl["reward_funcs"] = reward_funcs
            super().__init__(model=model, **trl)
        shard(self.model, self.accelerator, plan.torch_dtype)
        if plan.sharding == "zero3":
            release_recomputed_layers(self.args)
        self._pruner = Pruner(model) if config.use_adalora else None
        if self._pruner:
            self.add_callback(self._pruner)
        self.sampler = make_sampler(config, plan, self.model, self.processing_class, trains=True)
        self.codec = self.sampler.codec
        if config.full_finetuning:  # these tokens are saved with the model, which must stop where it learnt to
            model.generation_config.eos_token_id = list(self.sampler.sampling.end_tokens)
        self._announce()
        self.scorer = self.make_scorer(reward_funcs)
        self.groups: GroupFeed | None = None
        self.train_rows: list[Problem] = []  # the feed's, without those that are set aside for validation
        self.validation_rows: list[Problem] = []
        self.feed = self.make_feed(train_dataset)
        self.token_budget = None  # until the proofs have chosen a layout
        why_not_separable = None if self.is_separable else "the loss has an entropy or router term"
        why_padded = self.sampler.why_not_packed or why_not_separable
        self.token_budget = choose_layout(self.runner, config, self.train_rows, why_padded)

    def _announce(self) -> None:
        config, plan = self.run_config, self.plan
        engine = self.sampler.engine.name
        base = ""
        if config.load_in_4bit:
            base = ", a 4-bit base"
        elif config.load_in_8bit:
            base = ", an 8-bit base"
        if plan.halves_frozen_layers:
            base += ", frozen layers in bfloat16"
        chosen = f"backend {plan.backend}, dtype {plan.dtype}{base} and rollout_engine {engine}"
        note(f"Training on {plan.device} with {chosen}.")
        wants_kernels = config.samples_in_training and (plan.device, engine) == ("cpu", "native")
        reason = why_no_cpu_kernels(self.model) if wants_kernels else None
        if reason:
            note(f"Rollouts run the model's own layers, and not the CPU kernels, because {reason}.")

    # Methods that a subclass may override

    def before_trl(self, model: Model) -> None:
        """Change the model before TRL sets it up, and before its weights are sharded."""

    def make_scorer(self, rewards: Sequence[Reward]) -> Scorer:
        config, plan = self.run_config, self.plan
        models = [reward_model(config, plan.torch_device, plan.torch_dtype)] if config.reward_model_name else []
        return Scorer([*rewards, *models, *environment_reward(config)], config.reward_weights)

    def make_feed(self, dataset: Dataset) -> Feed:
        config = self.run_config
        if config.data_kind == "text":
            validation_count = validation_size(len(dataset.known_rows()), config)
            self.validation_rows, dataset = dataset.without_first(validation_count)
            max_length = sequence_limit(config, self.model.config)
            return TextFeed(self.args, dataset, self.codec, config.rows_per_step, max_length, self.step_log)
        size = config.rows_per_step * config.steps_per_round
        order = shuffled if config.trl_options.get("shuffle_dataset", True) else None
        selector = self.validated(Selector(self.usable_rows(dataset), size, config.seed, order))
        if config.samples_in_training:
            self.groups = GroupFeed(self.make_collector(config.group_size), selector, self.args)
        if self.groups and self.scorer.rewards:
            return RoundFeed(self.args, self.groups, self.from_groups, self.size)
        return RowFeed(self.args, selector, self.from_rows, self.size)

    def from_rows(self, rows: list[Problem]) -> list[Example]:
        raise NotImplementedError

    def from_groups(self, groups: list[Group]) -> list[Example]:
        raise NotImplementedError

    def take_step(self, model: Model) -> Tensor:
        loss = super().take_step(model)
        if self._pruner:  # its penalty is the same on every rank, so it needs no averaging
            self.accelerator.backward(self._pruner.penalty())
        return loss

    def wait_for_rewards(self) -> None:
        """Wait for any reward that is at work in the background."""
        if self.groups and self.groups.prefetcher:
            self.groups.prefetcher.wait_for_rewards()

    def loop_state(self) -> State:
        parts = {"pruner": self._pruner, "groups": self.groups}
        return super().loop_state() | {name: part.state() for name, part in parts.items() if part}

    def set_loop_state(self, state: State) -> None:
        super().set_loop_state(state)
        for name, part in {"pruner": self._pruner, "groups": self.groups}.items():
            if part:
                part.set_state(state.get(name, {}))

    # Methods that a subclass may call

    def make_collector(self, group_size: int) -> GroupCollector:
        return GroupCollector(self.run_config, self.sampler, self.scorer, group_size, self.step_log)

    def usable_rows(self, dataset: Dataset) -> list[Problem]:
        """Return the rows of one epoch: those that fit, each as often as its source's weight says."""
        config = self.run_config
        rows = to_problems(dataset)
        if config.data_kind in ("conversations", "pairs"):
            rows = fitting(self.sampler.codec, rows, config, self.model.config, "training", whole=True)
        if config.samples_in_training:
            rows = fitting(self.sampler.codec, rows, config, self.model.config, "training", whole=False)
        sources = [row.get(SOURCE) for row in rows]
        return [rows[index] for index in weighted_indices(sources, config)]

    def validated(self, selector: Selector) -> Selector:
        """Set the validation rows aside, and return a selector that never chooses them."""
        order = selector.order_of(0)
        self.validation_rows, aside = validation_slice(selector.rows, order, selector.size, self.run_config)
        self.train_rows = [selector.rows[index] for index in order if index not in aside]
        return replace(selector, excluded=aside)

    def stand_in(self, model: Model, image_batch: ImageBatch | None) -> Callable[..., ModelOutput]:
        """Return what TRL's losses call in place of the model, with their padded batch."""
        return partial(token_logprobs, model, bool(self.token_budget), image_batch=image_batch)

    @contextmanager
    def reference(self) -> Iterator[Model]:
        """Provide the policy that the run started from: a frozen copy, a copy of the adapter, or the bare base."""
        frozen_copy = getattr(self, "ref_model", None)
        if frozen_copy is not None:
            yield frozen_copy
        else:
            with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
                yield self.model

    def chosen(self, groups: list[Group], sides: Sequence[str] = ()) -> list[list[Rollout]]:
        """Return what the recipe takes from each group, and log it. With `sides`, a group's choice is a pair."""
        assert self._choose
        # A completion that a reward could not score may be the rejected side of a pair, and is never imitated.
        offered = [[rollout for rollout in group.scored if sides or not rollout.is_blamed] for group in groups]
        picks = [self._choose(rollouts) if rollouts else [] for rollouts in offered]
        for group, taken in zip(groups, picks, strict=True):
            self.step_log.kept += kept_rows(group, taken, sides, self.sampler.codec, self.state.global_step + 1)
        self.step_log.record(
            {"signal_rate": fmean(map(bool, picks)), "groups_sampled": len(groups), "kept": sum(map(len, picks))}
        )
        return list(filter(None, picks))

    # Methods that TRL's loop calls

    def create_scheduler(self, num_training_steps: int, optimizer: object = None) -> object:
        """Return the schedule of the learning rate, scaled to stay above `min_learning_rate` after the warm-up."""
        is_new = self.lr_scheduler is None
        min_rate = self.run_config.min_learning_rate
        schedule = super().create_scheduler(num_training_steps, optimizer)
        if is_new and min_rate:
            warmup = self.args.get_warmup_steps(num_training_steps)
            floor = min(1, min_rate / self.args.learning_rate)

            def raised(factor: Callable[[int], float], step: int) -> float:
                return factor(step) if step < warmup else floor + (1 - floor) * factor(step)

            # A checkpoint would store the fields of anything that is not a plain function.
            schedule.lr_lambdas = [lambda step, f=factor: raised(f, step) for factor in schedule.lr_lambdas]
        return schedule
