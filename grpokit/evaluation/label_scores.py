"""What a model gets wrong where the answers are labels: each label's score, and the commonest confusions."""

from collections import Counter
from statistics import fmean
from typing import NamedTuple

from grpokit.answers.grader import KIND
from grpokit.evaluation.problem_results import Result, grouped
from grpokit.evaluation.score_file import Scores


class LabelScore(NamedTuple):
    label: str
    rows: int
    accuracies: list[float]  # in each evaluation, with tags ignored


def _labelled(scores: Scores) -> list[Result]:
    return [each for each in scores["problems"] if each.get(KIND) == "label" and "prediction" in each]


def label_scores(evaluations: list[Scores]) -> list[LabelScore]:
    """Return the labels that all the evaluations have, the weakest in the last one first."""
    parts = [grouped(_labelled(scores), lambda result: str(result["answer"])) for scores in evaluations]
    found = [
        LabelScore(label, len(results), [fmean(each["lenient_correct"] for each in part[label]) for part in parts])
        for label, results in (parts[-1].items() if parts else ())
        if all(label in part for part in parts)
    ]
    return sorted(found, key=lambda score: (score.accuracies[-1], -score.rows, score.label))


def confusions(scores: Scores, most: int) -> list[tuple[tuple[str, str], int]]:
    """Return the commonest pairs of a gold label and a wrong prediction, each with its count."""
    wrong = (each for each in _labelled(scores) if not each["lenient_correct"])
    return Counter((str(each["answer"]), str(each["prediction"])) for each in wrong).most_common(most)
