"""Score held-out rows by the measure that suits them: accuracy, a reward model's score, or likelihood."""

from typing import Literal

from grpokit.config.keys import SharedConfig
from grpokit.data.examples import fitting
from grpokit.data.problems import Problem
from grpokit.errors import InputError, suggest
from grpokit.evaluation.file import Scores
from grpokit.evaluation.likelihood import evaluate_likelihood
from grpokit.evaluation.reward import evaluate_reward
from grpokit.evaluation.scores import evaluate
from grpokit.rollout.sampler import Sampler


def choose_measure(rows: list[Problem], config: SharedConfig) -> Literal["accuracy", "reward", "likelihood"]:
    """It refuses rows that have none."""
    if config.data_kind in ("problems", "pairs", "text"):
        return "accuracy" if config.data_kind == "problems" else "likelihood"
    can_answer = config.recipe_keys.eval_measure != "perplexity" and not config.recipe_keys.vision
    if can_answer and all(row.get("answer") for row in rows):
        return "accuracy"
    if config.recipe_keys.reward_model_name:
        return "reward"
    for row in (row for row in rows if not row.get("completion")):
        raise InputError(
            f"A held-out row has nothing to be scored against: {row['question'][:80]!r}. Give it an answer or a reply."
        )
    return "likelihood"


def usable_rows(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> list[Problem]:
    """Leave out those that are too long, with a warning, and check `eval_columns`."""
    known = {key for row in rows for key in row} - {"prompt"}
    for name in set(config.eval_columns or ()) - known if rows else ():
        hint = suggest(name, known) or f" Choose among {', '.join(sorted(known))}."
        raise InputError(f"eval_columns: the held-out problems have no column {name}.{hint}")
    whole = choose_measure(rows, config) == "likelihood"
    return fitting(sampler.codec, rows, config, sampler.model.config, "held-out", whole)


def score_rows(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> Scores:
    scorers = {"accuracy": evaluate, "reward": evaluate_reward, "likelihood": evaluate_likelihood}
    return scorers[choose_measure(rows, config)](sampler, rows, config)
