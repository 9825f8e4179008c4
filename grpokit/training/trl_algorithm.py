"""TRL's own advantages and loss, for the settings that only TRL implements."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from grpokit.forward.logprobs import pad
from grpokit.training.loss_inputs import Batch, Rows
from grpokit.types import TrlConfig

_SUMMED_OVER_TOKENS = ("dapo", "cispo", "vespo")  # TRL divides these by the tokens of the whole rollout


def depends_on_batches(args: TrlConfig) -> bool:
    """Say whether a term of TRL's loss depends on which rows share a micro-batch, and so needs TRL's own batches."""
    return bool(args.entropy_coef or args.use_adaptive_entropy or args.top_entropy_quantile < 1)


def needs_trl_loss(args: TrlConfig) -> bool:
    """Say whether the settings ask for a loss, or for a term of one, that only TRL implements."""
    return (
        args.loss_type in ("sapo", "luspo", "vespo")
        or depends_on_batches(args)
        or args.router_aux_loss_coef != 0
        or args.off_policy_mask_threshold is not None
        or (args.vllm_importance_sampling_correction and args.vllm_importance_sampling_mode != "token_truncate")
    )


def trl_advantages(rewards: Tensor, totals: Tensor, args: TrlConfig) -> Tensor:
    """Compute TRL's other kinds of advantage, from what a recipe's `advantages` takes. TRL has no function to call."""
    if args.multi_objective_aggregation == "normalize_then_sum":
        normalised = (rewards - rewards.nanmean(1, keepdim=True)) / (nanstd(rewards, 1, keepdim=True) + 1e-4)
        weighted = normalised * normalised.new_tensor(args.reward_weights or 1.0)
        totals = weighted.nansum(2).where(totals.isfinite(), torch.nan)
        return ((totals - totals.nanmean()) / (nanstd(totals) + 1e-4)).nan_to_num()
    spreads = {"group": nanstd(totals, 1, keepdim=True) + 1e-4, "batch": nanstd(totals) + 1e-4, "none": 1.0}
    return ((totals - totals.nanmean(1, keepdim=True)) / spreads[args.scale_rewards]).nan_to_num()


def _sampler_weights(rows: Rows, args: TrlConfig) -> Tensor:
    """Return the importance weights for the gap between sampler and trainer. TRL computes them only under its vLLM."""
    level, _, action = args.vllm_importance_sampling_mode.partition("_")
    gap = (rows.old_logprobs - rows.sampler_logprobs) * rows.mask
    weights = (gap.sum(1, keepdim=True) if level == "sequence" else gap).exp()
    bounded = weights.clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
    return bounded if action == "truncate" else weights * (bounded == weights)


def trl_loss(
    compute_loss: Callable[..., Tensor],
    args: TrlConfig,
    batches: int,
    batch: Batch,
    rows: Rows,
    logprobs: Tensor,
    router_loss: Tensor | None,
) -> Tensor:
    """Return TRL's loss as a mean over the rows.

    `compute_loss` is the method of TRL's trainer, and `batches` is the number of batches that its step accumulates.
    """
    completion_masks = [[1] * (len(example["input_ids"]) - example["prompt_length"]) for example in batch.examples]
    inputs = {
        "prompt_ids": rows.completion_ids[:, :0],  # no model reads them
        "prompt_mask": rows.mask[:, :0],
        "completion_ids": rows.completion_ids,
        "completion_mask": pad(completion_masks, 0, batch.device),
        "tool_mask": rows.mask,
        "advantages": rows.advantages,
        "num_items_in_batch": rows.mask.new_tensor(round(rows.mean_length * args.generation_batch_size)),
        "old_per_token_logps": rows.old_logprobs,
        "sampling_per_token_logps": rows.sampler_logprobs,
        "ref_per_token_logps": rows.reference_logprobs,
    }
    if args.vllm_importance_sampling_correction:
        weights = _sampler_weights(rows, args)
        inputs["importance_sampling_ratio"] = weights
        if args.loss_type != "vespo":  # in any other loss, TRL applies the weights only under its own vLLM
            inputs["advantages"] = rows.advantages[:, None] * weights
    output = SimpleNamespace(log_probs=logprobs, entropy=rows.entropy, aux_loss=router_loss)
    loss = compute_loss(lambda **_: output, inputs) * batches  # the forward pass that it asks for has been made
    if args.loss_type in _SUMMED_OVER_TOKENS:
        return loss * args.per_device_train_batch_size / len(logprobs)
    if args.loss_type == "bnpo":
        return loss * batch.numbers("length").float().mean() / rows.local_mean_length
    return loss
