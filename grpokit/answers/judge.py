"""Decide whether an answer has the gold answer's value."""

import math
import re
from collections import deque
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any

from grpokit.answers.format import AnswerFormat, boxed_contents
from grpokit.answers.latex import same_expression
from grpokit.answers.numbers import NUMBER, Number, normalise

MAX_ANSWERS = 4  # differently written answers in one completion
MAX_ANSWER_CHARS = 10_000  # beyond twice the gold answer's length

_PLAIN = re.compile(r"-?\d+(?:\.\d+)?")
_HEDGE = re.compile(
    r"\b(?:or|either|maybe|perhaps|possibly|not|\w+n't|except|between|(?:more|less|greater|fewer) than(?= -?\d)"
    r"|at (?:least|most)|(?:over|under|above|below)(?= -?\d))\b|[<>≤≥≠±?]|\\(?:pm|neq?|[lg]eq?)\b|或"
)
# Beside a number, these change its value: operators, variables and words for arithmetic.
_ARITHMETIC = re.compile(
    r"[\\^*+√π∞×÷|]|-(?![a-z]{2})|/(?! ?[a-z]{2}| ?[hsm]\b)|[万亿百]|千(?![克米瓦])"
    r"|(?<![a-z'’])[xyzk]\b|\b(?:pi|sqrt|squared|cubed|factorial|dozen|half"
    r"|twice|negative|minus|plus|log|ln|sin|cos|tan"
    r"|and (?:one|two|three|four|five|six|seven|eight|nine|ten|\w+teen|\w+ty))\b"
)
_LEAD_IN = re.compile(r"(?:the )?(?:final |correct )?(?:answer|option|choice)(?: is\b)? ?:? ?")
_STATED = re.compile(r"(?i)the (?:final )?answer is:? *(.{1,200}?)\.?$", re.MULTILINE)
_CHOICE = re.compile(r"(?:option )?\(?([a-j])(?:\)|[.:)] .*|\) .*)?")
_UNITS = {
    spelling: spellings[0]
    for unit in (
        "mm millimeter millimetre;cm centimeter centimetre;m meter metre;km kilometer kilometre;inch inche;"
        "ft foot feet;mi mile;mg milligram;g gram;kg kilogram;lb pound;oz ounce;ml milliliter millilitre;"
        "l liter litre;sec second;min minute;h hr hour;day;week;month;year;cent;dollar usd;am;pm"
    ).split(";")
    for spellings in [unit.split()]
    for spelling in spellings
}


def gold_answer(answer: Any) -> str:
    """The final value of a gold answer, which may be a number or a worked solution. Empty if it has none."""
    if isinstance(answer, float):
        # 15 digits drop binary noise such as 0.30000000000000004.
        exact = int(answer) if answer.is_integer() else f"{answer:.15g}"
        return format(Decimal(exact), "f") if math.isfinite(answer) else ""
    if isinstance(answer, int) and not isinstance(answer, bool):
        return str(Decimal(answer))
    if isinstance(answer, list) and len(answer) == 1:
        return gold_answer(answer[0])
    if not isinstance(answer, str | bool | Decimal):
        return ""
    _, hashes, text = str(answer).rpartition("####")
    marked = AnswerFormat().answers(text) or boxed_contents(text) or _STATED.findall(text)
    text = (marked[-1] if marked else text.strip().partition("\n")[0] if hashes else text).strip()
    return text if re.search(r"\w|∞", text) and text.lower() not in ("nan", "null", "n/a", "#n/a") else ""


def _unit(text: str) -> str | None:
    return _UNITS.get(text.strip().removesuffix("s"))


def _is_algebra(text: str) -> bool:
    """Whether a number has a variable or a factorial attached, as in 2n or 5!, and not a unit, as in 2m or 3rd."""
    attached = re.findall(r"\d(!|[a-z]{1,2}\b(?<!e))", text)
    return any(letters not in (*_UNITS, "s", "st", "nd", "rd", "th") for letters in attached)


@lru_cache(maxsize=1024)
def _gold_number(gold: str) -> tuple[Number, str | None] | None:
    """The gold answer's value and unit, where it is a number: "18 kg" is one, and "Apollo 11" is not."""
    text = re.sub(r"^(?:[a-z] ?= ?|\+)", "", normalise(gold))
    match = NUMBER.match(text)
    rest = text[match.end() :] if match else ""
    is_unit = re.fullmatch(r"(?: ?[^\W\d]{2,}[ /]?[^\W\d]*| ?[gmlsh]| ?[^\W\da-z])?", rest[:40]) and len(rest) <= 40
    if not match or not is_unit or _ARITHMETIC.search(rest) or _is_algebra(text):
        return None
    return Number.from_match(match), _unit(rest)


def _has_number(text: str, gold: Number, gold_unit: str | None, bare: bool) -> bool | None:
    """Whether the text states this one number. None where it is not a plain statement of a number."""
    working, _, result = text.rpartition("=")
    if re.search(r"=.*(?:, |\band\b)|;|\d,? \d+(?![\d/])", working[-500:]):  # x = 17, x = 18
        return False
    matches = list(islice(NUMBER.finditer(result.strip().removeprefix("+")), MAX_ANSWERS + 1))
    words = NUMBER.sub(" ", result.strip().removeprefix("+"))
    if not matches or _ARITHMETIC.search(words) or _is_algebra(result):
        return None
    if len(matches) > MAX_ANSWERS or (bare and (working or re.search(r"\w", words))):
        return False
    unit = _unit(matches[-1].string[matches[-1].end() :])
    if unit and gold_unit and unit != gold_unit:
        return False
    return all(Number.from_match(match).equals(gold) for match in matches)


def same_value(answer: str, gold: str, bare: bool = False) -> bool:
    """Compare by value. A `bare` answer must be nothing but the value, with no words around it."""
    if not gold or len(answer) > MAX_ANSWER_CHARS + 2 * len(gold):
        return False
    if answer == gold:
        return True
    if _PLAIN.fullmatch(answer) and _PLAIN.fullmatch(gold):  # the usual case, several times faster
        return Decimal(answer) == Decimal(gold)
    text, gold_text = normalise(answer), normalise(gold)
    if not bare and (lead_in := _LEAD_IN.match(text)) and text != gold_text:
        text = text[lead_in.end() :].strip("*\"' ")
    if text == gold_text:
        return True
    if _HEDGE.search(text) and not _HEDGE.search(gold_text):
        return False
    if re.fullmatch(r"\(?[a-j]\)?", gold_text):
        choice = _CHOICE.fullmatch(text)
        others = choice and re.search(r"(?<![\w.])\(?[a-j][.)](?: |$)|(?:and|,|[.)]) \(?[b-j]$", text[choice.end(1) :])
        return bool(choice and choice[1] in gold_text and not others)
    if gold_number := _gold_number(gold):
        verdict = _has_number(text, *gold_number, bare)
        if verdict is not None:
            return verdict
        # A power or a root may spell the number. A bare sum or product is work left undone, and is not paid.
        if not re.search(r"[\^√]|\\(?!times|cdot|div)[a-z]", text):
            return False
    elif not re.search(r"[\d\\^+=√π∞]", gold):
        return False
    return same_expression(answer, gold)


def is_correct(text: str, answer: Any, answer_tag: str = "answer") -> bool:
    """Whether a completion gives the gold answer, and no other.

    The answer is what follows the tag, closed or not. With no tag, the completion must be nothing but the value.
    """
    gold = gold_answer(answer)
    answers = set(AnswerFormat(answer_tag=answer_tag).answers(text))
    if not answers:
        return same_value(text.strip(), gold, bare=True)
    return len(answers) <= MAX_ANSWERS and all(same_value(given, gold) for given in answers)


def is_leniently_correct(text: str, answer: Any, answer_tag: str = "answer") -> bool:
    """Whether a completion ends on the gold answer, tags or no tags: its last box, stated answer, number or line."""
    if is_correct(text, answer, answer_tag):
        return True
    gold = gold_answer(answer)
    ending = re.sub(r"</?\w+>", "\n", text[-MAX_ANSWER_CHARS:]).strip()
    if (marked := boxed_contents(ending) or _STATED.findall(ending)) and same_value(marked[-1], gold):
        return True
    if gold_number := _gold_number(gold):
        last = deque(NUMBER.finditer(normalise(ending.replace("\n", " ; "))), maxlen=1)
        return bool(last) and Number.from_match(last[0]).equals(gold_number[0])
    return same_value((marked or ending.splitlines() or [""])[-1], gold)
