"""Read an evaluation file, and put its scores into words."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from grpokit.errors import InputError, NewerFormatError, first_line
from grpokit.storage.migrations import SCORES_VERSION, current_scores
from grpokit.text_files import SAVE_AS_UTF8, open_text

MAX_BYTES = 1 << 30
Scores = dict[str, Any]
LABELS = {
    "score": "score",
    "accuracy": "accuracy",
    "lenient_accuracy": "accuracy, tags ignored",
    "majority_accuracy": "majority vote",
    "format_rate": "format rate",
    "cut_off_rate": "cut off",
    "mean_length": "tokens",
    "perplexity": "perplexity",
    "reward": "reward model's score",
    "margin": "margin of the chosen reply",
    "preference_accuracy": "chosen reply likelier",
}
# The number format of each measure. Any other measure is a share.
_FORMS = {"score": ".3g", "mean_length": ".1f", "perplexity": ",.2f", "margin": "+.2f", "reward": "+.3f"}


class _Result(BaseModel):
    """The fields of a problem's result that a comparison needs, where the measure is not accuracy."""

    id: str
    value: float | None
    weight: float = Field(gt=0)
    columns: dict[str, object] = {}


class _Answer(BaseModel):
    """The fields of a graded answer that a comparison of accuracy needs."""

    question: object
    answer: object
    correct: bool
    lenient_correct: bool
    formatted: bool
    columns: dict[str, object] = {}


class _File(BaseModel):
    """The fields that every evaluation file has."""

    format_version: int
    measure: Literal["accuracy", "score", "perplexity", "margin", "reward"]
    problems: list[dict[str, object]] = Field(min_length=1)


def ranking_value(measure: str, value: float) -> float:
    """Return a value that is higher for a better score."""
    return -value if measure == "perplexity" else value


def read_scores(path: Path) -> Scores:
    fix = "Name a file that grpokit eval wrote, or a run's eval_before.json or eval_after.json."
    with open_text(path, MAX_BYTES, fix=SAVE_AS_UTF8) as file:
        text = file.read()
    try:
        stored = json.loads(text)
        scores = current_scores(stored) if isinstance(stored, dict) else stored
        if isinstance(scores, dict) and scores.get("format_version", 0) > SCORES_VERSION:
            raise NewerFormatError(path, scores["format_version"])
        measure = _File.model_validate(scores, strict=True).measure
        schema = _Answer if measure == "accuracy" else _Result
        for result in scores["problems"]:
            schema.model_validate(result, strict=True)
    except ValidationError as failure:
        error = failure.errors()[0]
        place = ".".join(map(str, error["loc"])) or "its content"
        raise InputError(f"{path} is not an evaluation file ({place}: {error['msg']}). {fix}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({first_line(error)}). {fix}") from None
    except (AttributeError, KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{path} is not an evaluation file ({first_line(error)}). {fix}") from None
    return scores


def describe(scores: Scores) -> str:
    if scores["measure"] == "score":
        return f"{scores['metric']} {headline(scores)}, on {scores['n']:,} problems"
    if scores["measure"] != "accuracy":
        values = ", ".join(f"{label} {value}" for label, (value, _) in measures(scores).items())
        return f"{values}, on {scores['n']:,} rows"
    return (
        f"accuracy {scores['accuracy']:.1%} ({scores['lenient_accuracy']:.1%} with tags ignored), "
        f"format rate {scores['format_rate']:.1%}, on {scores['n']:,} problems"
    )


def headline(scores: Scores) -> str:
    """Return the score that decides what is better, with its interval."""
    measure = scores["measure"]
    form = _FORMS.get(measure, ".1%")
    ends = scores["intervals"][measure]
    return f"{scores[measure]:{form}} ({ends[0]:{form}} to {ends[1]:{form}})"


def _shown(part: Scores) -> tuple[str, str]:
    """Return the score of one source, or of one value of a column, and its interval."""
    measure = "score" if "score" in part else "accuracy"
    form = _FORMS.get(measure, ".1%")
    return format(part[measure], form), " to ".join(format(end, form) for end in part["interval"])


def measures(scores: Scores) -> dict[str, tuple[str, str]]:
    """Return each measure's label, with its value and its interval as text."""
    rows = {}
    for name in scores.get("intervals") or [name for name in LABELS if name in scores]:
        form = _FORMS.get(name, ".1%")
        ends = scores.get("intervals", {}).get(name, ())
        label = scores["metric"] if name == "score" else LABELS.get(name, name)
        rows[label] = (format(scores[name], form), " to ".join(format(end, form) for end in ends))
    for source, part in scores.get("by_source", {}).items():
        rows[f"source {source[:60]} ({part['n']:,})"] = _shown(part)
    for column, parts in scores.get("by_column", {}).items():
        for value, part in parts.items():
            rows[f"{column} = {value[:60]} ({part['n']:,})"] = _shown(part)
    return rows
