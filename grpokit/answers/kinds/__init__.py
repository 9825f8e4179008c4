"""The kinds of answer. Each file has one comparison, `same`, and most have `fits`, which recognises a gold answer."""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal

from grpokit.answers.kinds import choice, date, json, label, math, number, sets, text

Kind = Literal["number", "math", "choice", "label", "set", "date", "json", "text"]
WORKED_OUT = ("number", "math", "choice")  # the kinds that take reasoning; the others are looked up or recognised

# Each comparison takes the model's answer and then the gold answer.
COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "number": number.same,
    "math": math.same,
    "choice": choice.same,
    "label": label.same,
    "set": sets.same,
    "date": date.same,
    "json": json.same,
    "text": text.same,
}
_RECOGNISERS: dict[Kind, Callable[[str], bool]] = {
    "json": json.fits,
    "choice": choice.fits,
    "date": date.fits,
    "number": number.fits,
    "math": math.fits,
}


@lru_cache(maxsize=4096)
def kind_of(gold: str) -> Kind:
    """Return the kind of a gold answer, judged by its text alone.

    It is never a label or a set, because only the whole column of answers can show those.
    """
    return next((kind for kind, fits in _RECOGNISERS.items() if fits(gold)), "text")
