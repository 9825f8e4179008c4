"""Score held-out rows that have no gold answer, by how likely the model finds their text."""

import math
from contextlib import suppress
from typing import Any

import torch
from accelerate.utils import gather_object

from grpokit.config.keys import SharedConfig
from grpokit.data.examples import Example, conversation_examples, learnt_tokens, reply_example, text_examples
from grpokit.data.problems import Problem
from grpokit.evaluation.estimates import ratio_estimate, share_interval
from grpokit.evaluation.file import FORMAT_VERSION, Scores, row_identity
from grpokit.models.source import sequence_limit
from grpokit.models.weights import whole_weights
from grpokit.ranks import rank_slice
from grpokit.rollout.engine import inference
from grpokit.rollout.sampler import Sampler
from grpokit.signals import Stopped, stop_if_asked, stop_together
from grpokit.training.forward import learnt_labels, learnt_logits, plan_examples

TOKENS_PER_PASS, PADDED_ROWS = 1024, 8  # all their logits are held at once


def _examples(sampler: Sampler, row: Problem, config: SharedConfig) -> list[Example]:
    """`sign` says whether an example's log-likelihood adds to its row's value, or is taken from it."""
    if config.data_kind == "pairs":
        signs = {"chosen": 1, "rejected": -1}
        return [reply_example(sampler.codec, row["prompt"], row[side][0]) | {"sign": signs[side]} for side in signs]
    if config.data_kind == "text":
        return text_examples(sampler.codec, row["text"], sequence_limit(config, sampler.model.config))
    return conversation_examples(sampler.codec, row)


def _results(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> list[dict[str, Any]]:
    results: list[Any] = [row_identity(row) | {"value": 0.0, "weight": 0} for row in rows]
    examples = [each | {"row": n} for n, row in enumerate(rows) for each in _examples(sampler, row, config)]
    for part in plan_examples(examples, TOKENS_PER_PASS, PADDED_ROWS if sampler.why_not_packed else None):
        stop_if_asked()
        logits = learnt_logits(sampler.model, part, sampler.codec, packed=not sampler.why_not_packed)
        losses = torch.nn.functional.cross_entropy(logits.float(), learnt_labels(part, logits.device), reduction="none")
        for example, own in zip(part, losses.split(list(map(learnt_tokens, part))), strict=True):
            results[example["row"]]["value"] -= example.get("sign", 1) * own.sum().item()
            results[example["row"]]["weight"] += max(0, example["sign"]) if "sign" in example else len(own)
    return results


def evaluate_likelihood(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> Scores:
    """Every rank calls this. A row's value is its log-likelihood, over so many tokens, or its pair's margin."""
    with whole_weights(sampler.model), inference(sampler.model), suppress(Stopped):
        own = _results(sampler, rank_slice(rows), config)
    stop_together()
    results = gather_object(own)[: len(rows)]
    mean, (low, high), _ = ratio_estimate([r["value"] for r in results], [r["weight"] for r in results])
    scores: Scores = {"measure": "perplexity", "perplexity": math.exp(min(-mean, 700))}
    intervals = {"perplexity": (math.exp(min(-high, 700)), math.exp(min(-low, 700)))}
    if config.data_kind == "pairs":
        preferred = [result["value"] > 0 for result in results]
        scores = {"measure": "margin", "margin": mean, "preference_accuracy": sum(preferred) / len(preferred)}
        intervals = {"margin": (low, high), "preference_accuracy": share_interval(preferred)}
    return {"format_version": FORMAT_VERSION, "n": len(results), **scores, "intervals": intervals, "rows": results}
