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
    gained, lost = changes.count(1), changes.count(-1)
    return difference_interval(gained, lost, len(changes)), exact_p_value(gained, lost)


def _t_test(changes: list[float], weights: list[float]) -> tuple[Interval, float]:
    return ratio_estimate([change * weight for change, weight in zip(changes, weights, strict=True)], weights)[1:]


def paired_test(measure: str) -> Test:
    """Return the paired test for right answers, for a metric of any shape, or for the smooth scores of a model."""
    return {"accuracy": _yes_or_no_test, "score": paired_estimate}.get(measure, _t_test)


@dataclass(frozen=True)
class Change:
    """How one value moved, over distinct problems."""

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
        before, after = ([fmean(pair[side][key] for pair in copies) for copies in problems] for side in (0, 1))
        changes = [new - old for old, new in zip(before, after, strict=True)]
        interval, p_value = test(changes, weights)
        first, last = fmean(before, weights), fmean(after, weights)
        gained, lost = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
        return cls(len(problems), first, last, last - first, gained, lost, interval, min(1.0, comparisons * p_value))

    @property
    def verdict(self) -> str:
        is_clear = self.p_value < SIGNIFICANCE and not self.interval[0] <= 0 <= self.interval[1]
        return "no_clear_change" if not is_clear else "better" if self.difference > 0 else "worse"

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
    """Return what pairs and scores a graded answer: its question, gold answer and images, and whether it is right."""
    return {
        "id": (" ".join(str(result["question"]).split()), str(result["answer"]), "images" in result and result["id"]),
        "value": result["correct"],
        "weight": 1,
    }


def _matched(before: Scores, after: Scores) -> list[Pair]:
    old, new = (
        [each | _as_answer(each) if scores["measure"] == "accuracy" else each for each in scores["problems"]]
        for scores in (before, after)
    )
    first, second = (Counter((each["id"], each["weight"]) for each in side) for side in (old, new))
    if unmatched := (first - second) + (second - first):
        example = next(each for each in (*old, *new) if (each["id"], each["weight"]) in unmatched)
        raise InputError(
            f"The files score different problems ({first.total():,} and {second.total():,}, of which "
            f"{(first & second).total():,} are in both; not {str(example.get('question'))[:80]!r}). "
            "Run grpokit eval on the same eval_data_path, with the same tokenizer, for both."
        )
    # Problems that share a question are matched by their variants where those agree, and else in order.
    variants = {each.get("variant") for each in old} == {each.get("variant") for each in new}
    old, new = (sorted(side, key=lambda each: str(variants and each.get("variant"))) for side in (old, new))
    waiting = grouped(reversed(new), lambda each: (each["id"], each["weight"]))
    return [(each, waiting[each["id"], each["weight"]].pop()) for each in old]


def _with_every_value(pairs: list[Pair], metric: str) -> list[Pair]:
    """Count an unscored completion as the lowest score, so that a model cannot choose what it is judged on.

    A row that is not the metric's business is left out. So is one whose call failed before, which would flatter,
    and one where an agent failed on either side before the model had said anything.
    """
    floor = lowest_score(each["value"] for pair in pairs for each in pair)

    def is_counted(old: Result, new: Result) -> bool:
        is_its_business = any(each["value"] is not None or each.get("why_none") == "completion" for each in (old, new))
        return is_its_business and old.get("why_none") not in ("call", "agent") and new.get("why_none") != "agent"

    def filled(result: Result) -> Result:
        return result | {"unscored": result["value"] is None} | ({"value": floor} if result["value"] is None else {})

    if not (counted := [(filled(old), filled(new)) for old, new in pairs if is_counted(old, new)]):
        raise InputError(f"{metric} scores none of these problems. Use a metric that does.")
    return counted


def pair_up(before: Scores, after: Scores) -> list[Pair]:
    """Pair each problem's results. The files may list the problems in different orders."""
    if (measure := before["measure"]) != after["measure"]:
        raise InputError(f"One file measures {measure}, and the other {after['measure']}. Score both with one config.")
    if measure == "score" and (metric := before["metric"]) != after["metric"]:
        raise InputError(f"One file scores by {metric}, and the other by {after['metric']}. Use one eval_metric.")
    pairs = _matched(before, after)
    if measure == "score":
        return _with_every_value(pairs, before["metric"])
    for pair in (pair for pair in pairs if not all(each.get("tags_asked", True) for each in pair)):
        for each in pair:  # one of the two models was not asked for the tags, so neither is held to them
            each["correct"] = each["value"] = each["lenient_correct"]
    return pairs


@dataclass(frozen=True)
class Slice:
    """The problems of one source, or with one value in a column, and how one of their values moved."""

    column: str | None  # None for a source
    value: str
    change: Change


def slices(pairs: list[Pair], key: str, test: Test, comparisons: int) -> list[Slice]:
    """Test each slice for a fall. The p-values are one-sided, and multiplied by the number of tests.

    Where the answers are labels, each gold label is a slice. A file of an earlier release shows that by having few.
    """
    about = [new | old for old, new in pairs]
    names = dict.fromkeys(name for each in about for name in each.get("columns", ()))
    texts: dict[str | None, list[str]] = {None: [str(each.get("source")) for each in about]}
    texts |= {name: [column_text(each, name) for each in about] for name in names}
    golds, kinds = [str(each.get("answer")) for each in about], {each.get("answer_kind") for each in about}
    if "label" in kinds or (kinds <= {None, "text"} and 1 < len(set(golds)) <= len(golds) / MIN_SLICE):
        texts = {"the right answer": golds} | texts
    tests: dict[Hashable, tuple[str | None, str, list[Pair]]] = {}  # equal ones count once
    for column, values in texts.items():
        for value, rows in grouped(range(len(pairs)), values.__getitem__).items():
            if len(rows) < len(pairs) and (column is None or len(rows) >= MIN_SLICE):
                tests.setdefault(tuple(rows), (column, value, [pairs[row] for row in rows]))
    factor = comparisons * len(tests) / 2
    return [Slice(name, value, Change.of(part, key, test, factor)) for name, value, part in tests.values()]
