"""Check an export against the model as it was trained."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from grpokit.answers.grader import is_correct
from grpokit.config.key_groups import DataKeys
from grpokit.data.problems import Problem, has_gold
from grpokit.engines.interface import inference
from grpokit.evaluation.estimates import share_interval
from grpokit.rollout.sampler import Sampler
from grpokit.tokens.token_ids import common_length
from grpokit.types import Model

# Logits are large, so they are kept for only so many problems, and so many tokens of each.
MAX_LOGIT_PROBLEMS = 8
LOGIT_TOKENS = 64
MIN_SAME_TOKENS = 0.9  # an export that agrees on fewer is another model


class Agreement(NamedTuple):
    """The result of comparing an export with the trained model."""

    sentence: str
    is_same: list[bool]  # for each position, whether the export picks the trained model's next token
    is_close: bool

    @property
    def is_another_model(self) -> bool:
        """Whether it agrees on too few tokens, beyond chance."""
        return share_interval(self.is_same)[1] < MIN_SAME_TOKENS


@dataclass
class Reference:
    """The trained model's greedy answers to some problems, and its logits along the first of them."""

    problems: list[Problem]
    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    texts: list[str]
    logits: Tensor | None = None
    untrained_logits: Tensor | None = None

    def logits_of(self, model: Model) -> Tensor:
        parts = []
        sequences = list(zip(self.prompt_ids, self.completion_ids, strict=True))
        for prompt, completion in sequences[:MAX_LOGIT_PROBLEMS]:
            ids = torch.tensor([prompt + completion[:LOGIT_TOKENS][:-1]], device=model.device)
            with inference(model):
                parts.append(model(input_ids=ids).logits[0, len(prompt) - 1 :].float().cpu())
        return torch.cat(parts)


def answer(sampler: Sampler, problems: list[Problem], with_logits: bool) -> Reference:
    prompt_ids = sampler.codec.encode([problem["prompt"] for problem in problems])
    completion_ids = [done.token_ids for done in sampler.generate(prompt_ids, sampler.sampling.greedy())]
    texts = list(map(sampler.text, prompt_ids, completion_ids))
    reference = Reference(problems, prompt_ids, completion_ids, texts)
    if with_logits:
        reference.logits = reference.logits_of(sampler.model)
        if hasattr(sampler.model, "disable_adapter"):
            with sampler.model.disable_adapter():
                reference.untrained_logits = reference.logits_of(sampler.model)
    return reference


def compare_logits(reference: Reference, model: Model) -> Agreement:
    """Compare the export's logits with the trained model's, along the trained model's own answers."""
    assert reference.logits is not None
    logits = reference.logits_of(model)
    is_same = (logits.argmax(-1) == reference.logits.argmax(-1)).tolist()
    same = fmean(is_same)
    error = logits - reference.logits
    sentence = (
        f"The export picks the trained model's next token at {same:.1%} of {len(logits):,} places, "
        f"and its logits differ by at most {error.abs().max():.2g}"
    )
    update = 0.0
    if reference.untrained_logits is not None:
        update = (reference.logits - reference.untrained_logits).norm().item()
    share = error.norm().item() / update if update else 0.0
    sentence += f"; that difference is {share:.1%} of the size of what training changed." if update else "."
    return Agreement(sentence, is_same, same >= 0.98 and share <= 0.2)


def compare_completions(
    reference: Reference, token_ids: list[list[int]], texts: list[str], config: DataKeys
) -> Agreement:
    """Compare an export that gives only completions, and no logits. Each counts up to the first token that differs."""
    pairs = list(zip(reference.completion_ids, token_ids, strict=True))
    is_same = [True] * sum(map(common_length, pairs))
    is_same += [False for pair in pairs if common_length(pair) < max(1, min(map(len, pair)))]
    same = sum(ours.strip() == theirs.strip() for ours, theirs in zip(reference.texts, texts, strict=True))
    sentence = (
        f"In llama.cpp, the export picks the trained model's next token at {fmean(is_same):.1%} of the places. "
        f"It gives the exact completion for {same:,} of {len(texts):,} problems"
    )
    has_enough_same = same >= len(texts) / 4
    if config.eval_metric or not all(map(has_gold, reference.problems)):
        return Agreement(f"{sentence}.", is_same, has_enough_same)

    def accuracy(completions: list[str]) -> float:
        return fmean(
            is_correct(text, problem["answer"], config.answer_tag, config.reasoning_tag)
            for text, problem in zip(completions, reference.problems, strict=True)
        )

    trained = accuracy(reference.texts)
    exported = accuracy(texts)
    sentence += f", and its accuracy on them is {exported:.1%} against {trained:.1%}."
    tolerance = max(0.03, 1.5 / len(texts))
    return Agreement(sentence, is_same, exported >= trained - tolerance and has_enough_same)
