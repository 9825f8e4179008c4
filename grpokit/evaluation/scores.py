"""Score a model on held-out problems. The judge is the library's, so editing a reward never moves it."""

import json
from collections import defaultdict
from statistics import fmean
from typing import Any

from accelerate import PartialState
from transformers import set_seed

from grpokit.answers.format import AnswerFormat
from grpokit.answers.judge import is_correct, same_value
from grpokit.config.keys import SharedConfig
from grpokit.data.conversations import OWN_KEYS
from grpokit.data.mixing import SOURCE, without_added
from grpokit.data.problems import Problem
from grpokit.evaluation.estimates import mean_interval, pass_at, share_interval
from grpokit.evaluation.file import FORMAT_VERSION, Scores, by_source
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Group, Rollout
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.scorer import graded

MAX_BREAKDOWN_VALUES = 12  # of a column that nobody asked for
_SHARES = {
    "accuracy": "correct",
    "lenient_accuracy": "lenient_correct",
    "format_rate": "formatted",
    "cut_off_rate": "cut_off",
}


def _columns(problem: Problem) -> dict[str, Any]:
    own = OWN_KEYS if "completion" in problem else ("prompt", "question", "answer")
    return {key: value for key, value in without_added(problem).items() if key not in own}


def majority_is_correct(texts: list[str], gold: Any, layout: AnswerFormat) -> bool:
    """Vote among the answers, by value. Of equal votes the earliest wins, so a tie does not favour the truth."""
    votes: dict[str, list[str]] = {}
    for text in texts:
        is_bare = 0 < len(text.split()) <= 2  # with no tag, only a completion that is nothing but a value counts
        if answers := layout.answers(text) or [text.strip()] * is_bare:
            known = next((answer for answer in votes if same_value(answers[-1], answer)), answers[-1])
            votes.setdefault(known, []).append(text)
    return bool(votes) and is_correct(max(votes.values(), key=len)[0], gold, layout.answer_tag, layout.reasoning_tag)


def _result(greedy: Group, drawn: list[Rollout], layout: AnswerFormat) -> dict[str, Any]:
    problem, (rollout,) = greedy.problem, greedy.rollouts
    result = {
        "question": problem["question"],
        "answer": problem["answer"],
        "completion": rollout.completion,
        **{name: getattr(rollout, name) for name in _SHARES.values()},
        "length": rollout.length,
        "columns": _columns(problem),
    }
    if source := problem.get(SOURCE):
        result["source"] = source
    if drawn:
        result["samples_correct"] = sum(each.correct for each in drawn)
        result["majority_correct"] = majority_is_correct([each.text for each in drawn], problem["answer"], layout)
    return result


def _share(right: list[bool]) -> dict[str, Any]:
    return {"n": len(right), "accuracy": fmean(right), "interval": share_interval(right)}


def _breakdown(results: list[dict[str, Any]], wanted: list[str] | None) -> dict[str, Any]:
    tables = {}
    for name in dict.fromkeys(key for result in results for key in result["columns"]) if wanted is None else wanted:
        parts = defaultdict(list)
        for result in results:
            value = result["columns"].get(name, result.get(name))
            parts[value if isinstance(value, str) else json.dumps(value, default=str)].append(result["correct"])
        if wanted or 1 < len(parts) <= min(MAX_BREAKDOWN_VALUES, len(results) / 2):
            tables[name] = {value: _share(right) for value, right in sorted(parts.items())}
    return tables


def summarise(results: list[dict[str, Any]], samples: int = 0, columns: list[str] | None = None) -> Scores:
    """The contents of an evaluation file, from each problem's result."""
    shares = {name: [result[key] for result in results] for name, key in _SHARES.items()}
    if samples:
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            shares[f"pass@{k}"] = [pass_at(k, result["samples_correct"], samples) for result in results]
        shares["majority_accuracy"] = [result["majority_correct"] for result in results]
    lengths = [result["length"] for result in results]
    sources = {name: _share([each["correct"] for each in part]) for name, part in by_source(results).items()}
    return {
        "format_version": FORMAT_VERSION,
        "n": len(results),
        "samples": samples,
        **{name: fmean(values) for name, values in shares.items()},
        "mean_length": fmean(lengths),
        "intervals": {name: share_interval(values) for name, values in shares.items()}
        | {"mean_length": mean_interval(lengths)},
        "by_column": _breakdown(results, columns),
        **({"by_source": sources} if sources else {}),
        "problems": results,
    }


def greedy_groups(sampler: Sampler, problems: list[Problem], config: SharedConfig) -> list[Group]:
    set_seed(config.seed + PartialState().process_index)
    return collect(sampler, problems, 1, sampler.sampling.greedy())


def evaluate(
    sampler: Sampler, problems: list[Problem], config: SharedConfig, greedy: list[Group] | None = None
) -> Scores:
    """Every rank calls this, answers its part of the problems, and gets the scores of all."""
    layout, samples = config.answer_format, config.eval_samples
    greedy = graded(greedy or greedy_groups(sampler, problems, config), layout)
    drawn = graded(collect(sampler, problems, samples), layout)
    results = [_result(first, more.rollouts, layout) for first, more in zip(greedy, drawn, strict=True)]
    return summarise(results, samples, config.eval_columns)
