"""Maths is an expression, an equation, an interval or a matrix. math-verify compares two of them."""

import re

from grpokit.answers.latex import PLAIN_NAME, same_expression
from grpokit.answers.numbers import normalise
from grpokit.answers.phrases import is_hedged, without_lead_in
from grpokit.answers.rules import is_formula, may_be_the_range, names_another_symbol, same_spelling
from grpokit.answers.units import quantity, units_differ, words_differ

# A range, a telephone number, a version or an address, which math-verify would work out as a sum or a product.
_DIGIT_GROUPS = re.compile(
    r"\+?\d[\d.,:/() ]*(?:-[\d.,:/() ]*\d)+%?(?: ?[^\W\d]{2,}| [^\W\d]+)*"
    r"|\d+(?:[./:]\d+){2,}|\+?(?:\(\d+\) ?|\d+ )+\d+"
)
_CODE = re.compile(r"(?!-?[\d.]+[eE]-?\d)(?=.*(?:[A-Za-z]\d|[A-Z]{2}|\d0s))[A-Za-z\d .-]+")  # such as A4, 4x3 or AB-123
_NAMES = "sqrt|frac|pi|ln|log|exp|sin|cos|tan|cot|sec|csc|inf|infinity"
_SHORT_WORD = re.compile(r"(?i)(?<!\S)(?:to|on|no|up|of|in|at|by|and)(?!\S)")


def fits(gold: str) -> bool:
    """Say whether the gold answer is made of numbers, symbols and operators.

    18-24 is taken for a range or a code, and not for a subtraction.
    """
    value = quantity(gold).value
    plain = normalise(value)
    if _DIGIT_GROUPS.fullmatch(plain) or _CODE.fullmatch(plain) or re.fullmatch(r"[€£¥₹].*|\$\d[^$]*", gold):
        return False
    if re.search(r"\\[a-zA-Z]|[\^√π∞]", plain):
        return True
    runs = re.findall(r"[^\W\d_]{3,}", re.sub(rf"\b(?:{_NAMES}|and)\b", "", plain))
    if any(re.search(r"[aeiou]|[^\x00-\u03ff]", run) for run in runs):  # a word, not a product of variables
        return False
    if _SHORT_WORD.search(plain) and not re.search(r"[=<>]", plain):
        return False
    return bool(re.search(rf"[\d\\+=|]|{PLAIN_NAME}\(", value) or is_formula(plain))


def same(answer: str, gold: str) -> bool:
    text = without_lead_in(normalise(answer))
    gold_text = normalise(gold)
    given, expected = quantity(answer), quantity(gold)
    if names_another_symbol(text, gold_text):
        return False
    if expected.value != gold and (units_differ(answer, gold) or words_differ(answer, gold)):
        return False
    if same_spelling(text, gold_text) and given.unit == expected.unit:
        return True
    if is_hedged(text) and not is_hedged(gold_text) and not may_be_the_range(text, gold_text):
        return False
    if _CODE.fullmatch(text) or _DIGIT_GROUPS.fullmatch(text):
        return False
    if same_expression(given.value, expected.value):
        return True
    # What was split off as a unit may be part of the expression.
    return given.value != answer and same_expression(answer, expected.value)
