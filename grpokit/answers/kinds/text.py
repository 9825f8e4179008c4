"""Any other answer is text. It needs the gold answer's words, whatever its case, quotes, commas or first article."""

import re

from grpokit.answers.kinds.label import whole_words
from grpokit.answers.numbers import normalise
from grpokit.answers.phrases import count_words, is_hedged, without_lead_in
from grpokit.answers.rules import names_another_symbol, same_spelling
from grpokit.answers.units import families_differ

SENTENCE_WORDS = 30  # how many other words a reply may have around the answer that it names


def _plain(text: str) -> str:
    """Drop double quotes, commas, a leading article, and the spaces around a dash between digits."""
    text = re.sub(r"[\"“”]|,(?= )|(?<=\d),(?=\d{3}(?!\d))", "", text.replace("’", "'"))
    text = re.sub(r"(?i)^(?:the|an?) (?=\w)", "", text)
    return re.sub(r"(?<=\d) - (?=\d)", "-", text)


def same(answer: str, gold: str) -> bool:
    text = normalise(answer)
    expected = _plain(normalise(gold))
    if families_differ(answer, gold) or names_another_symbol(text, expected):
        return False
    return any(same_spelling(_plain(variant), expected) for variant in (text, without_lead_in(text)))


def is_named_in(reply: str, gold: str) -> bool:
    """Say whether a reply of about one sentence holds the answer. A longer one may just repeat the passage."""
    text = _plain(normalise(reply)).casefold()
    expected = _plain(normalise(gold)).casefold()
    rest, count = re.subn(whole_words(expected), " ", text)
    if not (expected and count):
        return False
    return count_words(rest) <= SENTENCE_WORDS and not is_hedged(rest, only_words=True)
