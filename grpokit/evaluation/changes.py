"""Pair two evaluations problem by problem, and test how a value moved: overall, and in each slice of the problems."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from statistics import fmean

from grpokit.errors import InputError
from grpokit.evaluation.estimates import (
    SIGNIFICANCE,
    Interval,
    difference_interval,
    exact_p_value,
    paired_estimate,
    ratio_estimate,
)
from grpokit.evaluation.problem_results import Result, column_text, grouped, lowest_score, problem_key
from grpokit.evaluation.score_file import Scores

Pair = tuple[Result, Result]  # a problem's result before, and after
Test = Callable[[list[float], list[float]], tuple[Interval, float]]  # changes and weights, to an interval and a p-value
MIN_SLICE = 5  # problems; no fewer could show a clear fall


def _yes_or_no_test(changes: list[float], weights: list[float]) -> tuple[Interval, float]:
    """Apply McNemar's exact test, unless the copies of a problem disagree."""
    if not set(changes) <= {-1, 0, 1}:
        return paired_estimate(changes, weights)
    gained = changes.count(1)
    lost = changes.count(-1)
    return difference_interval(gained, lost, len(changes)), exact_p_value(gained, lost)


def _t_test(changes: list[float], weights: list[float]) -> tuple[Interval, float]:
    weighted = [change * weight for change, weight in zip(changes, weights, strict=True)]
    _, interval, p_value = ratio_estimate(weighted, weights)
    return interval, p_value


def paired_test(measure: str) -> Test:
    """Return the paired test for right answers, for a metric of any shape, or for the smooth scores of a model."""
    return {"accuracy": _yes_or_no_test, "score": paired_estimate}.get(measure, _t_test)


@dataclass(frozen=True)
class Change:
    """The change in one value between two evaluations, over distinct problems, with its interval and p-value."""

    n: int
    before: float
    after: float
    difference: float
    gained: int
    lost: int
    interval: Interval
    p_value: float

    @classmethod
    def of(cls, pairs: list[Pair], key: str, test: Test, comparisons: float = 1) -> "Change":
        """Test the change. As one of several `comparisons`, its p-value is multiplied by their number (Bonferroni)."""
        problems = distinct(pairs)
        weights = [fmean(old["weight"] for old, _ in copies) for copies in problems]
        before = [fmean(old[key] for old, _ in copies) for copies in problems]
        after = [fmean(new[key] for _, new in copies) for copies in problems]
        changes = [new - old for old, new in zip(before, after, strict=True)]
        interval, p_value = test(changes, weights)
        mean_before = fmean(before, weights)
        mean_after = fmean(after, weights)
        return cls(
            n=len(problems),
            before=mean_before,
            after=mean_after,
            difference=mean_after - mean_before,
            gained=sum(change > 0 for change in changes),
            lost=sum(change < 0 for change in changes),
            interval=interval,
            p_value=min(1.0, comparisons * p_value),
        )

    @property
    def verdict(self) -> str:
        is_clear = self.p_value < SIGNIFICANCE and not self.interval[0] <= 0 <= self.interval[1]
        if not is_clear:
            return "no_clear_change"
        return "better" if self.difference > 0 else "worse"

    @property
    def rose(self) -> bool:
        return self.verdict == "better"

    @property
    def fell(self) -> bool:
        return self.verdict == "worse"


def distinct(pairs: list[Pair]) -> list[list[Pair]]:
    """Put the copies of each problem together."""
    return list(grouped(pairs, lambda pair: (problem_key(pair[0]), problem_key(pair[1]))).values())


def _as_answer(result: Result) -> Result:
    """Give a graded answer an id, of its question, gold answer and images, and a value, of whether it is right."""
    question = " ".join(str(result["question"]).split())
    images_id = "images" in result and result["id"]
    return {"id": (question, str(result["answer"]), images_id), "value": result["correct"], "weight": 1}


def _comparable_results(scores: Scores) -> list[Result]:
    if scores["measure"] == "accuracy":
        return [result | _as_answer(result) for result in scores["problems"]]
    return scores["problems"]


def _match_key(result: Result) -> Hashable:
    return result["id"], result["weight"]


def _matched(before: Scores, after: Scores) -> list[Pair]:
    old = _comparable_results(before)
    new = _comparable_results(after)
    old_counts = Counter(map(_match_key, old))
    new_counts = Counter(map(_match_key, new))
    unmatched = (old_counts - new_counts) + (new_counts - old_counts)
    if unmatched:
        example = next(result for result in (*old, *new) if _match_key(result) in unmatched)
        raise InputError(
            f"The files score different problems ({old_counts.total():,} and {new_counts.total():,}, of which "
            f"{(old_counts & new_counts).total():,} are in both; not {str(example.get('question'))[:80]!r}). "
            "Run grpokit eval on the same eval_data_path, with the same tokenizer, for both."
        )
    # Problems that share a question are matched by their variants where those agree, and else in order.
    if {result.get("variant") for result in old} == {result.get("variant") for result in new}:
        old = sorted(old, key=lambda result: str(result.get("variant")))
        new = sorted(new, key=lambda result: str(result.get("variant")))
    unpaired = grouped(reversed(new), _match_key)
    return [(result, unpaired[_match_key(result)].pop()) for result in old]


def _with_every_value(pairs: list[Pair], metric: str) -> list[Pair]:
    """Count an unscored completion as the lowest score, so that a model cannot choose what it is judged on.

    Three kinds of row are left out: one to which the metric does not apply, one on which the metric's call failed
    in the first evaluation, which would flatter the second, and one where an agent failed in either evaluation
    before the model had said anything.
    """
    floor = lowest_score(result["value"] for pair in pairs for result in pair)

    def is_counted(old: Result, new: Result) -> bool:
        applies = any(result["value"] is not None or result.get("why_none") == "completion" for result in (old, new))
        return applies and old.get("why_none") not in ("call", "agent") and new.get("why_none") != "agent"

    def filled(result: Result) -> Result:
        if result["value"] is None:
            return result | {"unscored": True, "value": floor}
        return result | {"unscored": False}

    counted = [(filled(old), filled(new)) for old, new in pairs if is_counted(old, new)]
    if not counted:
        raise InputError(f"{metric} scores none of these problems. Use a metric that does.")
    return counted


def pair_up(before: Scores, after: Scores) -> list[Pair]:
    """Pair each problem's results. The files may list the problems in different orders."""
    measure = before["measure"]
    if measure != after["measure"]:
        raise InputError(f"One file measures {measure}, and the other {after['measure']}. Score both with one config.")
    if measure == "score" and before["metric"] != after["metric"]:
        raise InputError(
            f"One file scores by {before['metric']}, and the other by {after['metric']}. Use one eval_metric."
        )
    pairs = _matched(before, after)
    if measure == "score":
        return _with_every_value(pairs, before["metric"])
    for pair in pairs:
        if not all(result.get("tags_asked", True) for result in pair):
            # One of the two models was not asked for the tags, so neither is held to them.
            for result in pair:
                result["correct"] = result["value"] = result["lenient_correct"]
    return pairs


@dataclass(frozen=True)
class Slice:
    """The problems of one source, or with one value in a column, and how one of their values moved."""

    column: str | None  # None for a source
    value: str
    change: Change


def slices(pairs: list[Pair], key: str, test: Test, comparisons: int) -> list[Slice]:
    """Test each slice for a fall. The p-values are one-sided, and multiplied by the number of tests.

    Where the answers are labels, each gold label is a slice. A file of an earlier release does not say whether
    they are, so its answers count as labels where few of them are distinct.
    """
    merged = [new | old for old, new in pairs]
    names = dict.fromkeys(name for result in merged for name in result.get("columns", ()))
    texts: dict[str | None, list[str]] = {None: [str(result.get("source")) for result in merged]}
    texts |= {name: [column_text(result, name) for result in merged] for name in names}
    golds = [str(result.get("answer")) for result in merged]
    kinds = {result.get("answer_kind") for result in merged}
    has_few_golds = 1 < len(set(golds)) <= len(golds) / MIN_SLICE
    if "label" in kinds or (kinds <= {None, "text"} and has_few_golds):
        texts = {"the right answer": golds} | texts
    tests: dict[Hashable, tuple[str | None, str, list[Pair]]] = {}  # slices of the same rows count once
    for column, values in texts.items():
        for value, rows in grouped(range(len(pairs)), values.__getitem__).items():
            if len(rows) < len(pairs) and (column is None or len(rows) >= MIN_SLICE):
                tests.setdefault(tuple(rows), (column, value, [pairs[row] for row in rows]))
    factor = comparisons * len(tests) / 2  # the division makes a two-sided p-value one-sided
    return [Slice(name, value, Change.of(part, key, test, factor)) for name, value, part in tests.values()]
