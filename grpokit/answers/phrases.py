"""The words around an answer: those that lead up to it, those that hedge it, and how many there are."""

import re

_LEAD_IN = re.compile(r"(?i)(?:the )?(?:final |correct )?(?:answer|option|choice)(?: is\b|(?= ?:)|(?= \(?\w\b)) ?:? ?")
_HEDGING_WORDS = re.compile(r"\b(?:or|either|maybe|perhaps|possibly|not|\w+n't|except)\b|或")
_BOUNDS = re.compile(
    r"\b(?:between|(?:more|less|greater|fewer) than(?= -?\d)|at (?:least|most)|(?:over|under|above|below)(?= -?\d))\b"
    r"|^(?:after|before|since|until|up to) "
    r"|[<>≤≥≠±?]|\\(?:pm|neq?|[lg]eq?)\b"
)
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|\d+(?:[.,]\d+)*|[^\W\d{_UNSPACED}]+|[-+*/×÷=]")


def without_lead_in(text: str) -> str:
    """Drop an opening such as "The answer is"."""
    lead_in = _LEAD_IN.match(text)
    return text[lead_in.end() :].strip("*\"' ") if lead_in else text


def is_hedged(text: str, only_words: bool = False) -> bool:
    """Say whether a text offers several answers, denies one, or gives only a bound."""
    text = text.casefold()
    return bool(_HEDGING_WORDS.search(text) or (not only_words and _BOUNDS.search(text)))


def words_of(text: str) -> list[str]:
    """Split a text into words, numbers and operators. In a script with no spaces, two characters make a word."""
    return _WORD.findall(text)


def count_words(text: str) -> int:
    return len(words_of(text))
