"""The update of TRL's `GRPOTrainer`, with the same gradient for less work.

TRL's loss stays as it is. What changes is which rows go through the model together, and how:
a step's rows are regrouped by prompt and packed, and rows that have no gradient are skipped.
"""

from contextlib import nullcontext
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl import GRPOTrainer

from grpokit.console import note
from grpokit.models.heap import releasing_freed_memory
from grpokit.models.packing import layout_attention
from grpokit.models.weights import is_sharded
from grpokit.runs.alarms import SAMPLER_GAP
from grpokit.training.backward import backward_passes
from grpokit.training.passes import Batch, join_batches, packed_logprobs, plan_passes, select_rows, unpad
from grpokit.types import Model
from grpokit.upstream.workarounds import average_gradients, starting_adapter_as_reference

_SUMMED_OVER_TOKENS = ("dapo", "cispo", "vespo")  # TRL divides these by the tokens of the whole rollout


class RegroupingTrainer(GRPOTrainer):
    token_budget: int | None = None  # of a packed pass; None keeps the model's padded forward pass
    padded_budget: int | None = None  # of a padded pass, where the user set one

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._waiting: list[Batch] = []
        self._scored: tuple[Tensor, Tensor, Tensor | None] | None = None
        self._has_dropout = any(isinstance(layer, torch.nn.Dropout) and layer.p for layer in self.model.modules())
        if self._has_dropout:
            note("Dropout's noise would pass for a gap between sampler and trainer, so no gap is logged or corrected.")
        needs_reference = self.is_unsloths and self.beta and "ref" not in self.model.peft_config
        self._start = {p: p.data.clone() for p in self.model.parameters() if p.requires_grad and needs_reference}

    @property
    def is_unsloths(self) -> bool:
        """Whether the base class is Unsloth's GPU rewrite, which has a loss and packing of its own."""
        return self.compute_loss.__module__.startswith("Unsloth")

    @property
    def can_regroup(self) -> bool:
        """These further loss terms depend on which rows share a pass, so they need TRL's own batches."""
        return not (self._entropy_bonus_enabled or self.aux_loss_enabled or self.top_entropy_quantile < 1)

    def training_step(self, model: Model, inputs: Any, num_items_in_batch: Any) -> Tensor:
        if not self.can_regroup:
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        if hasattr(self.optimizer, "train"):  # schedule-free optimisers
            self.optimizer.train()
        self._waiting.append(self._prepare_inputs(inputs))
        self._step += 1
        ends_rollout = self._step % self.args.steps_per_generation == 0
        if not (ends_rollout or self.accelerator.sync_gradients):
            return torch.zeros((), device=self.args.device)
        with self.timed("update"):
            batch, self._waiting = join_batches(self._waiting), []
            loss = self._learn_from(model, batch)
            if self.is_unsloths and self.accelerator.num_processes > 1 and self.accelerator.sync_gradients:
                average_gradients(model)
        return loss

    def _learn_from(self, model: Model, batch: Batch) -> Tensor:
        lengths = batch["completion_mask"].sum(1).tolist()

        def loss_of(rows: list[int], counts: bool) -> Tensor:
            return self.compute_loss(model, select_rows(batch, rows)) * (self._weight(rows, lengths) if counts else 0.0)

        # A long prompt stretches its passes over the budget, and then memory matters more than page faults.
        passes, prompts = self._plan(batch, lengths), batch["prompt_mask"]
        budget = self.token_budget if prompts.is_cpu else None
        stretches = budget and any(2 * prompts[rows[0]].sum() > budget for rows in passes)
        with releasing_freed_memory() if stretches else nullcontext():
            return backward_passes(self, model, passes, [lengths.index(min(lengths))], loss_of)

    def _plan(self, batch: Batch, lengths: list[int]) -> list[list[int]]:
        advantages = batch["advantages"].tolist()
        rows = [row for row, length in enumerate(lengths) if length and (self.beta or advantages[row])]
        self._metrics["train"]["skipped_ratio"].append(1 - len(rows) / len(lengths))
        prompts = unpad(batch["prompt_ids"], batch["prompt_mask"])
        if self.token_budget and rows:
            return plan_passes(
                prompts, unpad(batch["completion_ids"], batch["completion_mask"]), rows, self.token_budget
            )
        rows.sort(key=lambda row: prompts[row])
        size = self.args.per_device_train_batch_size
        if self.padded_budget:
            size = max(1, min(size, self.padded_budget // (batch["prompt_ids"].shape[1] + max(1, *lengths))))
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _weight(self, rows: list[int], lengths: list[int]) -> float:
        """TRL takes a pass for one of its own, of `per_device_train_batch_size` rows. This is the correction."""
        if self.loss_type in _SUMMED_OVER_TOKENS:
            return 1.0
        share = (
            sum(lengths[row] for row in rows) / sum(lengths) if self.loss_type == "bnpo" else len(rows) / len(lengths)
        )
        return share * len(lengths) / self.args.per_device_train_batch_size

    def _compute_loss(self, model: Model, inputs: Batch) -> Tensor:
        """Correct for the sampler's numerical gap by truncated importance sampling, with no extra pass.

        TRL does so itself under vLLM. Unsloth's GPU trainer never calls this method.
        """
        sampled = inputs.get("sampling_per_token_logps")
        if sampled is None or self.use_vllm or self._has_dropout:
            return super()._compute_loss(model, inputs)
        ids, mask = (torch.cat([inputs[f"prompt_{kind}"], inputs[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
        self._scored = self._get_per_token_logps_and_entropies(
            model, ids, mask, sampled.shape[1], compute_entropy=True, compute_aux_loss=self.aux_loss_enabled
        )
        gap = (inputs.get("old_per_token_logps", self._scored[0].detach()) - sampled) * inputs["completion_mask"]
        if tokens := int(inputs["completion_mask"].sum()):
            self._metrics["train"][SAMPLER_GAP].append(gap.abs().sum().item() / tokens)
        if self.vllm_importance_sampling_correction:
            ratio = gap.exp().clamp(max=self.vllm_importance_sampling_clip_max or torch.inf)
            if self.loss_type == "vespo":  # it reshapes the ratio of the whole completion
                inputs = inputs | {"importance_sampling_ratio": ratio}
            else:
                inputs = inputs | {"advantages": inputs["advantages"][:, None] * ratio}
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self._scored = None

    def _get_per_token_logps_and_entropies(
        self, model: Model, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._scored is not None:
            return self._scored
        if not self.token_budget:
            with starting_adapter_as_reference(self.model, self._start):
                plain = super()._get_per_token_logps_and_entropies
                return plain(model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)
        prompts = unpad(input_ids[:, :-logits_to_keep], attention_mask[:, :-logits_to_keep])
        completions = unpad(input_ids[:, -logits_to_keep:], attention_mask[:, -logits_to_keep:])
        passes = [list(range(len(prompts)))]
        if not torch.is_grad_enabled():  # the old policy or the reference, over a whole rollout
            passes = plan_passes(prompts, completions, passes[0], self.token_budget)
            if is_sharded(self.model):  # each pass gathers weights, so the ranks need as many
                passes += [[0]] * (max(gather_object([len(passes)])) - len(passes))
        with layout_attention(self.accelerator.unwrap_model(model)), self.accelerator.autocast():
            parts = [
                packed_logprobs(
                    model, [prompts[r] for r in rows], [completions[r] for r in rows], logits_to_keep, input_ids.device
                )
                for rows in passes
            ]
        order = torch.tensor([row for rows in passes for row in rows][: len(prompts)]).argsort()
        logprobs, entropy = (torch.cat(values)[order] for values in zip(*parts, strict=True))
        return logprobs, entropy, None
