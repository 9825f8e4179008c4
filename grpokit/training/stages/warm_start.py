"""The trainer of the supervised warm start.

It learns the chosen replies, while a KL term keeps the model close to its untouched self on ordinary prompts.
"""

import math
import random
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerState

from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.data.retain import retain_rows
from grpokit.evaluation.likelihood import label_logits_of
from grpokit.evaluation.ordinary_prompts import ordinary_replies
from grpokit.forward.logprobs import label_logits
from grpokit.forward.micro_batches import padded
from grpokit.ranks import map_over_ranks
from grpokit.rollout.groups import rollouts_of
from grpokit.rollout.sampler import Sampler
from grpokit.timing import SECONDS_BETWEEN_LINES, clock
from grpokit.tokens.examples import Example, learnt_tokens
from grpokit.training.feeds import Feed, StepInfo
from grpokit.training.micro_batch_runner import MicroBatchRunner
from grpokit.training.schedule import first_rate
from grpokit.training.stages.budget import Deadline
from grpokit.training.stages.validation import Score
from grpokit.training.step_trainer import StepTrainer
from grpokit.training.update import Minibatch, local_share
from grpokit.types import Model, State, TrlConfig
from grpokit.user_code import auto_rules

RETAINED_TOKENS = 32  # of each ordinary reply
LIKELIEST = 32  # the tokens whose probabilities are kept at each position; all others count as one


def retained_examples(sampler: Sampler, config: SharedConfig, most: int) -> list[Example]:
    """Return the untouched model's replies to ordinary prompts, each with its likeliest tokens at every position.

    With those, the KL to the untouched model can be computed without a copy of it.
    """
    rows = retain_rows(config)[0]
    chosen_rows = random.Random(config.seed).sample(rows, min(most, len(rows)))
    groups = ordinary_replies(sampler, chosen_rows, RETAINED_TOKENS, config)
    examples = [rollout.examples()[0] for rollout in rollouts_of(groups)]

    def likeliest(logits: Tensor, _: Tensor) -> dict[str, list[Any]]:
        top = logits.float().log_softmax(-1).topk(min(LIKELIEST, logits.shape[1] - 1))
        return {"top_ids": top.indices.tolist(), "top_logprobs": top.values.tolist()}

    columns = map_over_ranks(lambda local: label_logits_of(sampler, local, likeliest), examples)
    return [example | {"columns": found} for example, found in zip(examples, columns, strict=True)]


def kl_from_untouched(logits: Tensor, top_ids: Tensor, top_logprobs: Tensor) -> Tensor:
    """Return the KL at each position, over the untouched model's likeliest tokens and all the others as one."""
    logprobs = logits.float().log_softmax(-1).gather(1, top_ids)
    rest = (1 - logprobs.exp().sum(1)).clamp(min=1e-6)
    untouched_rest = (1 - top_logprobs.exp().sum(1)).clamp(min=1e-6)
    over_likeliest = (top_logprobs.exp() * (top_logprobs - logprobs)).sum(1)
    return over_likeliest + untouched_rest * (untouched_rest.log() - rest.log())


@dataclass
class Batches:
    """The data of the supervised steps, and how much of it each step takes."""

    size: int  # the number of replies in a step
    example: Callable[[int], Example | None]  # makes the example of a reply, unless it is too long
    replies: int  # the number of replies in all
    retained: list[Example]  # the untouched model's replies to ordinary prompts
    retained_size: int  # the number of those in a step


@dataclass
class WarmSchedule:
    """The schedule of the supervised steps: their learning rates, when they are validated, and when they end.

    It follows from the validation scores so far.
    """

    steps_per_epoch: int
    planned: int | None  # the number of steps, or None where validation decides it
    takes_working: bool
    scores: list[Score]
    deadline: Deadline

    def __post_init__(self) -> None:
        self._rules = auto_rules()
        self.most: int = self.planned or self._rules.most_warm_steps(self.steps_per_epoch)

    def _cooldown(self) -> tuple[int, int]:
        """Return the steps at which the learning rate starts to fall, and at which it reaches 0."""
        plateau = None if self.planned else self._rules.plateau(self.scores, self.takes_working)
        return self._rules.cooldown(plateau, self.most)

    def share(self, step: int) -> float:
        """Return a step's share of the peak rate. It falls towards the last step, or the deadline if that is nearer."""

        def falling(step: float, start: int, end: int) -> float:
            return max(0, end - step) / max(1, end - start)

        by_clock = falling(self.deadline.used * self.most, *self._rules.cooldown(None, self.most))
        warm_up = (step + 1) / self._rules.WARM_UP_STEPS
        by_steps = falling(step, *self._cooldown())
        return min(warm_up, 1, by_steps, by_clock)

    def most_seconds(self, step: int, step_seconds: float) -> float:
        """Return how long the remaining steps take at most."""
        return min((self._cooldown()[1] - step) * step_seconds, self.deadline.seconds_left)

    def is_score_due(self, step: int) -> bool:
        is_open = not self.planned and step <= self._cooldown()[0]
        return is_open and step in self._rules.warm_score_steps(self.steps_per_epoch, self.most, self.takes_working)

    def why_finished(self, state: TrainerState) -> str | None:
        is_over = state.global_step >= self._cooldown()[1]
        return "The validation rows show that the warm start has done its part." if is_over else None


class _WarmFeed(Feed):
    """The feed of the warm start. Each step has a minibatch of ordinary prompts, and one of replies."""

    def __init__(self, args: TrlConfig, batches: Batches) -> None:
        super().__init__(args, args.max_steps)
        self._batches = batches

    def _indices(self, total: int, size: int, step: int) -> list[int]:
        """Return a step's part of an endless run of shuffled epochs."""
        first, skipped = divmod(step * size, total)
        epochs = (random.Random(f"{self._args.seed} {epoch}").sample(range(total), total) for epoch in count(first))
        return list(islice((index for epoch in epochs for index in epoch), skipped, skipped + size))

    def minibatches(self, step: StepInfo, state: State) -> tuple[list[Minibatch], State]:
        batches, args = self._batches, self._args
        reply_indices = self._indices(batches.replies, batches.size, step.number)
        taught = list(filter(None, map(batches.example, reply_indices)))
        retained = []
        if batches.retained:
            indices = self._indices(len(batches.retained), batches.retained_size, step.number)
            retained = [batches.retained[index] for index in indices]
        minibatches = []
        for examples in (retained, taught):
            normaliser = max(1, sum(map(learnt_tokens, examples))) / args.world_size
            minibatches.append(Minibatch(local_share(examples, args), examples, normaliser))
        return minibatches, state


class WarmStartTrainer(StepTrainer, Trainer):
    """The trainer of the supervised steps. It has the main trainer's model and sharding, and a folder of its own."""

    def __init__(
        self, config: SharedConfig, main: MicroBatchRunner, folder: Path, batches: Batches, schedule: WarmSchedule
    ) -> None:
        self.run_config, self.plan, self.codec = config, main.plan, main.codec
        self.token_budget = main.plan.token_budget if main.is_packed else None
        args = copy(main.args)
        args.output_dir = str(folder)
        args.report_to = []
        args.logging_steps = math.inf
        args.sync_ref_model = False
        args.learning_rate = auto_rules().warm_rate(first_rate(main.policy))
        args.adam_beta1 = 0.9
        args.max_steps = schedule.most
        args.lr_scheduler_type = "constant"  # `schedule` takes its place
        args.lr_scheduler_kwargs = {}
        args.deepspeed_plugin = None  # accelerate hands on the first trainer's, and refuses a second
        super().__init__(model=main.policy, args=args, processing_class=main.codec.processor or main.codec.tokenizer)
        self.feed = _WarmFeed(args, batches)
        self._schedule = schedule
        self._losses: list[float] = []  # since the last line of progress
        self._shown_at = time.monotonic()

    def create_scheduler(self, num_training_steps: int, optimizer: object = None) -> Any:
        schedule = super().create_scheduler(num_training_steps, optimizer)
        # A checkpoint would store the fields of anything that is not a plain function.
        schedule.lr_lambdas = [lambda step: self._schedule.share(step)] * len(schedule.lr_lambdas)
        return schedule

    def take_step(self, model: Model) -> Tensor:
        self.refresh_rates()  # the latest validation score may have changed the schedule
        loss = super().take_step(model)
        self._losses.append(loss.item())
        step = self.state.global_step + 1
        seconds = time.monotonic() - self._shown_at
        if seconds >= SECONDS_BETWEEN_LINES:
            left = clock(self._schedule.most_seconds(step, seconds / len(self._losses)))
            note(f"Supervised step {step}: loss {fmean(self._losses):.3f}, at most {left} left")
            self._losses = []
            self._shown_at = time.monotonic()
        return loss

    def micro_batch_loss(self, model: Model, examples: list[Example], weight: float, minibatch: Minibatch) -> Tensor:
        """Return the likelihood loss of replies to learn, or the KL to the untouched model on ordinary prompts."""
        if "top_ids" not in examples[0].get("columns", {}):
            return -self.runner.forward(model, examples).log_probs.mean() * weight
        with self.accelerator.autocast():
            logits, _ = label_logits(model, bool(self.token_budget), **padded(examples, self.codec, self.args.device))
        top_ids, top_logprobs = (
            torch.tensor([value for example in examples for value in example["columns"][name]], device=logits.device)
            for name in ("top_ids", "top_logprobs")
        )
        return kl_from_untouched(logits, top_ids, top_logprobs).mean() * weight
