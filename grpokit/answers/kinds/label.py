"""A label is one of a closed set of names. Case does not count, and an underscore is a space."""

import re
from collections.abc import Iterable

from grpokit.answers.phrases import without_lead_in


def spelling(label: str) -> str:
    """Return a label in a canonical form, which is the same however the label was written."""
    return " ".join(label.casefold().replace("_", " ").split()).strip("*`\"'“” ").rstrip(".。")


def same(answer: str, gold: str) -> bool:
    return spelling(gold) in (spelling(answer), spelling(without_lead_in(answer.strip())))


def named_in(reply: str, labels: Iterable[str]) -> list[str]:
    """Return the labels that a reply names. One that is only part of a longer label there does not count."""
    rest = spelling(reply)
    by_spelling = {spelling(label): label for label in labels}
    named = []
    for label in sorted(by_spelling.values(), key=len, reverse=True):
        rest, count = re.subn(whole_words(spelling(label)), "\0", rest)
        if count:
            named.append(label)
    return named


def is_denied(reply: str, label: str) -> bool:
    """Say whether a reply names a label only to say that it is not that."""
    return re.search(rf"(?:\bnot|n't) (?:an? |the )?{whole_words(spelling(label))}", spelling(reply)) is not None


def whole_words(text: str) -> str:
    """Return a pattern that matches this text, but not within a longer word or number.

    It does not look for spaces around the text, because Chinese has none.
    """
    return rf"(?<![a-z\dà-ӿ])(?<!\d[.,]){re.escape(text)}(?![a-z\dà-ӿ]|[.,]\d)"
