"""Each held-out problem's result: what is recorded of the problem, and how results are grouped."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

from grpokit.config.key_groups import DataKeys
from grpokit.data.conversations import OWN_KEYS
from grpokit.data.images import image_hashes, thumbnail
from grpokit.data.mixing import SOURCE, source_weights, without_added
from grpokit.data.near_duplicates import context_finder, folded
from grpokit.data.problems import Problem
from grpokit.data.turns import images_of
from grpokit.evaluation.score_file import Scores

Result = dict[str, Any]
T = TypeVar("T")
MAX_CHARS = 200  # of the question in a row, and of a column that is kept
MAX_BREAKDOWN_VALUES = 12  # of a column that nobody asked for


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _shortened(value: object) -> object:
    """Return a short value as it is, and the start of a long one. If that were left out, it would count as null."""
    return value if len(_text(value)) <= MAX_CHARS else _text(value)[:MAX_CHARS]


def described(problems: list[Problem], config: DataKeys, prompts: Sequence[object] = ()) -> list[Result]:
    """Return what each problem's result says of the problem. `prompts` are those that environments completed."""
    find_context = context_finder(config)
    weights = source_weights(config.eval_data_path)
    results = []
    for index, problem in enumerate(problems):
        has_text = {"completion", "chosen", "text"} & problem.keys()
        own_keys = OWN_KEYS if has_text else ("prompt", "question", "answer", "images")
        columns = {name: value for name, value in without_added(problem).items() if name not in own_keys}
        replies = [turn["content"] for side in ("completion", "chosen", "rejected") for turn in problem.get(side) or ()]
        as_asked = problem | {"prompt": prompts[index] or problem["prompt"]} if prompts else problem
        context = find_context(as_asked)
        result: Result = {
            # The id pairs a row with itself in another file.
            "id": _digest(problem["question"], *(replies or image_hashes(problem["prompt"]))),
            "question": problem["question"][:MAX_CHARS],
            # The variant tells apart problems that share a question.
            "variant": _digest(*context) if context else "",
            "source": problem.get(SOURCE),
            "weight": weights.get(problem.get(SOURCE), 1),
            "columns": {name: _shortened(value) for name, value in columns.items()},
        }
        if images := images_of(problem["prompt"]):
            result["images"] = list(map(thumbnail, images))
        results.append(result)
    return results


def problem_key(result: Result) -> Hashable:
    """Return a value that is equal for the copies of a problem."""
    is_whole = "question" in result and len(str(result["question"])) != MAX_CHARS
    identity = folded(str(result["question"])) if is_whole else result.get("id", result.get("question"))
    return identity, result.get("variant")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def per_problem(results: list[Result], value: Callable[[Result], float]) -> list[float]:
    """Return one value for each distinct problem. Copies are no more evidence than one of them."""
    return [fmean(map(value, copies)) for copies in grouped(results, problem_key).values()]


def by_source(results: list[Result]) -> dict[str, list[Result]]:
    """Return the results of each source, or nothing unless there are several."""
    parts = grouped(results, lambda result: str(result.get("source")))
    return dict(sorted(parts.items())) if len(parts) > 1 else {}


def column_text(result: Result, name: str) -> str:
    return _text(result.get("columns", {}).get(name, result.get(name)))


def breakdowns(results: list[Result], wanted: list[str] | None, summary: Callable[[list[Result]], Scores]) -> Scores:
    """Summarise each source, and each value of the `wanted` columns or else of every column with few values."""
    tables = {}
    names = wanted
    if names is None:
        names = list(dict.fromkeys(key for result in results for key in result["columns"]))
    for name in names:
        parts = grouped(results, partial(column_text, name=name))
        if wanted or 1 < len(parts) <= min(MAX_BREAKDOWN_VALUES, len(results) / 2):
            tables[name] = {value: summary(part) for value, part in sorted(parts.items())}
    sources = {name: summary(part) for name, part in by_source(results).items()}
    return {"by_column": tables, "by_source": sources}


def lowest_score(values: Iterable[float | None]) -> float:
    """Return what a completion that could not be scored counts as: 0, or the lowest score if that is less."""
    return min([0.0, *(value for value in values if value is not None)])
