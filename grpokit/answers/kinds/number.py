"""A number may have a unit, or the name of what it counts. Where both sides have one, they must mean the same."""

import re
from functools import lru_cache
from itertools import islice

from grpokit.answers.kinds import date, math
from grpokit.answers.numbers import NUMBER, Number, normalise
from grpokit.answers.phrases import is_hedged, without_lead_in
from grpokit.answers.rules import names_another_symbol, names_another_variable
from grpokit.answers.units import is_named_unit, quantity, units_differ, without_temperature_scale, words_differ

MAX_NUMBERS = 4  # how many numbers one answer may hold; each must equal the gold answer
# Beside a number, these change its value: operators, variables and words for arithmetic.
_ARITHMETIC = re.compile(
    r"[\\^*+√π∞×÷|]|-(?![a-z]{2})|/(?! ?[a-z]{2}| ?[hsm]\b)|[万亿百]|千(?![克米瓦])"
    r"|(?<![a-z'’])[xyzk]\b|\b(?:pi|sqrt|squared|cubed|factorial|dozen|half|[mb]ill?i?(?:on|ón|ard)\w*"
    r"|twice|negative|minus|plus|log|ln|sin|cos|tan"
    r"|and (?:one|two|three|four|five|six|seven|eight|nine|ten|\w+teen|\w+ty))\b"
)
_UNIT = re.compile(r"(?: ?[^\W\d]{2,}[ /]?[^\W\d]*| ?[gmlsh]| ?[^\W\da-z])?")
_DECADE = re.compile(r"\b\d{3}0s\b")
_SCALED_PRICE = re.compile(r"(?i)[$€£¥₹] ?[\d.,]+ ?(?:m|bn)\b(?!\$)")  # £30m is not 30
# Directly after a number, these letters are not variables.
_ATTACHED = "m g l s h mm cm km ft mi mg kg lb oz ml hr am pm st nd rd th".split()


def _is_algebra(text: str) -> bool:
    """Say whether a number has a variable or a factorial attached, as in 2n or 5!, and not a unit, as in 2m or 3rd."""
    attached = re.findall(r"\d(!|[a-z]{1,2}\b(?<!e))", text)
    return any(letters not in _ATTACHED for letters in attached)


def _is_name(text: str) -> bool:
    """Say whether a number is part of a name, as in 1st Avenue, 3 Musketeers and the 1990s."""
    capitalised = re.findall(r"(?<=\w )[A-Z][a-z]{2,}", text[:200])
    return bool(_DECADE.search(text)) or not all(map(is_named_unit, capitalised))


@lru_cache(maxsize=1024)
def value_of(gold: str) -> Number | None:
    """Return the gold answer's value, where it is a number: "18 kg" is one, and "Apollo 11" is not."""
    written = normalise(quantity(without_temperature_scale(gold)).value)
    text = re.sub(r"^(?:[a-z] ?= ?|\+)| ?\([a-z]{3,}\)$", "", written.casefold())
    match = NUMBER.match(text)
    if not match:
        return None
    rest = text[match.end() :]
    if len(rest) > 40 or not _UNIT.fullmatch(rest) or _ARITHMETIC.search(rest) or _is_algebra(text):
        return None
    if _is_name(written) or _SCALED_PRICE.search(gold):
        return None
    return Number.from_match(match)


def fits(gold: str) -> bool:
    return value_of(gold) is not None


def _states(text: str, gold: Number) -> bool | None:
    """Say whether the text states this one number. Return None if it does not plainly state any number."""
    working, _, result = text.rpartition("=")
    if re.search(r"=.*(?:, |\band\b)|;|\d,? \d+(?![\d/])", working[-500:]):  # x = 17, x = 18
        return False
    result = result.strip().removeprefix("+")
    matches = list(islice(NUMBER.finditer(result), MAX_NUMBERS + 1))
    if not matches or _ARITHMETIC.search(NUMBER.sub(" ", result)) or _is_algebra(result):
        return None
    return len(matches) <= MAX_NUMBERS and all(Number.from_match(match).equals(gold) for match in matches)


def is_alone(answer: str) -> bool:
    """Say whether an answer is a number and nothing else."""
    without_numbers = NUMBER.sub("", normalise(answer).casefold())
    without_commands = re.sub(r"\\[a-z]+", "", without_numbers)
    return not re.search(r"[^\W\d]|=", without_commands)


def same(answer: str, gold: str) -> bool:
    expected = value_of(gold)
    if not expected:
        return math.same(answer, gold)
    text = without_lead_in(normalise(answer))
    gold_text = normalise(gold)
    if units_differ(answer, gold) or words_differ(answer, gold) or is_hedged(text):
        return False
    if names_another_symbol(text, gold_text) or names_another_variable(text, gold_text):
        return False
    if date.readings(text) or _DECADE.search(text) or _SCALED_PRICE.search(answer):
        return False
    if without_temperature_scale(gold) != gold:
        answer, gold = without_temperature_scale(answer), without_temperature_scale(gold)
    verdict = _states(without_lead_in(normalise(answer)).casefold(), expected)
    if verdict is None:
        value = quantity(answer).value
        if value != answer:  # its unit looked like arithmetic
            verdict = _states(normalise(value).casefold(), expected)
    if verdict is not None:
        return verdict
    # A power or a root may spell the number. A bare sum or product is work left undone, and counts as wrong.
    return bool(re.search(r"[\^√]|\\(?!times|cdot|div)[a-z]", text.casefold())) and math.same(answer, gold)
