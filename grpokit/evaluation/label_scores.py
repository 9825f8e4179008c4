"""What a model gets wrong where the answers are labels: each label's score, and the commonest confusions."""

from collections import Counter
from statistics import fmean
from typing import NamedTuple

from grpokit.answers.grader import KIND
from grpokit.evaluation.problem_results import Result, grouped
from grpokit.evaluation.score_file import Scores


class LabelScore(NamedTuple):
    """The accuracy on the rows of one gold label."""

    label: str
    rows: int
    accuracies: list[float]  # in each evaluation, with tags ignored


def _labelled(scores: Scores) -> list[Result]:
    return [result for result in scores["problems"] if result.get(KIND) == "label" and "prediction" in result]


def label_scores(evaluations: list[Scores]) -> list[LabelScore]:
    """Return the labels that all the evaluations have, the weakest in the last one first."""
    if not evaluations:
        return []
    by_label = [grouped(_labelled(scores), lambda result: str(result["answer"])) for scores in evaluations]
    found = []
    for label, results in by_label[-1].items():
        if all(label in groups for groups in by_label):
            accuracies = [fmean(result["lenient_correct"] for result in groups[label]) for groups in by_label]
            found.append(LabelScore(label, len(results), accuracies))
    return sorted(found, key=lambda score: (score.accuracies[-1], -score.rows, score.label))


def confusions(scores: Scores, most: int) -> list[tuple[tuple[str, str], int]]:
    """Return the commonest pairs of a gold label and a wrong prediction, each with its count."""
    wrong = (result for result in _labelled(scores) if not result["lenient_correct"])
    counts = Counter((str(result["answer"]), str(result["prediction"])) for result in wrong)
    return counts.most_common(most)
