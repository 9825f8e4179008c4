"""Score held-out rows by the measure that suits them: accuracy where they have gold answers, and else likelihood."""

from grpokit.config.keys import SharedConfig
from grpokit.data.examples import fitting
from grpokit.data.problems import Problem
from grpokit.errors import InputError, suggest
from grpokit.evaluation.file import Scores
from grpokit.evaluation.likelihood import evaluate_likelihood
from grpokit.evaluation.scores import evaluate
from grpokit.rollout.sampler import Sampler


def scores_answers(rows: list[Problem], config: SharedConfig) -> bool:
    """Whether the measure is accuracy. It refuses rows that have no measure."""
    if config.data_kind in ("problems", "pairs", "text"):
        return config.data_kind == "problems"
    if (
        config.option("eval_measure") != "perplexity"
        and not config.option("vision")
        and all(r.get("answer") for r in rows)
    ):
        return True
    for row in (row for row in rows if not row.get("completion")):
        raise InputError(
            f"A held-out row has nothing to be scored against: {row['question'][:80]!r}. Give it an answer or a reply."
        )
    return False


def usable_rows(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> list[Problem]:
    """Leave out those that are too long, with a warning, and check `eval_columns`."""
    known = {key for row in rows for key in row} - {"prompt"}
    for name in set(config.eval_columns or ()) - known if rows else ():
        hint = suggest(name, known) or f" Choose among {', '.join(sorted(known))}."
        raise InputError(f"eval_columns: the held-out problems have no column {name}.{hint}")
    return fitting(sampler.codec, rows, config, sampler.model.config, "held-out", not scores_answers(rows, config))


def score_rows(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> Scores:
    return (evaluate if scores_answers(rows, config) else evaluate_likelihood)(sampler, rows, config)
