"""Turn a batch into forward passes whose losses add up to the recipe's, however the rows are split."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from grpokit.data.examples import Example
from grpokit.data.passes import padded
from grpokit.errors import InputError
from grpokit.models.forward import token_logprobs
from grpokit.ranks import evened
from grpokit.training.backward import Pass
from grpokit.training.metrics import pass_metrics
from grpokit.training.rows import Batch, Rows
from grpokit.training.trl_algorithm import trl_loss
from grpokit.types import Model
from grpokit.upstream.workarounds import local_metrics

if TYPE_CHECKING:
    from grpokit.training.grpo import GroupTrainer

Loss = Callable[[Tensor, Rows], Tensor]


def _places(examples: list[Example]) -> list[int]:
    return [example["row"] for example in examples]


@dataclass
class Update:
    """Of one step. `model` is the trainer's, as DDP or DeepSpeed wraps it."""

    trainer: "GroupTrainer"
    model: Model
    loss: Loss

    def passes(self, batch: Batch) -> list[Pass]:
        examples = batch.examples()
        if not self.trainer.regroups:
            return [self._pass(batch, examples)]
        learnt = [example for example, has in zip(examples, self._has_gradient(batch), strict=True) if has]
        self.trainer.record({"skipped_ratio": 1 - len(learnt) / len(batch)})
        return [self._pass(batch, part) for part in self.trainer.split(learnt)]

    def filler(self, batch: Batch, is_alone: bool) -> Pass:
        """The shortest row. Only where no other pass runs does it supply the step's metrics."""
        shortest = int(batch.lengths.masked_fill(~batch.mask.any(1), batch.mask.shape[1] + 1).argmin())
        examples, loss = self._pass(batch, [batch.examples()[shortest]])
        return Pass(examples, loss if is_alone else self.trainer.unrecorded()(loss))

    @torch.no_grad()
    def logprobs_under(self, model: Model, batch: Batch) -> Tensor:
        examples, found = batch.examples(), torch.zeros_like(batch.mask, dtype=torch.float32)
        for part in evened(self.trainer.split(examples), examples[:1]):
            found[_places(part)] = batch.select(_places(part)).of_completions(self._forward(model, part).log_probs)
        return found

    def _forward(self, model: Model, examples: list[Example], **options: Any) -> ModelOutput:
        trainer = self.trainer
        inputs = padded(examples, trainer.sampler.codec, trainer.args.device, trainer.args.pad_to_multiple_of or 1)
        with trainer.accelerator.autocast():
            return token_logprobs(model, bool(trainer.token_budget), **inputs, **options)

    def _pass(self, whole: Batch, examples: list[Example]) -> Pass:
        def run() -> Tensor:
            trainer, batch = self.trainer, whole.select(_places(examples))
            router = {"output_router_logits": True} if trainer.aux_loss_enabled else {}
            output = self._forward(self.model, examples, **router)
            logprobs, entropy = batch.of_completions(output.log_probs), batch.of_completions(output.entropy)
            rows = self._rows(whole, batch, logprobs, entropy, output.aux_loss)
            has_sampler = batch.sampler_logprobs is not None and not trainer.has_dropout
            trainer.record(pass_metrics(logprobs, rows, trainer.args, has_sampler))
            step_rows = trainer.args.per_device_train_batch_size * trainer.current_gradient_accumulation_steps
            return self._mean_loss(logprobs, rows) * len(batch) / step_rows

        return Pass(examples, run)

    def _rows(self, whole: Batch, batch: Batch, logprobs: Tensor, entropy: Tensor, router: Tensor | None) -> Rows:
        trainer, args = self.trainer, self.trainer.args
        old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
        reported = old if batch.sampler_logprobs is None or trainer.has_dropout else batch.sampler_logprobs

        def handed_over(logprobs: Tensor) -> Tensor:
            call = partial(trl_loss, trainer.compute_loss, args, trainer.current_gradient_accumulation_steps)
            with local_metrics(trainer.accelerator) if trainer.regroups else nullcontext():
                return call(batch, rows, logprobs, router)

        rows = Rows(
            completion_ids=batch.completion_ids,
            mask=batch.mask,
            lengths=batch.lengths.clamp(min=1),
            advantages=batch.advantages,
            entropy=entropy,
            old_logprobs=old,
            sampler_logprobs=reported.where(reported.isfinite() & batch.mask.bool(), old),
            reference_logprobs=batch.reference_logprobs,
            mean_length=max(1, int(whole.rollout_tokens)) / args.generation_batch_size,
            local_mean_length=max(1, int(whole.lengths.sum())) / len(whole),
            trl_loss=handed_over,
        )
        return rows

    def _mean_loss(self, logprobs: Tensor, rows: Rows) -> Tensor:
        loss = self.loss(logprobs, rows)
        if loss.shape not in ((), rows.advantages.shape):
            raise InputError(
                f"The recipe's loss is shaped {tuple(loss.shape)}. Return one value for each of its {len(logprobs)} "
                "rows, such as the sum over the tokens in rows.mask."
            )
        return loss.mean() + 0 * logprobs.sum()  # so that even a constant has a backward pass

    def _has_gradient(self, whole: Batch) -> list[bool]:
        """Which rows the loss may give a gradient. Those with no advantage are tried on made-up values.

        The values range from sure to very surprising, so that a term which acts only past a threshold shows too.
        """
        has_tokens = whole.mask.any(1)
        found = has_tokens & (whole.advantages != 0)
        if doubtful := (has_tokens & ~found).nonzero()[:, 0].tolist():
            batch = whole.select(doubtful)
            varied = torch.rand(batch.mask.shape, generator=torch.Generator().manual_seed(0)).to(found.device)
            for surprise in (1e-4 * varied, varied, 8 * varied, 15 + 15 * varied):
                inputs = (-surprise * batch.mask).requires_grad_(), (surprise * batch.mask).requires_grad_()
                with self.trainer.unrecorded():
                    loss = self._mean_loss(inputs[0], self._rows(whole, batch, *inputs, None))
                for gradient in torch.autograd.grad(loss, inputs, materialize_grads=True):
                    found[doubtful] |= (gradient * batch.mask).ne(0).any(1)
        return found.tolist()
