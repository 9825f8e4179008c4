"""Find the working of a short word problem: the calculation that leads from its numbers to its answer."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import combinations
from statistics import fmean

from grpokit.answers.gold import gold_answer
from grpokit.answers.numbers import PLAIN
from grpokit.data.problems import Problem

MAX_NUMBERS = 5  # in a question; among more, some calculation gives the answer by chance
MIN_SHARE = 0.7  # of the rows that must have a calculation, beyond what chance gives
ROWS_TRIED = 200
_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()
_NUMBER = re.compile(rf"(?i)\d{{1,3}}(?:,\d{{3}})+|\d{{1,12}}(?:\.\d{{1,6}})?|\b(?:{'|'.join(_WORDS[2:])})\b")


def _numbers(question: str) -> list[Decimal]:
    found = (text.lower().replace(",", "") for text in _NUMBER.findall(question))
    return [Decimal(_WORDS.index(text) if text in _WORDS else text) for text in found]


def _steps(first: Decimal, second: Decimal) -> Iterator[tuple[Decimal, str]]:
    """Yield each result that one operation gives, with its line of working."""
    high, low = max(first, second), min(first, second)
    results = [(first, "+", second, first + second), (high, "-", low, high - low), (first, "*", second, first * second)]
    for dividend, divisor in ((high, low), (low, high)):
        if divisor and dividend * 100 % divisor == 0:  # the quotient has two decimal places at most
            results.append((dividend, "/", divisor, dividend / divisor))
    for left, sign, right, result in results:
        yield result, f"{left.normalize():f} {sign} {right.normalize():f} = {result.normalize():f}."


def calculation(row: Problem) -> str:
    """Return the shortest working, of one or two steps, that gives the answer. It is empty where there is none."""
    numbers = _numbers(row["question"])
    answer = gold_answer(row.get("answer"))
    if len(numbers) > MAX_NUMBERS or not PLAIN.fullmatch(answer):
        return ""
    pairs = combinations(range(len(numbers)), 2)
    first_steps = [(pair, *step) for pair in pairs for step in _steps(numbers[pair[0]], numbers[pair[1]])]
    one_step = [(value, line) for _, value, line in first_steps]
    two_steps = [
        (result, f"{line}\n{next_line}")
        for pair, value, line in first_steps
        for index in range(len(numbers))
        if index not in pair
        for result, next_line in _steps(value, numbers[index])
    ]
    candidates = one_step + two_steps
    return next((working for result, working in candidates if result == Decimal(answer)), "")


def have_calculations(rows: Sequence[Problem]) -> bool:
    """Say whether nearly all rows have a calculation, where few would with another row's answer."""
    rows = rows[:ROWS_TRIED]
    swapped = [row | {"answer": other.get("answer")} for row, other in zip(rows, [*rows[1:], rows[0]], strict=True)]
    with_own_answer = fmean(bool(calculation(row)) for row in rows)
    by_chance = fmean(bool(calculation(row)) for row in swapped)
    return with_own_answer - by_chance >= MIN_SHARE
