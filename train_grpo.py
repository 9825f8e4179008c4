"""Teach a language model to reason with GRPO.

    python train_grpo.py --config configs/demo.yaml [--key value ...]
    torchrun --nproc_per_node 2 train_grpo.py --config F

Each step samples a group of completions for each prompt, and scores them with the functions in rewards/.
Three methods below then decide what is learnt, and they run as written on every backend:

    keep        whether a group is learnt from
    advantages  how much better each completion is than the rest of its group
    loss        how to make the better ones likelier

By default the loss differs from the original GRPO as DAPO does: there is no KL penalty, and every token weighs the
same, however long its completion is. Only a LoRA adapter is trained. docs/algorithm.md shows four edits.
What you leave unset, such as the learning rate and a warm start, follows the rules in auto_rules.py.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import grpokit  # its names load on first use, so --help and config errors never wait for torch
from conf_train import Config, load_config

if TYPE_CHECKING:
    from torch import Tensor

    from grpokit import Dataset, Group, Model, Progress, Rows, Tokenizer, TrlConfig


def spread(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Return the standard deviation without the NaNs, and a little more, so that it can be divided by."""
    squares = (values - values.nanmean(dim, keepdim=True)).square().nansum(dim, keepdim=True)
    return (squares / (values.isfinite().sum(dim, keepdim=True) - 1)).sqrt() + 1e-4


class ModelTrainer(grpokit.Recipe):
    """The recipe: load_model, load_data, train, save_model. `self.args` is what `trl_config` returns."""

    name = "grpo"
    config: Config

    extract_xml_answer = grpokit.FromRewards()
    count_xml = grpokit.FromRewards()
    xmlcount_reward_func = grpokit.FromRewards()
    soft_format_reward_func = grpokit.FromRewards()
    strict_format_reward_func = grpokit.FromRewards()
    int_reward_func = grpokit.FromRewards()
    correctness_reward_func = grpokit.FromRewards()

    def keep(self, group: Group) -> bool:
        """Say whether to learn from a scored group. Dynamic sampling replaces those that are dropped."""
        return group.has_signal or not self.config.dynamic_sampling

    def advantages(self, rewards: Tensor, totals: Tensor) -> Tensor:
        """Return each completion's advantage, shaped (groups, completions).

        `rewards` is (groups, completions, rewards), and `totals` is its weighted sum. NaN marks what is left out.
        """
        args = self.args
        if args.multi_objective_aggregation != "sum_then_normalize":
            return grpokit.trl_advantages(rewards, totals, args)

        advantages = totals - totals.nanmean(1, keepdim=True)
        if args.scale_rewards != "none":
            advantages = advantages / spread(totals, 1 if args.scale_rewards == "group" else (0, 1))
        return advantages.nan_to_num()  # a completion that is left out is neither better nor worse

    def loss(self, logprobs: Tensor, rows: Rows) -> Tensor:
        """Return each completion's loss, shaped (rows,). The step takes their mean. `logprobs` is (rows, tokens)."""
        args = self.args
        if grpokit.needs_trl_loss(args):  # sapo, luspo, vespo, and some of trl_options, such as entropy_coef
            return rows.trl_loss(logprobs)

        # How much likelier each token has become since it was sampled. With fresh rollouts, the ratio is 1.
        log_ratio = logprobs - rows.old_logprobs
        if args.importance_sampling_level == "sequence":  # GSPO has one ratio for the whole completion
            log_ratio = ((log_ratio * rows.mask).sum(1) / rows.lengths)[:, None]
        ratio, advantages = log_ratio.exp(), rows.advantages[:, None]

        # Follow the advantage, but not far from the policy that sampled.
        if args.loss_type == "cispo":  # it caps a token's weight, and keeps its gradient
            losses = -ratio.detach().clamp(max=args.epsilon_high) * advantages * logprobs
        else:
            clipped = ratio.clamp(1 - args.epsilon, 1 + args.epsilon_high)
            losses = -(ratio.clamp(max=args.delta or math.inf) * advantages).minimum(clipped * advantages)

        # The sampler rounds differently from the trainer. Weigh each token by that gap, up to a cap.
        if args.vllm_importance_sampling_correction:
            gap = (rows.old_logprobs - rows.sampler_logprobs).exp()
            losses = losses * gap.clamp(args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max)

        # Stay near the policy that the run started from, by an estimate of KL that is never negative.
        if rows.reference_logprobs is not None:
            drift = rows.reference_logprobs - logprobs
            kl = drift.exp() - drift - 1
            losses = losses + args.beta * kl * (ratio if args.use_bias_correction_kl else 1)

        # The loss types differ in what a completion's sum is divided by.
        length = {
            "dapo": rows.mean_length,  # every token weighs the same
            "cispo": rows.mean_length,
            "bnpo": rows.local_mean_length,  # the same, within each rank
            "grpo": rows.lengths,  # every completion weighs the same
            "dr_grpo": args.max_completion_length,  # a constant, which favours no length
        }[args.loss_type]
        return (losses * rows.mask).sum(1) / length

    def trl_config(self) -> TrlConfig:
        """Return TRL's `GRPOConfig`. The library adds the optimiser, the schedule, sampling and `trl_options`."""
        config, plan = self.config, self.plan
        return grpokit.grpo_arguments(
            config,
            plan,
            # Advantages
            num_generations=config.num_generations,
            reward_weights=config.reward_weights,
            scale_rewards=config.scale_rewards,
            # Loss
            loss_type=config.loss_type,
            beta=config.beta,
            mask_truncated_completions=config.mask_truncated_completions,
            # Clipping, which matters once a rollout serves more than one update
            num_iterations=config.num_iterations,
            importance_sampling_level=config.importance_sampling_level,
            epsilon=config.epsilon,
            epsilon_high=config.epsilon_high,
            delta=config.delta,
        )

    def make_trainer(self, model: Model, tokenizer: Tokenizer, train_set: Dataset) -> grpokit.GroupTrainer:
        """Build TRL's `GRPOTrainer`, with faster rollouts and updates."""
        self.args = self.trl_config()
        return grpokit.GroupTrainer(
            self.config,
            self.plan,
            model=model,
            processing_class=tokenizer,
            args=self.args,
            train_dataset=train_set,
            reward_funcs=self.load_rewards(),
            keep=self.keep,
            advantages=self.advantages,
            loss=self.loss,
        )

    def train(self, model: Model, tokenizer: Tokenizer, dataset: Dataset, progress: Progress | None = None) -> Model:
        """Train, or continue a run, and judge the result. `progress` is called with each logged step's metrics."""
        train_set, held_out = self.check(dataset)
        trainer = self.make_trainer(model, tokenizer, train_set)
        with self.start(trainer, train_set, held_out, progress) as run:
            run.score("before")
            grpokit.first_signal(run)  # supervised steps, where they help and cost the model no reasoning
            run.train()  # GRPO, until the validation rows stop gaining
            run.keep_best()  # earlier weights, if those rows show the last ones to be worse
            run.score("after")  # and the verdict
        return model


def main(config: Config | None = None) -> None:
    with grpokit.exit_on_error():
        config = config or load_config()
        trainer = ModelTrainer(config)
        dataset = trainer.load_data(config.train_data_path)
        trainer.check(dataset)  # before any weights load
        model, tokenizer = trainer.load_model()
        model = trainer.train(model, tokenizer, dataset)
        trainer.save_model(model, tokenizer, config.save_path)


if __name__ == "__main__":
    main()
