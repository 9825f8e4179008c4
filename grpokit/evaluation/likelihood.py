"""Score held-out rows that have no gold answer, by how likely the model finds their text."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter, mul
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from grpokit.config.key_groups import LengthKeys
from grpokit.cpu.fused_layers import fused_layers
from grpokit.data.problems import Problem
from grpokit.engines.interface import inference
from grpokit.evaluation.estimates import ratio_estimate, share_interval
from grpokit.evaluation.problem_results import Result, per_problem
from grpokit.evaluation.score_file import Scores
from grpokit.forward.logprobs import label_logits
from grpokit.forward.micro_batches import padded, plan_examples
from grpokit.models.shards import sharded_inference
from grpokit.models.source import sequence_limit
from grpokit.ranks import map_over_ranks
from grpokit.rollout.sampler import Sampler
from grpokit.signals import Stopped, stop_if_asked, stop_together
from grpokit.timing import ProgressLines
from grpokit.tokens.examples import (
    Example,
    conversation_examples,
    learnt_tokens,
    side_example,
    text_examples,
)

T = TypeVar("T")
# The limits on a micro-batch, all of whose logits are held at once.
TOKENS_PER_PASS = 1024
PADDED_ROWS = 8


def _examples(sampler: Sampler, row: Problem, config: LengthKeys) -> list[Example]:
    if config.data_kind == "pairs":
        return [side_example(sampler.codec, row["prompt"], row[side]) for side in ("chosen", "rejected")]
    if config.data_kind == "text":
        return text_examples(sampler.codec, row["text"], sequence_limit(config, sampler.model.config))
    return conversation_examples(sampler.codec, row)


def label_logits_of(sampler: Sampler, examples: list[Example], read: Callable[[Tensor, Tensor], T]) -> list[T]:
    """Return what `read` makes of the logits and the labels of each example's learnt tokens. Every rank calls this."""
    found: dict[int, T] = {}
    packed = not sampler.why_not_packed
    numbered = [example | {"row": row} for row, example in enumerate(examples)]
    progress = ProgressLines("Reading replies", len(examples))
    with (
        progress,
        sharded_inference(sampler.model),
        inference(sampler.model),
        fused_layers(sampler.model),
        suppress(Stopped),
    ):
        for micro_batch in plan_examples(numbered, TOKENS_PER_PASS, None if packed else PADDED_ROWS):
            stop_if_asked()
            inputs = padded(micro_batch, sampler.codec, sampler.model.device)
            logits, labels = label_logits(sampler.model, packed, **inputs)
            sizes = list(map(learnt_tokens, micro_batch))
            for example, own, targets in zip(micro_batch, logits.split(sizes), labels.split(sizes), strict=True):
                found[example["row"]] = read(own, targets)
            progress.advance(len(micro_batch))
    stop_together()
    return [found[row] for row in range(len(examples))]


def log_likelihoods(sampler: Sampler, examples: list[Example]) -> list[float]:
    """Return the log-likelihood of each example's learnt tokens. Every rank calls this, with the same examples."""

    def total(logits: Tensor, labels: Tensor) -> float:
        return -torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum").item()

    return map_over_ranks(lambda own: label_logits_of(sampler, own, total), examples)


def likelihood_results(sampler: Sampler, rows: list[Problem], config: LengthKeys) -> list[Result]:
    """Return each row's mean log-likelihood per token, weighted by its tokens. For a pair, return the margin."""
    by_row = [_examples(sampler, row, config) for row in rows]
    found = iter(log_likelihoods(sampler, list(chain.from_iterable(by_row))))
    results: list[Result] = []
    for examples in by_row:
        values = list(islice(found, len(examples)))
        if config.data_kind == "pairs":
            results.append({"value": values[0] - values[1]})
        else:
            tokens = sum(map(learnt_tokens, examples))
            results.append({"value": sum(values) / tokens, "weight": tokens})
    return results


def summarise_mean(results: list[Result], measure: str) -> Scores:
    """Return the weighted mean of a margin or of a reward model's score, or the perplexity, with its interval."""
    values = per_problem(results, itemgetter("value"))
    weights = per_problem(results, itemgetter("weight"))
    mean, interval, _ = ratio_estimate(list(map(mul, values, weights)), weights)
    if measure == "perplexity":
        # Perplexity falls as log-likelihood rises, so the ends of the interval swap.
        mean, high, low = (math.exp(min(-value, 700)) for value in (mean, *interval))
        interval = low, high
    scores: Scores = {"measure": measure, measure: mean, "intervals": {measure: interval}}
    if measure == "margin":
        preferred = [value > 0 for value in values]
        scores["preference_accuracy"] = fmean(preferred)
        scores["intervals"]["preference_accuracy"] = share_interval(preferred)
    return scores
