"""Compare two evaluations problem by problem, and give a verdict."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from grpokit.errors import InputError
from grpokit.evaluation.estimates import (
    SIGNIFICANCE,
    Interval,
    detectable_difference,
    difference_interval,
    exact_p_value,
    ratio_estimate,
)
from grpokit.evaluation.file import Scores, by_source, measure_of
from grpokit.evaluation.score_change import Pair, compare_scores, explain_scores

FORMAT_VERSION = 1
OPTIMISTIC = (
    "This is optimistic: the checkpoint was chosen for its score on these same problems. Confirm it on other ones."
)
_CLOSER_FIT = "That shows a closer fit to such rows, not that answers are right."
_MEANS = {  # what each measure's rows hold, and what a rise is worth
    "perplexity": ("log-likelihood a token", _CLOSER_FIT),
    "margin": ("the chosen reply's lead in log-likelihood", _CLOSER_FIT),
    "reward": ("the reward model's score", "The run was trained on that model's scores, so read some replies too."),
}


@dataclass(frozen=True)
class Change:
    """How one yes-or-no result moved."""

    before: float
    after: float
    gained: int
    lost: int
    difference: float
    interval: Interval
    p_value: float

    @classmethod
    def of(cls, pairs: list[Pair], key: str, comparisons: int = 1) -> "Change":
        counts, n = Counter((before[key], after[key]) for before, after in pairs), len(pairs)
        gained, lost, kept = counts[False, True], counts[True, False], counts[True, True]
        interval, p_value = difference_interval(gained, lost, n), min(1.0, comparisons * exact_p_value(gained, lost))
        return cls((kept + lost) / n, (kept + gained) / n, gained, lost, (gained - lost) / n, interval, p_value)

    @property
    def rose(self) -> bool:
        return self.p_value < SIGNIFICANCE and self.difference > 0

    @property
    def fell(self) -> bool:
        return self.p_value < SIGNIFICANCE and self.difference < 0

    def __str__(self) -> str:
        return f"from {self.before:.1%} to {self.after:.1%}"


def _identity(result: dict[str, Any]) -> tuple[str, str]:
    return " ".join(str(result["question"]).split()), str(result["answer"])


def pair_up(before: Scores, after: Scores) -> list[Pair]:
    """In the order of `before`. The files may list the problems in different orders."""
    waiting: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in reversed(after["problems"]):
        waiting.setdefault(_identity(result), []).append(result)
    first, second = (Counter(map(_identity, scores["problems"])) for scores in (before, after))
    if unmatched := (first - second) + (second - first):
        raise InputError(
            f"The files score different problems ({first.total():,} and {second.total():,}, of which "
            f"{(first & second).total():,} are in both; not {next(iter(unmatched))[0][:80]!r}). "
            "Run grpokit eval on the same eval_data_path for both."
        )
    return [(result, waiting[_identity(result)].pop()) for result in before["problems"]]


def _verdict(strict: Change, lenient: Change, layout: Change, reformatted: int, limit: str) -> tuple[str, str]:
    """Accuracy must rise both with the tags and without them. Otherwise the gain may be the format's."""
    if strict.fell:
        return "worse", f"Worse: accuracy fell {strict}, and with tags ignored it went {lenient}."
    if lenient.fell:
        return "worse", f"Worse: with tags ignored accuracy fell {lenient}, and with them it went {strict}."
    if strict.rose and lenient.rose:
        return "better", f"Better: accuracy rose {strict}, and with tags ignored {lenient}, so the answers improved."
    if not lenient.rose and (2 * reformatted >= strict.gained - strict.lost if strict.rose else layout.rose):
        return "format_only", (
            f"Only the format improved: its rate went {layout} and accuracy {strict}, "
            f"but with tags ignored accuracy went {lenient}, which is no clear gain."
        )
    if strict.rose or lenient.rose:
        limit = "only one of the two rose beyond chance, and a verdict of better needs both"
    return "no_clear_change", f"No clear change: accuracy went {strict}, and with tags ignored {lenient}; {limit}."


def _compare_means(before: Scores, after: Scores, comparisons: int) -> dict[str, Any]:
    """A paired t-test, with the row as the unit of chance."""
    old, new = (sorted(scores["rows"], key=lambda row: (row["id"], row["weight"])) for scores in (before, after))
    if [(row["id"], row["weight"]) for row in old] != [(row["id"], row["weight"]) for row in new]:
        raise InputError(
            f"The files score different rows ({len(old):,} and {len(new):,}), or split them into different tokens. "
            "Run grpokit eval on the same eval_data_path, with the same tokenizer, for both."
        )
    weights = [row["weight"] for row in old]
    changes = [b["value"] - a["value"] for a, b in zip(old, new, strict=True)]
    difference, interval, p_value = ratio_estimate(changes, weights)
    p_value = min(1.0, comparisons * p_value)
    first, last = (sum(row["value"] for row in rows) / sum(weights) for rows in (old, new))
    change = f"{_MEANS[before['measure']][0]} went from {first:+.2f} to {last:+.2f}"
    if before["measure"] == "perplexity":
        change = f"perplexity went from {math.exp(min(-first, 700)):,.2f} to {math.exp(min(-last, 700)):,.2f}"
    verdict = "no_clear_change" if p_value >= SIGNIFICANCE else "better" if difference > 0 else "worse"
    return {
        "verdict": verdict,
        "sentence": f"{verdict.replace('_', ' ').capitalize()}: on held-out rows, {change}.",
        "n": len(old),
        "measure": before["measure"],
        "difference": difference,
        "interval": interval,
        "p_value": p_value,
        "rose": sum(change > 0 for change in changes),
    }


def compare(before: Scores, after: Scores, comparisons: int = 1) -> dict[str, Any]:
    """Where this is one of several `comparisons`, its p-values are multiplied by their number (Bonferroni)."""
    if (measure := measure_of(before)) != measure_of(after):
        raise InputError(f"One file measures {measure}, and the other {measure_of(after)}. Score both with one config.")
    comparison = {"accuracy": _compare_answers, "score": compare_scores}.get(measure, _compare_means)(
        before, after, comparisons
    )
    if forgotten := [name for name, part in comparison.get("by_source", {}).items() if part["verdict"] == "worse"]:
        comparison["sentence"] += f" It got worse on {', '.join(forgotten)}."
    return {"format_version": FORMAT_VERSION, **comparison, "optimistic": bool(after.get("chosen_on_these_problems"))}


def _by_source(pairs: list[Pair]) -> dict[str, Any]:
    sources = by_source([old | {"pair": (old, new)} for old, new in pairs])
    changes = {name: Change.of([row["pair"] for row in rows], "correct") for name, rows in sources.items()}
    return {
        name: asdict(change) | {"verdict": "better" if change.rose else "worse" if change.fell else "no_clear_change"}
        for name, change in changes.items()
    }


def _compare_answers(before: Scores, after: Scores, comparisons: int) -> dict[str, Any]:
    pairs = pair_up(before, after)
    strict, lenient, layout = (
        Change.of(pairs, key, comparisons) for key in ("correct", "lenient_correct", "formatted")
    )
    reformatted = sum(new["correct"] and not old["correct"] and old["lenient_correct"] for old, new in pairs)
    detectable = detectable_difference(max(change.gained + change.lost for change in (strict, lenient)), len(pairs))
    limit = f"{len(pairs):,} problems can show a difference of about {100 * detectable:.0f} points"
    verdict, sentence = _verdict(strict, lenient, layout, reformatted, limit)
    return {
        "verdict": verdict,
        "sentence": sentence,
        "n": len(pairs),
        "accuracy": asdict(strict),
        "lenient_accuracy": asdict(lenient),
        "format_rate": asdict(layout),
        "newly_right": strict.gained - reformatted,
        "newly_formatted": reformatted,
        "newly_wrong": strict.lost,
        "detectable_difference": detectable,
        **({"by_source": sources} if (sources := _by_source(pairs)) else {}),
    }


def explain(comparison: dict[str, Any]) -> list[str]:
    """The lines that lead up to the verdict's sentence."""
    lines, caveat = [], [OPTIMISTIC] if comparison["optimistic"] else []
    line = "Source {0}: {before:{1}} to {after:{1}} (p = {p_value:.2g})."
    form = ".3g" if "measure" in comparison else ".1%"
    caveat[:0] = [line.format(name, form, **part) for name, part in comparison.get("by_source", {}).items()]
    if comparison.get("measure") == "score":
        return [*explain_scores(comparison), *caveat]
    if measure := comparison.get("measure"):
        what, worth = _MEANS[measure]
        line = "{0}: {difference:+.3f} (95% interval {interval[0]:+.3f} to {interval[1]:+.3f}, p = {p_value:.2g})."
        return [
            line.format(what.capitalize(), **comparison),
            "It rose on {rose:,} of {n:,} rows. ".format(**comparison) + worth,
            *caveat,
        ]
    for name, label in (("accuracy", "Accuracy"), ("lenient_accuracy", "With tags ignored"), ("format_rate", "Format")):
        change = comparison[name]
        low, high = (f"{100 * end:+.1f}" for end in change["interval"])
        lines.append(
            f"{label}: {change['before']:.1%} to {change['after']:.1%}, {100 * change['difference']:+.1f} points "
            f"(95% interval {low} to {high}, p = {change['p_value']:.2g})."
        )
    split = "Of {n:,} problems, {newly_right:,} are newly right, {newly_formatted:,} were right and are now formatted, "
    split += "and {newly_wrong:,} are newly wrong."
    power = f"This many problems can show a difference of about {100 * comparison['detectable_difference']:.0f} points."
    return [*lines, split.format(**comparison), power, *caveat]
