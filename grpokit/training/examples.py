"""The step that every recipe but GRPO takes: get a list of examples, and learn from all of them at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from grpokit.config.keys import SharedConfig
from grpokit.console import note
from grpokit.data.dataset import to_problems
from grpokit.data.examples import Example, example_of, fitting, learnt_tokens
from grpokit.data.problems import Problem
from grpokit.models.plan import Plan
from grpokit.rollout.sampler import make_sampler
from grpokit.rollout.vllm import start_vllm
from grpokit.scoring.reward_model import reward_model
from grpokit.scoring.rewards import Reward
from grpokit.training.backward import backward_passes
from grpokit.training.base import RecipeTrainer
from grpokit.training.feeds import Feed, RoundFeed, RowFeed, TextFeed
from grpokit.training.forward import packing, plan_examples
from grpokit.training.groups import Group, Rollout
from grpokit.types import Model, Tokenizer
from grpokit.upstream.workarounds import back_to_training

Choose = Callable[[list[Rollout]], list[Rollout]]


class ExampleTrainer(RecipeTrainer):
    """Mix it into one of TRL's trainers, ahead of it. A subclass says what an example is, and what its loss is.

    The data loader only counts. However a step's examples fall into ranks and passes, the gradient is the same.
    """

    filler: Example = example_of([0], [0])  # for a step that has no example

    def __init__(
        self,
        config: SharedConfig,
        plan: Plan,
        *,
        model: Model,
        processing_class: Tokenizer,
        train_dataset: Dataset,
        reward_funcs: Sequence[Reward] = (),
        choose: Choose | None = None,
        **trl: Any,
    ) -> None:
        nothing = Dataset.from_dict({"input_ids": [[0]]})  # TRL insists on a data set
        super().__init__(config, model=model, processing_class=processing_class, train_dataset=nothing, **trl)
        self.is_unsloths = plan.backend == "unsloth" and plan.device == "cuda"
        self.rewards, self._choose, self._plan = list(reward_funcs), choose, plan
        if config.recipe_keys.reward_model_name:
            self.rewards.append(
                Reward("reward_model", reward_model(config, plan.torch_device, plan.torch_dtype), {}, config)
            )
        vllm = start_vllm(config, self.accelerator, model, processing_class) if plan.rollout_engine == "vllm" else None
        self.sampler = make_sampler(config, plan, model, processing_class, vllm)
        if (packs := config.recipe_keys.packing) and self.sampler.why_not_packed:
            note(f"The update takes the plain, padded path, because {self.sampler.why_not_packed}.")
        self.token_budget = plan.token_budget if packs and not self.sampler.why_not_packed else None
        self._feed = self._make_feed(train_dataset)
        self.announce(plan)

    def _make_feed(self, dataset: Dataset) -> Feed:
        config = self.run_config
        if config.data_kind == "text":
            return TextFeed(self, dataset)
        rows = to_problems(dataset)
        if config.data_kind in ("conversations", "pairs"):
            rows = fitting(self.sampler.codec, rows, config, self.model.config, "training", whole=True)
        if config.samples_in_training:
            rows = fitting(self.sampler.codec, rows, config, self.model.config, "training", whole=False)
        return RoundFeed(self, rows, self.from_groups) if self.rewards else RowFeed(self, rows, self.from_rows)

    # What a subclass says

    def from_rows(self, rows: list[Problem]) -> list[Example]:
        raise NotImplementedError

    def from_groups(self, groups: list[Group]) -> list[Example]:
        raise NotImplementedError

    def size(self, example: Example) -> int:
        """How many terms the example adds to the mean that is the loss."""
        return learnt_tokens(example)

    def pass_loss(self, model: Model, examples: list[Example], weight: float) -> Tensor:
        """The mean loss of a pass, times the weight."""
        raise NotImplementedError

    # What it may use

    def chosen(self, groups: list[Group], sides: Sequence[str] = ()) -> list[list[Rollout]]:
        """What the recipe takes from each group. It is logged a row each, or with `sides`, a row a group."""
        assert self._choose
        picks = [self._choose(group.scored) if group.scored else [] for group in groups]
        for group, taken in zip(groups, picks, strict=True):
            row = {
                "step": self.state.global_step + 1,
                "prompt": group.problem["prompt"],
                "answer": group.problem.get("answer"),
            }
            replies = [[{"role": "assistant", "content": rollout.text}] for rollout in taken]
            if not sides:
                self.latest_kept += [row | {"completion": reply} for reply in replies]
            elif replies:
                self.latest_kept.append(row | dict(zip(sides, replies, strict=True)))
        self.record(
            {"signal_rate": fmean(map(bool, picks)), "groups_sampled": len(groups), "kept": sum(map(len, picks))}
        )
        return [taken for taken in picks if taken]

    def runner(self, model: Model, call: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """What to call in place of a model, or of `call`, with a padded batch."""
        return packing(model, call) if self.token_budget else call or model

    def own_passes(self, examples: list[Example]) -> list[list[Example]]:
        """This rank's share. Examples that start alike stay together."""
        ordered, rank, ranks = (
            sorted(examples, key=lambda e: e["input_ids"]),
            self.args.process_index,
            self.args.world_size,
        )
        own = ordered[-(-rank * len(ordered) // ranks) : -(-(rank + 1) * len(ordered) // ranks)]
        most_rows = None if self.token_budget else self.args.per_device_train_batch_size
        return plan_examples(own, self._plan.token_budget, most_rows)

    # The step

    def learn(self, model: Model, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        self.examples = self._feed.examples(self.state.global_step)
        back_to_training(self)
        model.train()
        if hasattr(self.optimizer, "train"):  # schedule-free optimisers
            self.optimizer.train()
        total = sum(map(self.size, self.examples)) / self.args.world_size  # the ranks' gradients are averaged

        def loss_of(examples: list[Example], counts: bool) -> Tensor:
            metrics = self._metrics["train"]
            self._metrics["train"] = metrics if counts else defaultdict(list)
            loss = self.pass_loss(model, examples, sum(map(self.size, examples)) / total if counts else 0.0)
            self._metrics["train"] = metrics
            return loss

        filler = min(self.examples, key=lambda example: len(example["input_ids"]), default=self.filler)
        with self.timed("update"), self.maybe_activation_offload_context:
            return backward_passes(self, model, self.own_passes(self.examples), [filler], loss_of)

    def get_train_dataloader(self) -> Any:
        count: Any = range(self._feed.steps_per_epoch * self.args.gradient_accumulation_steps)
        return torch.utils.data.DataLoader(count, collate_fn=lambda _: {})

    def _prepare_dataset(self, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
        return dataset

    def loop_state(self) -> dict[str, Any]:
        return super().loop_state() | {"feed": self._feed.state}

    def set_loop_state(self, state: dict[str, Any]) -> None:
        super().set_loop_state(state)
        self._feed.state = state["feed"]
