"""Score a model on held-out problems. The judge is the library's, so editing a reward never moves it."""

import json
from collections import defaultdict
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import set_seed

from grpokit.answers.format import AnswerFormat
from grpokit.answers.judge import is_correct, is_leniently_correct, same_value
from grpokit.config.keys import SharedConfig
from grpokit.data.conversations import OWN_KEYS
from grpokit.data.problems import Problem
from grpokit.evaluation.estimates import mean_interval, pass_at, share_interval
from grpokit.evaluation.file import FORMAT_VERSION, Scores
from grpokit.ranks import rank_slice
from grpokit.rollout.sampler import Sampler

MAX_BREAKDOWN_VALUES = 12  # of a column that nobody asked for
_SHARES = {
    "accuracy": "correct",
    "lenient_accuracy": "lenient_correct",
    "format_rate": "formatted",
    "cut_off_rate": "cut_off",
}


def _columns(problem: Problem) -> dict[str, Any]:
    own = OWN_KEYS if "completion" in problem else ("prompt", "question", "answer")
    return {key: value for key, value in problem.items() if key not in own}


def majority_is_correct(texts: list[str], gold: Any, layout: AnswerFormat) -> bool:
    """Vote among the answers, by value. Of equal votes the earliest wins, so a tie does not favour the truth."""
    votes: dict[str, list[str]] = {}
    for text in texts:
        is_bare = 0 < len(text.split()) <= 2  # with no tag, only a completion that is nothing but a value counts
        if answers := layout.answers(text) or [text.strip()] * is_bare:
            known = next((answer for answer in votes if same_value(answers[-1], answer)), answers[-1])
            votes.setdefault(known, []).append(text)
    return bool(votes) and is_correct(max(votes.values(), key=len)[0], gold, layout.answer_tag)


def _answer(sampler: Sampler, problems: list[Problem], layout: AnswerFormat, samples: int) -> list[dict[str, Any]]:
    prompt_ids = sampler.codec.encode([problem["prompt"] for problem in problems])
    greedy = sampler.generate(prompt_ids, sampler.sampling.greedy())
    drawn = sampler.generate([ids for ids in prompt_ids for _ in range(samples)]) if samples else []
    results = []
    for index, (problem, ids, completion) in enumerate(zip(problems, prompt_ids, greedy, strict=True)):
        text, gold = sampler.text(ids, completion.token_ids), problem["answer"]
        result = {
            "question": problem["question"],
            "answer": gold,
            "completion": text,
            "correct": is_correct(text, gold, layout.answer_tag),
            "lenient_correct": is_leniently_correct(text, gold, layout.answer_tag),
            "formatted": layout.matches(text),
            "cut_off": sampler.is_cut_off(completion.token_ids),
            "length": len(completion.token_ids),
            "columns": _columns(problem),
        }
        if texts := [sampler.text(ids, done.token_ids) for done in drawn[index * samples : (index + 1) * samples]]:
            result["samples_correct"] = sum(is_correct(text, gold, layout.answer_tag) for text in texts)
            result["majority_correct"] = majority_is_correct(texts, gold, layout)
        results.append(result)
    return results


def _breakdown(results: list[dict[str, Any]], wanted: list[str] | None) -> dict[str, Any]:
    tables = {}
    for name in dict.fromkeys(key for result in results for key in result["columns"]) if wanted is None else wanted:
        parts = defaultdict(list)
        for result in results:
            value = result["columns"].get(name, result.get(name))
            parts[value if isinstance(value, str) else json.dumps(value, default=str)].append(result["correct"])
        if wanted or 1 < len(parts) <= min(MAX_BREAKDOWN_VALUES, len(results) / 2):
            tables[name] = {
                value: {"n": len(right), "accuracy": fmean(right), "interval": share_interval(right)}
                for value, right in sorted(parts.items())
            }
    return tables


def summarise(results: list[dict[str, Any]], samples: int = 0, columns: list[str] | None = None) -> Scores:
    """The contents of an evaluation file, from each problem's result."""
    shares = {name: [result[key] for result in results] for name, key in _SHARES.items()}
    if samples:
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            shares[f"pass@{k}"] = [pass_at(k, result["samples_correct"], samples) for result in results]
        shares["majority_accuracy"] = [result["majority_correct"] for result in results]
    lengths = [result["length"] for result in results]
    return {
        "format_version": FORMAT_VERSION,
        "n": len(results),
        "samples": samples,
        **{name: fmean(values) for name, values in shares.items()},
        "mean_length": fmean(lengths),
        "intervals": {name: share_interval(values) for name, values in shares.items()}
        | {"mean_length": mean_interval(lengths)},
        "by_column": _breakdown(results, columns),
        "problems": results,
    }


def evaluate(sampler: Sampler, problems: list[Problem], config: SharedConfig) -> Scores:
    """Every rank calls this, answers its share of the problems, and gets the scores of all."""
    set_seed(config.seed + PartialState().process_index)
    own = _answer(sampler, rank_slice(problems), config.answer_format, config.eval_samples)
    return summarise(gather_object(own)[: len(problems)], config.eval_samples, config.eval_columns)
