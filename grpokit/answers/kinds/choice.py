"""A choice is the letter of one option, such as B, (B) or "B. Paris"."""

import re

from grpokit.answers.numbers import normalise
from grpokit.answers.phrases import is_hedged, without_lead_in

_CHOICE = re.compile(r"(?:option )?\(?([a-z])(?:\)|[.:)] .*|\) .*)?")
_ANOTHER = re.compile(r"(?<![\w.])\(?[a-j][.)](?: |$)|(?:and|,|[.)]) \(?[b-j]$")


def fits(gold: str) -> bool:
    return re.fullmatch(r"\(?[a-j]\)?", normalise(gold).casefold()) is not None


def same(answer: str, gold: str) -> bool:
    text = without_lead_in(normalise(answer)).casefold()
    choice = _CHOICE.fullmatch(text)
    if not choice or is_hedged(text) or _ANOTHER.search(text[choice.end(1) :]):
        return False
    return choice[1] == normalise(gold).casefold().strip("()")
