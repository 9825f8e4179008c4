"""Runs a student and its teacher on the same tokens, for a loss that the recipe gives."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpokit.config.shared_config import SharedConfig
from grpokit.data.problems import Problem
from grpokit.forward.chunked_head import CHUNK_LOGITS
from grpokit.forward.logprobs import label_logits
from grpokit.forward.micro_batches import padded
from grpokit.models.plan import Plan
from grpokit.rollout.groups import rollouts_of
from grpokit.tokens.examples import Example, conversation_examples, learnt_tokens
from grpokit.training.recipe_trainer import RecipeTrainer
from grpokit.training.sft import SFTTrainer
from grpokit.training.teacher import load_teacher
from grpokit.training.update import Minibatch
from grpokit.types import Model


class DistillTrainer(RecipeTrainer, SFTTrainer):
    """Takes a config and a plan, and then the arguments of TRL's `SFTTrainer`, whose loss it replaces.

    `loss` takes the student's logits, the teacher's, the labels, and which tokens came from the data.
    """

    def __init__(self, config: SharedConfig, plan: Plan, *, loss: Callable[..., Tensor], **kwargs: Any) -> None:
        super().__init__(config, plan, **kwargs)
        keys: Any = config  # distillation's own are in conf_train.py
        self._on_policy_share = keys.on_policy_share
        self._loss, self._teacher = loss, load_teacher(config, self.runner, str(config.teacher_model_name))

    def from_rows(self, rows: list[Problem]) -> list[Example]:
        rng = random.Random(f"{self.args.seed} {self.state.global_step}")
        share, groups = self._on_policy_share, []
        if self.groups and (count := int(len(rows) * share + rng.random())):  # right on average, in any batch
            groups = self.groups.collector.scored_groups(rows[:count], self.state)
            self.groups.log(groups, groups, self.state.global_step)
        given = [example for row in rows[len(groups) :] for example in conversation_examples(self.sampler.codec, row)]
        return given + [example for rollout in rollouts_of(groups) for example in rollout.examples()]

    def micro_batch_loss(self, model: Model, examples: list[Example], weight: float, minibatch: Minibatch) -> Tensor:
        batch = padded(examples, self.sampler.codec, device := self.args.device)
        with torch.no_grad():
            taught, _ = label_logits(*self._teacher, **batch)
        logits, labels = label_logits(model, bool(self.token_budget), **batch)
        from_data = torch.tensor(  # only a sampled example has columns
            [float("columns" not in e) for e in examples for _ in range(learnt_tokens(e))], device=device
        )
        width = min(logits.shape[1], taught.shape[1])  # a family's models may pad one vocabulary differently
        self.step_log.record({"teacher_agreement": (logits.argmax(-1) == taught.argmax(-1)).float().mean().item()})

        def chunk_loss(own: Tensor, theirs: Tensor, chosen: Tensor, given: Tensor) -> Tensor:
            return self._loss(
                own[:, :width].float(), theirs[:, :width].float(), chosen.clamp(max=width - 1), given
            ).sum()

        # In chunks that are computed again for the backward pass, so that only the logits themselves are kept.
        chunks = zip(
            *(each.split(max(1, CHUNK_LOGITS // width)) for each in (logits, taught, labels, from_data)), strict=True
        )
        return (
            torch.stack([checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()
            * weight
            / len(labels)
        )
