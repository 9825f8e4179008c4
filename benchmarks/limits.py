"""Work out the least time that a step could take on this CPU, from its products and its reads of the weights alone."""

import timeit
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed_worker import PROMPTS


def _best(work: Any) -> float:
    return min(timeit.repeat(work, number=1, repeat=10))


def limit_line(model_name: str, dtype: str, ours: dict[str, Any]) -> str:
    """Describe our share of the limit. `dtype` is that of the fastest products, and weights are read in 16 bits."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name))
    head = model.get_output_embeddings().weight.numel()
    body = sum(each.numel() for each in model.get_decoder().layers.parameters())
    rows, weight = (torch.ones(size, 2048, dtype=getattr(torch, dtype)) for size in (1024, 2048))
    flops = 2 * len(rows) * weight.numel() / _best(lambda: rows @ weight.T)
    read = _best(torch.ones((body + head) // 2).sum)

    prompts, least = 2 * body * PROMPTS * ours["prompt_length"] / flops, 0.0
    for tokens, longest in zip(ours["tokens"], ours["longest"], strict=True):
        forward = 2 * (body + head) * tokens / flops
        least += prompts + max(forward, longest * read) + 2 * (prompts + forward)  # the rollout, and the update
    return (
        f"This CPU multiplies at {flops / 1e9:,.0f} GFLOP/s in {dtype}, and reads the weights in {1000 * read:.1f} ms. "
        f"That allows a step of {least / len(ours['step']):.1f} s. We reach {least / sum(ours['step']):.0%} of that."
    )
