"""How a metric of any scale moved between two evaluations, and what else could explain that."""

from statistics import StatisticsError, correlation, fmean, linear_regression
from typing import Any

from grpokit.errors import InputError
from grpokit.evaluation.estimates import SIGNIFICANCE, paired_estimate
from grpokit.evaluation.file import Scores, by_source

Pair = tuple[dict[str, Any], dict[str, Any]]


def pair_rows(before: Scores, after: Scores) -> list[Pair]:
    """Of the problems that the metric scored both times."""
    if before["metric"] != after["metric"]:
        raise InputError(
            f"One file scores by {before['metric']}, and the other by {after['metric']}. Use one eval_metric."
        )
    old, new = (sorted(scores["rows"], key=lambda row: (row["id"], row["weight"])) for scores in (before, after))
    if [(row["id"], row["weight"]) for row in old] != [(row["id"], row["weight"]) for row in new]:
        raise InputError(
            f"The files score different problems ({len(old):,} and {len(new):,}). "
            "Run grpokit eval on the same eval_data_path for both."
        )
    if not (pairs := [(a, b) for a, b in zip(old, new, strict=True) if None not in (a["value"], b["value"])]):
        raise InputError(
            f"No problem has a score from {before['metric']} in both files. Use a metric that scores them."
        )
    return pairs


def _change(pairs: list[Pair], key: str, comparisons: int = 1) -> dict[str, Any]:
    weights = [old["weight"] for old, _ in pairs]
    before, after = (fmean([pair[side][key] for pair in pairs], weights) for side in (0, 1))
    interval, p_value = paired_estimate([new[key] - old[key] for old, new in pairs], weights)
    p_value = min(1.0, p_value * comparisons)
    is_clear = p_value < SIGNIFICANCE and not interval[0] <= 0 <= interval[1]
    verdict = "no_clear_change" if not is_clear else "better" if after > before else "worse"
    found = {"before": before, "after": after, "difference": after - before, "interval": interval, "p_value": p_value}
    return {"verdict": verdict, "n": len(pairs), **found}


def _length_explains(pairs: list[Pair]) -> bool:
    """Whether scores move with lengths so closely that the change of length accounts for most of the gain."""
    longer, gains = ([new[key] - old[key] for old, new in pairs] for key in ("length", "value"))
    # Where all lengths changed alike, only the answers themselves can show whether length pays.
    lengths, values = (
        (longer, gains) if len(set(longer)) > 1 else ([r[k] for p in pairs for r in p] for k in ("length", "value"))
    )
    try:
        is_linked = abs(correlation(lengths, values)) > max(0.3, 2 / len(pairs) ** 0.5)
    except StatisticsError:  # one of them is constant
        return False
    return is_linked and linear_regression(lengths, values).slope * fmean(longer) >= 0.75 * fmean(gains)


def compare_scores(before: Scores, after: Scores, comparisons: int) -> dict[str, Any]:
    pairs = pair_rows(before, after)
    change, length = _change(pairs, "value", comparisons), _change(pairs, "length")
    rewarded = [pair for pair in pairs if None not in (pair[0].get("reward"), pair[1].get("reward"))]
    reward = _change(rewarded, "reward") if rewarded else {"verdict": None}
    sources = by_source([old | {"pair": (old, new)} for old, new in pairs])
    is_better = change["verdict"] == "better"
    found: dict[str, Any] = change | {
        "measure": "score",
        "metric": before["metric"],
        "unscored": len(before["rows"]) - len(pairs),
        "rose": sum(new["value"] > old["value"] for old, new in pairs),
        "fell": sum(new["value"] < old["value"] for old, new in pairs),
        "length": length,
        "only_length": is_better and length["verdict"] != "no_clear_change" and _length_explains(pairs),
        "only_reward": not is_better and reward["verdict"] == "better",
        "by_source": {name: _change([row["pair"] for row in rows], "value") for name, rows in sources.items()},
    }
    heading = change["verdict"].replace("_", " ").capitalize()
    sentence = "{0}: on held-out problems, {metric} went from {before:.3g} to {after:.3g}.".format(heading, **found)
    if found["only_length"]:
        way = "longer" if length["difference"] > 0 else "shorter"
        sentence += f" But the answers got {way}, and that alone accounts for most of the rise. Read some of them."
    if found["only_reward"]:
        moved = "from {before:.3g} to {after:.3g}".format(**reward)
        sentence += f" The trained reward did rise, {moved}, so the model is learning something else than the metric."
    return found | {"sentence": sentence}


def explain_scores(comparison: dict[str, Any]) -> list[str]:
    line = "{difference:+.3g} (95% interval {interval[0]:+.3g} to {interval[1]:+.3g}, p = {p_value:.2g})."
    unscored = f" Another {comparison['unscored']:,} lack a score, and are left out." * bool(comparison["unscored"])
    return [
        f"{comparison['metric']}: {line.format(**comparison)}",
        "Of {n:,} problems, it rose on {rose:,} and fell on {fell:,}.".format(**comparison) + unscored,
        "Answers went from {before:.1f} to {after:.1f} tokens.".format(**comparison["length"]),
    ]
