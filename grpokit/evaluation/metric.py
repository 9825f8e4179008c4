"""Score held-out problems by a reward: `eval_metric`, or the total where the rows have no gold answers."""

import math
from statistics import fmean
from typing import Any

from grpokit.config.keys import SharedConfig
from grpokit.data.mixing import SOURCE, source_weights
from grpokit.errors import InputError
from grpokit.evaluation.estimates import mean_interval, score_estimate, share_interval
from grpokit.evaluation.file import FORMAT_VERSION, Scores, by_source, row_identity
from grpokit.rollout.groups import Group
from grpokit.scoring.loading import load_metric
from grpokit.scoring.rewards import missing_columns, weighted_total
from grpokit.scoring.scorer import Scorer

TOTAL = "total reward"


def _summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    scored = [row for row in rows if row["value"] is not None]
    mean, interval = score_estimate([row["value"] for row in scored], [row["weight"] for row in scored])
    return {"n": len(scored), "score": mean, "interval": interval}


def evaluate_metric(groups: list[Group], config: SharedConfig, trained: Scorer) -> Scores:
    """Every rank calls this, with a greedy rollout for each problem. `trained` has the rewards that the run learns."""
    metric, problems = load_metric(config), [group.problem for group in groups]
    # Their total is kept beside the metric, to show a reward that rises alone.
    rewards = [] if metric and any(missing_columns(each, problems) for each in trained.rewards) else trained.rewards
    scorer = Scorer([*rewards, metric] if metric and metric.__name__ not in Scorer(rewards).names else rewards)
    weights = source_weights(config.eval_data_path)
    rows: list[dict[str, Any]] = []
    for group in scorer.score(groups):
        (rollout,), source = group.rollouts, group.problem.get(SOURCE)
        values = [None if math.isnan(value) else value for value in rollout.rewards]
        total = weighted_total(values[: len(rewards)], trained.weights)
        value = values[scorer.names.index(metric.__name__)] if metric else total
        found = {"value": value, "weight": weights.get(source, 1), "reward": total, "source": source}
        reply = {"completion": rollout.completion, "length": rollout.length, "cut_off": rollout.cut_off}
        rows.append({**row_identity(group.problem), **found, **reply})
    name, scored = metric.__name__ if metric else TOTAL, [row for row in rows if row["value"] is not None]
    if not scored:
        culprit = f"eval_metric: {name}" if metric else f"Every reward ({', '.join(scorer.names)})"
        raise InputError(f"{culprit} returns None for every held-out problem. Name a reward that scores them.")
    whole, lengths, cut_off = _summary(rows), [row["length"] for row in rows], [row["cut_off"] for row in rows]
    return {
        "format_version": FORMAT_VERSION,
        "measure": "score",
        "metric": name,
        "score": whole["score"],
        "n": len(rows),
        "unscored": len(rows) - len(scored),
        "cut_off_rate": fmean(cut_off),
        "mean_length": fmean(lengths),
        "intervals": {
            "score": whole["interval"],
            "cut_off_rate": share_interval(cut_off),
            "mean_length": mean_interval(lengths),
        },
        "by_source": {source: _summary(part) for source, part in by_source(scored).items()},
        "rows": rows,
    }
