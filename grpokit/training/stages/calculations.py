"""Find the working of a short word problem: the calculation that leads from its numbers to its answer."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import permutations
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
    results += [
        (top, "/", under, top / under) for top, under in ((high, low), (low, high)) if under and top * 100 % under == 0
    ]
    for left, sign, right, result in results:
        yield result, f"{left.normalize():f} {sign} {right.normalize():f} = {result.normalize():f}."


def calculation(row: Problem) -> str:
    """Return the shortest working, of one or two steps, that gives the answer. It is empty where there is none."""
    numbers, answer = _numbers(row["question"]), gold_answer(row.get("answer"))
    if len(numbers) > MAX_NUMBERS or not PLAIN.fullmatch(answer):
        return ""
    pairs = [(one, other) for one, other in permutations(range(len(numbers)), 2) if one < other]
    firsts = [(pair, *step) for pair in pairs for step in _steps(numbers[pair[0]], numbers[pair[1]])]
    seconds = (
        (result, f"{line}\n{next_line}")
        for pair, value, line in firsts
        for index in range(len(numbers))
        if index not in pair
        for result, next_line in _steps(value, numbers[index])
    )
    candidates = (*((value, line) for _, value, line in firsts), *seconds)
    return next((working for result, working in candidates if result == Decimal(answer)), "")


def have_calculations(rows: Sequence[Problem]) -> bool:
    """Say whether nearly all rows have a calculation, where few would with another row's answer."""
    rows = rows[:ROWS_TRIED]
    swapped = [row | {"answer": other.get("answer")} for row, other in zip(rows, [*rows[1:], rows[0]], strict=True)]
    own, by_chance = (fmean(bool(calculation(row)) for row in each) for each in (rows, swapped))
    return own - by_chance >= MIN_SHARE
