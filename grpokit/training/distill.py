"""Run a student and its teacher on the same tokens, for a loss that the recipe gives."""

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
    """The trainer of distillation.

    It takes a config and a plan, and then the arguments of TRL's `SFTTrainer`, whose loss it replaces.

    `loss` takes the student's logits, the teacher's, the labels, and which tokens came from the data.
    """

    def __init__(self, config: SharedConfig, plan: Plan, *, loss: Callable[..., Tensor], **kwargs: Any) -> None:
        super().__init__(config, plan, **kwargs)
        keys: Any = config  # distillation's own keys are declared in conf_train.py
        self._on_policy_share = keys.on_policy_share
        self._loss = loss
        self._teacher = load_teacher(config, self.runner, str(config.teacher_model_name))

    def from_rows(self, rows: list[Problem]) -> list[Example]:
        rng = random.Random(f"{self.args.seed} {self.state.global_step}")
        # The count is rounded at random, so that the share is right on average for any size of batch.
        count = int(len(rows) * self._on_policy_share + rng.random())
        groups = []
        if self.groups and count:
            groups = self.groups.collector.scored_groups(rows[:count], self.state)
            self.groups.log(groups, groups, self.state.global_step)
        given = [example for row in rows[len(groups) :] for example in conversation_examples(self.sampler.codec, row)]
        return given + [example for rollout in rollouts_of(groups) for example in rollout.examples()]

    def micro_batch_loss(self, model: Model, examples: list[Example], weight: float, minibatch: Minibatch) -> Tensor:
        device = self.args.device
        batch = padded(examples, self.sampler.codec, device)
        with torch.no_grad():
            teacher_logits, _ = label_logits(self._teacher.model, self._teacher.is_packed, **batch)
        logits, labels = label_logits(model, bool(self.token_budget), **batch)
        from_data = torch.tensor(  # only a sampled example has columns
            [float("columns" not in example) for example in examples for _ in range(learnt_tokens(example))],
            device=device,
        )
        width = min(logits.shape[1], teacher_logits.shape[1])  # a family's models may pad one vocabulary differently
        agreement = (logits.argmax(-1) == teacher_logits.argmax(-1)).float().mean()
        self.step_log.record({"teacher_agreement": agreement.item()})

        def chunk_loss(student: Tensor, teacher: Tensor, label_ids: Tensor, is_from_data: Tensor) -> Tensor:
            student, teacher = student[:, :width].float(), teacher[:, :width].float()
            return self._loss(student, teacher, label_ids.clamp(max=width - 1), is_from_data).sum()

        # The loss is taken in chunks that the backward pass computes again, so that only the logits are kept.
        chunk_size = max(1, CHUNK_LOGITS // width)
        chunks = zip(*(tensor.split(chunk_size) for tensor in (logits, teacher_logits, labels, from_data)), strict=True)
        losses = [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(losses).sum() * weight / len(labels)
