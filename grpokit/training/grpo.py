"""TRL's `GRPOTrainer`, with our rollouts, our metrics and our guards."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from grpokit.config.keys import SharedConfig
from grpokit.console import note
from grpokit.data.problems import Problem
from grpokit.data.tokens import PromptCodec, fitting_rows
from grpokit.errors import InputError
from grpokit.models.plan import Plan
from grpokit.models.source import prompt_limit
from grpokit.ranks import rank_slice
from grpokit.rollout.sampler import make_sampler
from grpokit.scoring.rewards import Reward, RewardError, as_completion
from grpokit.training.base import RecipeTrainer
from grpokit.training.groups import Group, Rollout, answer_metrics, logged_samples, raise_on_all_ranks, scored_groups
from grpokit.training.passes import Batch
from grpokit.training.selection import PromptSelector
from grpokit.training.update import RegroupingTrainer
from grpokit.types import Dataset, Model, Tokenizer
from grpokit.upstream.workarounds import EpochSampler


def _deferring(reward: Reward, faults: list[RewardError]) -> Callable[..., Any]:
    """Hold a reward's fault until the ranks have met."""

    def call(**arguments: Any) -> Any:
        try:
            return reward(**arguments)
        except RewardError as error:
            faults.append(error)
            return [0.0] * len(arguments["completions"])

    return call


class GroupTrainer(RecipeTrainer, RegroupingTrainer):
    """Takes GRPO's config and a plan, and then the arguments of TRL's `GRPOTrainer`."""

    def __init__(
        self,
        config: SharedConfig,
        plan: Plan,
        *,
        model: Model,
        processing_class: Tokenizer,
        args: Any,
        train_dataset: Dataset,
        **trl: Any,
    ) -> None:
        lengths = PromptCodec(processing_class, config).lengths(list(train_dataset["prompt"]))
        train_dataset = train_dataset.select(fitting_rows(lengths, prompt_limit(config, model.config), "training"))
        if len(train_dataset) < (needed := args.generation_batch_size // args.num_generations):
            raise InputError(
                f"One rollout takes {needed} prompts, and the data has {len(train_dataset)}. "
                "Add problems, or lower per_device_train_batch_size or gradient_accumulation_steps."
            )

        super().__init__(
            config, model=model, processing_class=processing_class, args=args, train_dataset=train_dataset, **trl
        )
        self.rewards = [reward for reward in self.reward_funcs if isinstance(reward, Reward)]
        self._faults: list[RewardError] = []
        self.reward_funcs: list[Any] = [
            _deferring(f, self._faults) if f in self.rewards else f for f in self.reward_funcs
        ]
        self._selector = PromptSelector(train_dataset, config)
        self.sampler = make_sampler(config, plan, model, processing_class, getattr(self, "vllm_generation", None))
        self.eos_token_ids = list(self.sampler.sampling.end_tokens)  # TRL tells by these what was cut off
        self.token_budget, self.padded_budget = self._choose_token_budget(plan), config.max_tokens_per_pass
        self.announce(plan)

    def _choose_token_budget(self, plan: Plan) -> int | None:
        if self.is_unsloths:
            return None
        if reason := self.sampler.why_not_packed or (not self.can_regroup and "the loss has an entropy or router term"):
            note(f"The update takes TRL's plain, padded path, because {reason}.")
            return None
        return plan.token_budget

    def _score(self, rows: list[Problem], rollouts: list[Rollout]) -> None:
        """Rewards get our text, so they see what evaluation does."""
        prompts = [row["prompt"] for row in rows]
        replies = [as_completion(prompt, rollout.text) for prompt, rollout in zip(prompts, rollouts, strict=True)]
        self._faults.clear()
        rewards = super()._calculate_rewards(rows, prompts, replies, [r.completion.token_ids for r in rollouts]).cpu()
        raise_on_all_ranks(self._faults)
        totals = (rewards * self.reward_weights.cpu()).nansum(1)
        of_all_ranks = list(zip(rewards.tolist(), totals.tolist(), strict=True))
        for rollout, (values, total) in zip(rollouts, rank_slice(of_all_ranks), strict=True):
            rollout.rewards, rollout.reward = values, total

    def _roll_out(self, problems: list[Problem]) -> list[Group]:
        return scored_groups(self, problems, self.num_generations, self._score)

    def _sample_groups(self, problems: list[Problem]) -> list[Group]:
        """A group for each problem, and under dynamic sampling more, until as many have a signal."""
        config, ranks = self.run_config, self.accelerator.num_processes
        unit = ranks // math.gcd(ranks, self.num_generations)  # of groups, for equal shares
        groups = self._roll_out(self._selector.screen(problems, self._step))
        for _ in range(config.recipe_keys.dynamic_sampling_rounds if config.recipe_keys.dynamic_sampling else 0):
            if (missing := len(problems) - sum(group.has_signal for group in groups)) > 0:
                groups += self._roll_out(self._selector.draw(math.ceil(missing / unit) * unit))
        for group in groups:
            self._selector.record(group.problem, group.has_signal)
        return groups

    def _generate_and_score_completions(self, inputs: list[Problem]) -> Batch:
        """Sample first, so that TRL computes advantages and references only for the groups that are kept."""
        problems = gather_object(inputs)[:: self.num_generations]
        kept = groups = self._sample_groups(problems)
        if len(groups) > len(problems):
            kept = sorted(groups, key=lambda group: not group.has_signal)[: len(problems)]
        self._kept = [rollout for group in kept for rollout in group.rollouts]
        own_groups = rank_slice([group for group in kept for _ in group.rollouts])
        batch = super()._generate_and_score_completions([group.problem for group in own_groups])
        if self.multi_objective_aggregation == "sum_then_normalize":
            # The mean of equal rewards can be off by a rounding error, which scaling would blow up.
            batch["advantages"] *= batch["advantages"].new_tensor([group.has_signal for group in own_groups])
        for rollout, advantage in zip(self._kept, self.accelerator.gather(batch["advantages"]).tolist(), strict=True):
            rollout.advantage = advantage
        self._record(groups)
        return batch

    def _record(self, groups: list[Group]) -> None:
        self.record(
            answer_metrics([rollout for group in groups for rollout in group.rollouts])
            | {
                "signal_rate": fmean(group.has_signal for group in groups),
                "all_wrong_signal_rate": fmean(g.has_signal and not any(r.correct for r in g.rollouts) for g in groups),
                "groups_sampled": len(groups),
                "prompts_skipped": self._selector.skipped,
            }
        )
        first = len(self.latest_samples) // self.num_generations
        self.latest_samples += logged_samples(groups, self.reward_func_names, self.state.global_step + 1, first)

    # TRL asks for completions and rewards through these three, and gets those of the kept groups.

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self.sampler.codec.encode(prompts), None, {}

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        completions = [rollout.completion for rollout in rank_slice(self._kept)]
        logprobs = [done.logprobs for done in completions]
        return [done.token_ids for done in completions], None if None in logprobs else logprobs

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        return torch.tensor([rollout.rewards for rollout in self._kept], device=self.accelerator.device)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return EpochSampler(super()._get_train_sampler(*args, **kwargs), lambda: int(self.state.epoch or 0))

    def loop_state(self) -> dict[str, Any]:
        is_spent = self._step % (self.args.steps_per_generation * self.num_iterations) == 0
        return (
            super().loop_state()
            | {
                "_step": self._step,
                "_buffered_inputs": None if is_spent else self._buffered_inputs,
                "streaks": dict(self._selector.streaks),
            }
            | {name: getattr(self, name) for name in ("entropy_coef", "_last_world_entropy") if hasattr(self, name)}
        )

    def set_loop_state(self, state: dict[str, Any]) -> None:
        super().set_loop_state(state)
        self._selector.streaks = state.pop("streaks")
        for name in self.loop_state().keys() & state.keys():
            setattr(self, name, state[name])
