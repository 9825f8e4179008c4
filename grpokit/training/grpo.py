"""TRL's `GRPOTrainer`, running the recipe's algorithm on our rollouts.

TRL supplies the config, the loop, the optimiser, the reference model and the logging. A step is:
problems, scored groups, `keep`, `advantages`, examples, micro-batches, log-probabilities, `loss`, gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from grpokit.config.recipe_keys import AutoKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.errors import InputError
from grpokit.models.plan import Plan
from grpokit.rollout.groups import Group, rollouts_of
from grpokit.scoring.loading import environment_reward
from grpokit.scoring.reward_model import RewardModel
from grpokit.scoring.rewards import Reward, as_completion
from grpokit.scoring.scorer import Scorer
from grpokit.tokens.examples import OLD, REFERENCE, SAMPLER, Example, learnt_tokens
from grpokit.training.feeds import Feed
from grpokit.training.group_feed import GroupFeed
from grpokit.training.grpo_feed import AdvantageFeed, Advantages, Keep
from grpokit.training.loss_inputs import Batch, Rows
from grpokit.training.metrics import micro_batch_metrics
from grpokit.training.recipe_trainer import RecipeTrainer
from grpokit.training.schedule import set_schedule
from grpokit.training.selection import Selector, shuffled_as_trl
from grpokit.training.teacher import load_teacher
from grpokit.training.trl_algorithm import depends_on_batches, trl_loss
from grpokit.training.update import Minibatch
from grpokit.types import Dataset, Model, State, TrlConfig
from grpokit.upstream.workarounds import local_metrics, stock_trainer

GRPOTrainer: Any = stock_trainer("grpo_trainer", "GRPOTrainer")
_ENTROPY_STATE = ("entropy_coef", "_last_world_entropy")  # of TRL's adaptive entropy bonus


class GroupTrainer(RecipeTrainer, GRPOTrainer):
    """The trainer of GRPO.

    It takes a config and a plan, the recipe's `keep`, `advantages` and `loss`, and the arguments of TRL's trainer.

    `columns` maps a name to a frozen model. `rows.columns` then holds that model's log-probabilities under the name.
    """

    def __init__(
        self,
        config: SharedConfig,
        plan: Plan,
        *,
        model: Model,
        args: TrlConfig,
        keep: Keep,
        advantages: Advantages,
        loss: Callable[[Tensor, Rows], Tensor],
        reward_funcs: Sequence[Reward] | Reward = (),
        columns: Mapping[str, str] | None = None,
        **trl: Any,
    ) -> None:
        environment_rewards = environment_reward(config)
        if args.reward_weights:
            args.reward_weights = [*args.reward_weights, *[1.0] * len(environment_rewards)]
        recipe_rewards = reward_funcs if isinstance(reward_funcs, Sequence) else [reward_funcs]
        rewards = [*recipe_rewards, *environment_rewards]
        self._keep, self._advantages, self._loss = keep, advantages, loss
        super().__init__(config, plan, model=model, args=args, reward_funcs=rewards, **trl)
        self._teachers = {
            name: load_teacher(config, self.runner, path, f"columns: {name}") for name, path in (columns or {}).items()
        }
        self.has_dropout = any(isinstance(layer, torch.nn.Dropout) and layer.p for layer in self.model.modules())
        if self.has_dropout:
            note("Dropout's noise would pass for a gap between sampler and trainer, so no gap is logged or corrected.")
        if isinstance(config, AutoKeys):
            set_schedule(self.args, config, self.model, self.feed.batches_per_epoch)

    @property
    def is_separable(self) -> bool:  # type: ignore[override]
        return not (depends_on_batches(self.args) or self.aux_loss_enabled)

    def make_scorer(self, rewards: Sequence[Reward]) -> Scorer:
        config = self.run_config
        wrapped = []
        for name, function, tokenizer in zip(
            self.reward_func_names, self.reward_funcs, self.reward_processing_classes, strict=True
        ):
            if isinstance(function, torch.nn.Module):
                function = RewardModel(function, tokenizer, config)
            if not isinstance(function, Reward):
                function = Reward(name, function, None, config.reward_timeout)
            wrapped.append(function)
        return Scorer(wrapped, self.args.reward_weights)

    def make_feed(self, dataset: Dataset) -> Feed:
        args, config = self.args, self.run_config
        rows = self.usable_rows(dataset)
        size = args.generation_batch_size // args.num_generations
        if len(rows) < size:
            raise InputError(
                f"One round takes {size} prompts, and the data has {len(rows)}. "
                "Add problems, or lower per_device_train_batch_size or gradient_accumulation_steps."
            )
        order = shuffled_as_trl if args.shuffle_dataset else None
        exploration = config.skip_prompts_exploration if config.skip_prompts else 1
        selector = self.validated(Selector(rows, size, args.seed, order, drops_last=True, exploration=exploration))
        stride = args.steps_per_generation * args.num_iterations
        self.groups = GroupFeed(self.make_collector(args.num_generations), selector, args, stride)
        # Where a round lasts beyond a step, a later update sees other weights than those that sampled.
        self._needs_old = not self.groups.prefetcher and args.gradient_accumulation_steps % self.groups.stride > 0
        return AdvantageFeed(
            args,
            self.groups,
            keep=self._keep,
            advantages=self._advantages,
            add_columns=self._add_columns,
            log_for_trl=self._log_for_trl,
            is_separable=self.is_separable,
        )

    def _add_columns(self, examples: list[Example]) -> list[Example]:
        if not (self._needs_old or self.args.beta or self._teachers):
            return examples
        return self.runner.compute_columns(examples, self._other_logprobs)

    def _other_logprobs(self, examples: list[Example]) -> dict[str, Tensor]:
        """Return the log-probabilities under each other policy that the loss compares with."""
        columns = {OLD: self.runner.forward(self.model, examples).log_probs} if self._needs_old else {}
        if self.args.beta:
            with self.reference() as reference:
                columns[REFERENCE] = self.runner.forward(reference, examples).log_probs
        for name, teacher in self._teachers.items():
            columns[name] = self.runner.forward(teacher.model, examples, teacher.is_packed).log_probs
        return columns

    def size(self, example: Example) -> int:
        return 1

    def micro_batches(self, minibatch: Minibatch) -> list[list[Example]]:
        if not self.is_separable:
            return [minibatch.local_examples]
        learnt = list(compress(minibatch.local_examples, self._has_gradient(minibatch)))
        self.step_log.record({"skipped_ratio": 1 - len(learnt) / len(minibatch.local_examples)})
        return self.runner.split(learnt)

    def micro_batch_loss(self, model: Model, examples: list[Example], weight: float, minibatch: Minibatch) -> Tensor:
        batch = Batch(examples, self.args.device)
        options = {"output_router_logits": True} if self.aux_loss_enabled else {}
        output = self.runner.forward(model, examples, None, **options)
        logprobs = batch.by_row(output.log_probs)
        rows = self._rows(batch, minibatch, logprobs, batch.by_row(output.entropy), output.aux_loss)
        is_reported = SAMPLER in batch.columns and bool(batch.columns[SAMPLER].isfinite().any())
        has_sampler = is_reported and not self.has_dropout
        self.step_log.record(micro_batch_metrics(logprobs, rows, self.args, has_sampler))
        return self.mean_loss(logprobs, rows) * weight

    def _rows(
        self, batch: Batch, minibatch: Minibatch, logprobs: Tensor, entropy: Tensor, router_loss: Tensor | None
    ) -> Rows:
        """Return the inputs of the recipe's `loss` for one micro-batch."""
        columns = {name: batch.by_row(values) for name, values in batch.columns.items()}
        old = columns.get(OLD, logprobs.detach())
        reported = old if self.has_dropout else columns.get(SAMPLER, old)
        # The sequences of one rollout have shares that add up to 1, so each rollout counts once.
        all_numbers = [example["numbers"] for example in minibatch.global_examples]
        tokens = sum(numbers["length"] * numbers["share"] for numbers in all_numbers)
        rollouts = sum(numbers["share"] for numbers in all_numbers)
        loss_of_trl = partial(trl_loss, self.compute_loss, self.args, self.current_gradient_accumulation_steps)
        rows: Rows = Rows(
            completion_ids=batch.completion_ids,
            mask=batch.mask.long(),
            lengths=batch.numbers("length").clamp(min=1),
            advantages=batch.numbers("advantage"),
            entropy=entropy,
            old_logprobs=old,
            sampler_logprobs=reported.where(reported.isfinite() & batch.mask, old),
            reference_logprobs=columns.get(REFERENCE),
            columns=columns,
            mean_length=all_numbers[0]["mean_length"],
            local_mean_length=max(1, tokens) / rollouts,
            trl_loss=lambda logprobs: loss_of_trl(batch, rows, logprobs, router_loss),
        )
        return rows

    def mean_loss(self, logprobs: Tensor, rows: Rows) -> Tensor:
        loss = self._loss(logprobs, rows)
        if loss.shape not in ((), rows.advantages.shape):
            raise InputError(
                f"The recipe's loss is shaped {tuple(loss.shape)}. Return one value for each of its {len(logprobs)} "
                "rows, such as the sum over the tokens in rows.mask."
            )
        return loss.mean() + 0 * logprobs.sum()  # so that even a constant has a backward pass

    def _has_gradient(self, minibatch: Minibatch) -> list[bool]:
        """Say which examples the loss may give a gradient. Those with no advantage are tried on made-up values.

        The values range from sure to very surprising, so that a term which acts only past a threshold shows too.
        """
        examples = minibatch.local_examples
        has_gradient = torch.tensor(
            [bool(learnt_tokens(example) and example["numbers"]["advantage"]) for example in examples]
        )
        doubtful = [
            index for index, example in enumerate(examples) if learnt_tokens(example) and not has_gradient[index]
        ]
        if doubtful:
            batch = Batch([examples[index] for index in doubtful], self.args.device)
            varied = torch.rand(batch.mask.shape, generator=torch.Generator().manual_seed(0)).to(batch.device)
            for surprise in (1e-4 * varied, varied, 8 * varied, 15 + 15 * varied):
                logprobs = (-surprise * batch.mask).requires_grad_()
                entropy = (surprise * batch.mask).requires_grad_()
                with self.step_log.muted(), local_metrics(self.accelerator):
                    loss = self.mean_loss(logprobs, self._rows(batch, minibatch, logprobs, entropy, None))
                for gradient in torch.autograd.grad(loss, (logprobs, entropy), materialize_grads=True):
                    has_gradient[doubtful] |= (gradient * batch.mask).ne(0).any(1).cpu()
        return has_gradient.tolist()

    def _log_for_trl(self, groups: list[Group], advantages: list[float | None]) -> None:
        """Keep the counts and the table of completions that TRL's own trainer would."""
        rollouts = rollouts_of(groups)
        self.state.num_input_tokens_seen += sum(len(rollout.prompt_ids) + rollout.length for rollout in rollouts)
        self._metrics["train"]["num_tokens"] = [self.state.num_input_tokens_seen]
        self.step_log.record({"frac_reward_zero_std": fmean(not group.has_signal for group in groups)})
        if self.args.log_completions:
            prompts = [group.problem["prompt"] for group in groups for _ in group.rollouts]
            self._logs["prompt"] += prompts
            self._logs["completion"] += map(as_completion, prompts, (rollout.completion for rollout in rollouts))
            self._logs["advantages"] += (value or 0.0 for value in advantages)
            for index, name in enumerate(self.scorer.names):
                self._logs["rewards"][name] += (rollout.rewards[index] for rollout in rollouts)
            for name in {name for rollout in rollouts for name in rollout.extras}:
                self._logs["extra"][name] += (rollout.extras.get(name) for rollout in rollouts)

    def loop_state(self) -> State:
        return super().loop_state() | {name: getattr(self, name) for name in _ENTROPY_STATE}

    def set_loop_state(self, state: State) -> None:
        super().set_loop_state(state)
        for name in state.keys() & _ENTROPY_STATE:
            setattr(self, name, state[name])
