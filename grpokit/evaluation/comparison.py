"""Compare two evaluations, and give a verdict."""

from dataclasses import asdict
from statistics import StatisticsError, correlation, fmean, linear_regression

from grpokit.evaluation.changes import Change, Pair, distinct, pair_up, paired_test, slices
from grpokit.evaluation.estimates import detectable_difference
from grpokit.evaluation.guessing import against_constant_answer, against_constant_reply
from grpokit.evaluation.problem_results import grouped
from grpokit.evaluation.retention import compare_retention
from grpokit.evaluation.score_file import Scores
from grpokit.evaluation.verdict_text import Comparison, opening

FORMAT_VERSION = 1


def _listed(change: Change) -> Comparison:
    return asdict(change) | {"verdict": change.verdict}


def _verdict_on_answers(strict: Change, lenient: Change, layout: Change) -> str:
    """Give the verdict on answers, which rests on the accuracy that does not depend on the format."""
    if lenient.rose:
        return "mixed" if strict.fell else "better"
    if lenient.fell or strict.fell:
        return "worse"
    return "format_only" if strict.rose or layout.rose else "no_clear_change"


def _compare_answers(pairs: list[Pair], comparisons: int) -> Comparison:
    test = paired_test("accuracy")
    strict = Change.of(pairs, "correct", test, comparisons)
    lenient = Change.of(pairs, "lenient_correct", test, comparisons)
    layout = Change.of(pairs, "formatted", test, comparisons)
    reformatted = sum(
        all(new["correct"] and not old["correct"] and old["lenient_correct"] for old, new in copies)
        for copies in distinct(pairs)
    )
    return {
        "verdict": _verdict_on_answers(strict, lenient, layout),
        "n": strict.n,
        "accuracy": _listed(strict),
        "lenient_accuracy": _listed(lenient),
        "format_rate": _listed(layout),
        "newly_right": lenient.gained,
        "newly_formatted": reformatted,
        "newly_wrong": lenient.lost,
        "detectable_difference": detectable_difference(lenient.gained + lenient.lost, strict.n),
        "was_unread": fmean(old.get("is_read", True) for old, _ in pairs) < 0.5,
        "guessing": against_constant_answer(pairs, test),
    }


def _compare_values(pairs: list[Pair], measure: str, comparisons: int) -> Comparison:
    change = Change.of(pairs, "value", paired_test(measure), comparisons)
    return _listed(change) | {
        "measure": measure,
        "is_clear": change.rose or change.fell,
        "rose": change.gained,
        "fell": change.lost,
        "guessing": None,
    }


def _length_explains(pairs: list[Pair]) -> bool:
    """Say whether scores move with lengths so closely that the change of length accounts for most of the gain."""
    length_changes = [new["length"] - old["length"] for old, new in pairs]
    gains = [new["value"] - old["value"] for old, new in pairs]
    if len(set(length_changes)) > 1:
        lengths, values = length_changes, gains
    else:  # all lengths changed alike, so only the answers themselves can show whether length pays
        lengths = [result["length"] for pair in pairs for result in pair]
        values = [result["value"] for pair in pairs for result in pair]
    try:
        is_linked = abs(correlation(lengths, values)) > max(0.3, 2 / len(pairs) ** 0.5)
    except StatisticsError:  # one of them is constant
        return False
    if not is_linked:
        return False
    gain_from_length = linear_regression(lengths, values).slope * fmean(length_changes)
    return gain_from_length >= 0.75 * fmean(gains)


def _compare_metric(pairs: list[Pair], after: Scores, comparisons: int) -> Comparison:
    """Compare a metric, and find what else could explain how it moved."""
    found = _compare_values(pairs, "score", comparisons)
    test = paired_test("score")
    length = Change.of(pairs, "length", test)
    unscored = Change.of(pairs, "unscored", test)
    rewarded = [(old, new) for old, new in pairs if None not in (old.get("reward"), new.get("reward"))]
    reward = Change.of(rewarded, "reward", test) if rewarded else None
    is_better = found["verdict"] == "better"
    return found | {
        "verdict": "mixed" if is_better and unscored.rose else found["verdict"],
        "metric": after["metric"],
        "length": _listed(length),
        "reward": _listed(reward) if reward else None,
        "only_reward": bool(not is_better and reward and reward.rose),
        "only_length": is_better and (length.rose or length.fell) and _length_explains(pairs),
        "unscored": sum(old["unscored"] or new["unscored"] for old, new in pairs),
        "unscored_share": _listed(unscored),
        "guessing": against_constant_reply(pairs, after.get("constant_reply"), test),
    }


def _final_verdict(found: Comparison) -> str:
    """Lower a verdict for a model that does not beat guessing, or that has clearly lost something."""
    if found["verdict"] != "worse" and found["guessing"] and not found["guessing"]["beats_constant"]:
        return "no_better_than_guessing"
    has_fall = any(fall["verdict"] == "worse" for fall in found["falls"])
    has_forgotten = found["ordinary"] and found["ordinary"]["is_clear_loss"]
    if found["verdict"] == "better" and (has_fall or has_forgotten):
        return "mixed"
    return found["verdict"]


def compare(before: Scores, after: Scores, comparisons: int = 1) -> Comparison:
    """Compare two evaluations. As one of several `comparisons`, its p-values are multiplied by their number."""
    pairs = pair_up(before, after)
    measure = before["measure"]
    if measure == "accuracy":
        found = _compare_answers(pairs, comparisons)
    elif measure == "score":
        found = _compare_metric(pairs, after, comparisons)
    else:
        found = _compare_values(pairs, measure, comparisons)
    test = paired_test(measure)
    key = "lenient_correct" if measure == "accuracy" else "value"
    falls = [part for part in slices(pairs, key, test, comparisons) if part.change.difference < 0]
    falls.sort(key=lambda part: part.change.difference)
    sources = grouped(pairs, lambda pair: str(pair[0].get("source")))
    source_names = sorted(sources) if len(sources) > 1 else []
    found |= {
        "falls": [{"column": part.column, "value": part.value, "of": key} | _listed(part.change) for part in falls],
        "by_source": {name: _listed(Change.of(sources[name], key, test)) for name in source_names},
        "ordinary": compare_retention(before.get("ordinary", []), after.get("ordinary", [])),
        "copies": len(pairs) - found["n"],
        "left_out": max(scores.get("left_out", 0) for scores in (before, after)),
        "optimistic": any(scores.get("chosen_on_these_problems") for scores in (before, after)),
        "waived": sorted({*before.get("waived", ()), *after.get("waived", ())}),
    }
    found["verdict"] = _final_verdict(found)
    return {"format_version": FORMAT_VERSION, **found, "sentence": opening(found)}
