"""A date, or a time of day. Two dates are the same if they give the same fields, with the same values."""

import math
import re
from contextlib import suppress
from datetime import datetime

from grpokit.answers.kinds import text as plain_text
from grpokit.answers.latex import same_expression
from grpokit.answers.numbers import normalise
from grpokit.answers.phrases import is_hedged, without_lead_in

MAX_CHARS = 40
_FORMATS = "%Y %m %d|%d %m %Y|%m %d %Y|%d %B %Y|%B %d %Y|%Y %B %d|%B %Y|%d %B|%B %d".split("|")
_FORMATS += [form.replace("%B", "%b") for form in _FORMATS if "%B" in form]
_IN_DIGITS = re.compile(r"\d+([-/.])\d+\1\d+|\d+年\d+月\d+日")
_CLOCK = re.compile(
    r"(?i)(?<![\d:.])([01]?\d|2[0-4])(?::([0-5]\d)(?::([0-5]\d))?|(?= ?[ap]\.? ?m\b))(?![\d:]) ?(?:([ap])\.? ?m\b)?"
)
Day = tuple[int | None, int, int | None]  # the year, the month and the day


def readings(text: str) -> list[Day]:
    """Return each day that a text may mean, in a fixed order. 03/04/2021 has two."""
    if len(text) > MAX_CHARS or not re.search(r"\d", text):
        return []
    if not (_IN_DIGITS.fullmatch(text) or re.search(r"(?i)[a-z]{3}", text)):
        return []
    words = re.sub(r"(?i)(?<=\d)(?:st|nd|rd|th)\b|\b(?:on|in|the|of)\b|[-/.,年月日]", " ", text)
    words = " ".join(words.split())
    days: dict[Day, None] = {}
    for form in _FORMATS:
        has_year = "%Y" in form
        # A date with no year is given a leap year, so that 29 February is a day.
        leap_year, year_form = ("", "") if has_year else (" 2000", " %Y")
        with suppress(ValueError):
            found = datetime.strptime(words + leap_year, form + year_form)
            year = found.year if has_year else None
            day = found.day if "%d" in form else None
            days[year, found.month, day] = None
    return list(days)


def fits(gold: str) -> bool:
    return bool(_CLOCK.fullmatch(normalise(gold)) or readings(normalise(gold)))


def _hours(clock: re.Match[str]) -> set[int]:
    """Return the hours on a 24-hour clock that a time may mean."""
    hour = int(clock[1])
    am_or_pm = clock[4]
    if am_or_pm:
        return {hour % 12 + 12} if am_or_pm in "pP" else {hour % 12}
    if 0 < hour <= 12:
        return {hour % 12, hour % 12 + 12}
    return {hour}


def _same_time(text: str, expected: re.Match[str]) -> bool:
    """Compare two times of day. 1:10 is a ratio in lowest terms too, so it may equal a fraction."""
    if "/" in text and not expected[4] and math.gcd(int(expected[1]), int(expected[2])) == 1:
        return same_expression(text, expected[0])
    given = _CLOCK.fullmatch(re.sub(r"(?i)^at ", "", text))
    if not given:
        return expected[2] is None and text == expected[1]
    same_minutes_and_seconds = all(int(given[part] or 0) == int(expected[part] or 0) for part in (2, 3))
    return same_minutes_and_seconds and bool(_hours(given) & _hours(expected))


def same(answer: str, gold: str) -> bool:
    text = without_lead_in(normalise(answer))
    gold_text = normalise(gold)
    if expected := _CLOCK.fullmatch(gold_text):
        return not is_hedged(text) and _same_time(text, expected)
    if gold_days := readings(gold_text):
        return readings(text) == gold_days
    return plain_text.same(answer, gold)
