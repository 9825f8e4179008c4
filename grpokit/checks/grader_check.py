"""Try the grader on a sample of the gold answers: it should take a respelling, and refuse a near miss."""

import json
import random
import re
from collections.abc import Iterator
from decimal import Decimal

from grpokit.answers.gold import gold_answer
from grpokit.answers.grader import KIND, compared_as, same_value
from grpokit.answers.kinds import kind_of
from grpokit.answers.kinds.sets import members
from grpokit.answers.numbers import normalise
from grpokit.answers.rules import is_formula
from grpokit.checks.finding import Finding
from grpokit.config.key_groups import DataKeys
from grpokit.config.named_code import is_needed
from grpokit.data.problems import Problem

SAMPLE = 60  # how many gold answers are tried
SHOWN = 5  # how many faults the finding quotes


def _respelling(gold: str, kind: str) -> str:
    if kind == "json" and kind_of(gold) == "json":
        return json.dumps(json.loads(gold), indent=1)
    if kind == "set":
        return ", ".join(reversed(members(gold)))
    if kind == "number" and re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d{1,3})?", gold):
        digits, _, power = f"{Decimal(gold):e}".partition("e")
        return rf"{digits} \times 10^{{{int(power)}}}"
    if kind == "math" and is_formula(normalise(gold)):
        # Only math-verify's parser sees through this change, so it shows whether the parser can read the formula.
        return r"\displaystyle " + gold.strip("$").replace(r"\frac", r"\dfrac")
    return f"**{gold}**"


def _near_misses(gold: str, kind: str) -> Iterator[str]:
    """Return wrong answers that differ in the first or last digit, or in the case of a formula's letter."""
    digits = list(re.finditer(r"[0-9]", gold))
    first_and_last = [digits[0], digits[-1]] if len(digits) > 1 else digits
    for digit in first_and_last:
        yield f"{gold[: digit.start()]}{int(digit[0]) % 9 + 1}{gold[digit.end() :]}"
    if kind == "math" and is_formula(normalise(gold)):
        letter = re.search(r"(?<![\\A-Za-z])[A-DF-Za-df-z](?![A-Za-z])", gold)
        if letter:
            yield f"{gold[: letter.start()]}{letter[0].swapcase()}{gold[letter.end() :]}"
    if not digits:
        yield f"{gold} + 1"


def check_grader(config: DataKeys, problems: list[Problem]) -> list[Finding]:
    if config.eval_metric and not is_needed(config, "gold"):
        return []
    rows = {gold: row for row in problems if (gold := gold_answer(row.get("answer")))}
    golds = random.Random(config.seed).sample(sorted(rows), min(SAMPLE, len(rows)))
    doubts = []
    for gold in golds:
        kind = compared_as(gold, rows[gold].get(KIND))
        question = rows[gold]["question"]
        faults = [f"pays {miss[:80]!r}" for miss in _near_misses(gold, kind) if same_value(miss, gold, kind=kind)]
        respelt = _respelling(gold, kind)
        if not same_value(respelt, gold, kind=kind):
            faults.append(f"refuses {respelt[:80]!r}")
        if faults:
            doubts.append(f"\n  For {gold[:80]!r} it {faults[0]}, in the row {question[:60]!r}.")
    message = (
        f"The grader cannot tell right from wrong for {len(doubts)} of {len(golds)} sampled gold answers. "
        f"Write those more plainly, or score them with a reward of your own.{''.join(doubts[:SHOWN])}"
    )
    return [Finding("grader", message)] if doubts else []
