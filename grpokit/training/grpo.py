"""TRL's `GRPOTrainer`, with our rollouts, our metrics and our guards."""

import time
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import PrinterCallback

from grpokit.answers.judge import is_correct
from grpokit.config.keys import SharedConfig
from grpokit.console import note
from grpokit.data.tokens import PromptCodec, fitting_rows
from grpokit.errors import InputError
from grpokit.models.libraries import hushed
from grpokit.models.plan import Plan
from grpokit.models.source import prompt_limit
from grpokit.rollout.sampler import make_sampler
from grpokit.rollout.vllm import explained_vllm_start
from grpokit.training.passes import Batch
from grpokit.training.rewards import Reward, RewardError, as_completion
from grpokit.training.update import RegroupingTrainer
from grpokit.upstream import (
    adapter_precision_kept,
    load_checkpoint_adapter,
    load_onto_numbered_cpus,
    supply_logprob_function,
)


def _deferring(reward: Reward, faults: list[RewardError]) -> Callable[..., Any]:
    """Hold a reward's fault until the ranks have met, so that all of them save and stop together."""

    def call(**arguments: Any) -> Any:
        try:
            return reward(**arguments)
        except RewardError as error:
            faults.append(error)
            return [0.0] * len(arguments["completions"])

    return call


class GroupTrainer(RegroupingTrainer):
    """Takes a config and a plan, and then the arguments of TRL's `GRPOTrainer`."""

    def __init__(
        self,
        config: SharedConfig,
        plan: Plan,
        *,
        model: Any,
        processing_class: Any,
        args: Any,
        train_dataset: Any,
        **trl: Any,
    ) -> None:
        self.run_config = config
        self.latest_samples: list[dict[str, Any]] = []  # of the rollouts since someone last cleared this
        lengths = PromptCodec(processing_class, config).lengths(list(train_dataset["prompt"]))
        train_dataset = train_dataset.select(fitting_rows(lengths, prompt_limit(config, model.config), "training"))
        if len(train_dataset) < (needed := args.generation_batch_size // args.num_generations):
            raise InputError(
                f"One rollout takes {needed} prompts, and the data has {len(train_dataset)}. "
                "Add problems, or lower per_device_train_batch_size or gradient_accumulation_steps."
            )

        supply_logprob_function(model.device)
        with hushed(config.verbose), explained_vllm_start(), adapter_precision_kept(model):
            super().__init__(
                model=model, processing_class=processing_class, args=args, train_dataset=train_dataset, **trl
            )
        self.remove_callback(PrinterCallback)
        self.sampler = make_sampler(config, plan, model, processing_class, getattr(self, "vllm_generation", None))
        self.token_budget = self._choose_token_budget(plan)
        note(
            f"Training on {plan.device} with backend {plan.backend}, dtype {plan.dtype}"
            f"{', a 4-bit base' if config.load_in_4bit else ''} and rollout_engine {self.sampler.engine.name}."
        )

    def _choose_token_budget(self, plan: Plan) -> int | None:
        if self.is_unsloths:
            return None
        if obstacle := self.sampler.obstacle or (not self.can_regroup and "the loss has an entropy or router term"):
            note(f"The update takes TRL's plain, padded path, because {obstacle}.")
            return None
        return plan.token_budget

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self.sampler.codec.encode(prompts), None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        started = time.perf_counter()
        with hushed(self.run_config.verbose):
            completions = self.sampler.engine.generate(prompt_ids, self.sampler.sampling)
        self._metrics["train"]["time/rollout"].append(time.perf_counter() - started)
        self._texts = [
            self.sampler.text(ids, done.token_ids) for ids, done in zip(prompt_ids, completions, strict=True)
        ]
        logprobs = [done.logprobs for done in completions]
        return [done.token_ids for done in completions], None if None in logprobs else logprobs

    def _calculate_rewards(
        self, inputs: list[dict[str, Any]], prompts: list[Any], completions: list[Any], ids: Any
    ) -> Tensor:
        started = time.perf_counter()
        # Our text, not TRL's, so that rewards and evaluation judge the same thing.
        replies = list(map(as_completion, prompts, self._texts))
        functions: list[Any] = self.reward_funcs
        faults: list[RewardError] = []
        self.reward_funcs: list[Any] = [_deferring(f, faults) if isinstance(f, Reward) else f for f in functions]
        try:
            rewards = super()._calculate_rewards(inputs, prompts, replies, ids)  # (completions of all ranks, rewards)
        finally:
            self.reward_funcs = functions
        if messages := gather_object(list(map(str, faults))):
            raise RewardError(messages[0]) from next(iter(faults), None)
        layout = self.run_config.answer_format
        samples = gather_object(
            [
                {
                    "step": self.state.global_step + 1,
                    "prompt": row["prompt"],
                    "completion": text,
                    "answer": row.get("answer"),
                    "correct": is_correct(text, row.get("answer"), layout.answer_tag),
                    "formatted": layout.matches(text),
                }
                for row, text in zip(inputs, self._texts, strict=True)
            ]
        )
        for sample, values in zip(samples, rewards.tolist(), strict=True):
            sample["rewards"] = {
                name: None if value != value else value
                for name, value in zip(self.reward_func_names, values, strict=True)
            }
        self._rollout_samples, self._rollout_rewards = samples, rewards
        self._metrics["train"]["time/reward"].append(time.perf_counter() - started)
        return rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        random_state = torch.get_rng_state()
        try:
            batch = super()._generate_and_score_completions(inputs)
        except RewardError as error:
            torch.set_rng_state(random_state)  # so that the run continues with this same rollout
            self._save_checkpoint(self.model, None)
            self.accelerator.wait_for_everyone()
            step = self.state.global_step
            raise RewardError(f"{error} The run is saved at step {step}; the same command continues it.") from error
        samples, rewards = self._rollout_samples, self._rollout_rewards
        totals = (rewards * self.reward_weights.to(rewards.device)).nansum(1).view(-1, self.num_generations)
        has_signal = (totals != totals[:, :1]).any(1)
        if self.multi_objective_aggregation == "sum_then_normalize":
            # The mean of equal rewards can be off by a rounding error, which scaling would blow up.
            own_rows = has_signal.repeat_interleave(self.num_generations).view(self.accelerator.num_processes, -1)
            batch["advantages"] = batch["advantages"] * own_rows[self.accelerator.process_index]

        advantages = self.accelerator.gather(batch["advantages"]).tolist()
        for sample, total, advantage in zip(samples, totals.flatten().tolist(), advantages, strict=True):
            sample |= {"reward": total, "advantage": advantage}
        self.latest_samples += samples
        correct = totals.new_tensor([sample["correct"] for sample in samples]).view_as(totals)
        for name, values in {
            "accuracy": correct,
            "format_rate": totals.new_tensor([sample["formatted"] for sample in samples]),
            "signal_rate": has_signal.float(),
            "all_wrong_signal_rate": (has_signal & (correct.sum(1) == 0)).float(),
        }.items():
            self._metrics["train"][name].append(values.mean().item())
        return batch

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Runs just before the optimiser's step. In float16, the gradient scaler skips such steps itself."""
        grad_norm = super()._get_grad_norm(model, grad_norm)
        if self.accelerator.scaler is None and not torch.as_tensor(grad_norm).isfinite():
            raise FloatingPointError(
                f"The gradient of step {self.state.global_step + 1} is not finite, so it was not applied. "
                "Lower learning_rate, or use a wider dtype."
            )
        return grad_norm

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_onto_numbered_cpus()
        load_checkpoint_adapter(self.model, resume_from_checkpoint)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write a README.md into the run folder, over any that is there."""
