"""Small rules for the comparisons that neither a number nor math-verify settles.

Each rule takes text that has been through `numbers.normalise` and still has its upper and lower case.
"""

import re

_OPERATOR = re.compile(
    r"[\w)}] ?[+*/^_=<>] ?[-\w({\\]|\\[a-zA-Z]|\d[A-Za-z]|\b[A-Za-z]{1,2} ?- ?[A-Za-z\d]{1,2}\b"
    r"|\b[A-Za-z]!|^-\w\b|^[A-Za-z](?: [A-Za-z])+$"
)
_LETTERS = re.compile(r"[A-Za-z]+")
_SUBSCRIPT = re.compile(r"(?<=[A-Za-z)]) ?_(?:\{(\d+)\}|(\d+))")
_SHORT_SYMBOL = re.compile(r"[-\d.,/ ]*(?P<symbol>^[A-Z][A-Za-z]|(?<=[\d ])[A-Za-z])")
_EITHER_CASE = "l am an as at be by do go he if in is it me my no of ok on or so to up us we".split()
_SUBJECT = re.compile(r"(?:^|\w\w:? )([A-Za-z](?:_\{?\w+\}?)?) ?=")


def _is_word(letters: str) -> bool:
    return re.search(r"(?i)[aeiouy]", letters) is not None


def is_formula(text: str) -> bool:
    """Say whether the text joins symbols by operators, as M/m does, and input/output does not."""
    if re.fullmatch(r"[^\W_]{2,}(?:_[^\W_]+)*_[^\W\d_]{2,}(?:_[^\W_]+)*", text):  # a name such as lost_or_stolen
        return False
    has_symbol = "\\" in text or any(len(run) < 3 or not _is_word(run) for run in _LETTERS.findall(text))
    return has_symbol and _OPERATOR.search(text) is not None


def _tight(formula: str) -> str:
    """Remove each space that is not between two numbers, and lower each capital that only begins a word."""
    formula = re.sub(r"(?<![\\A-Za-z])[A-Z][a-z]*[aeiou][a-z]{2,}", lambda word: word[0].lower(), formula)
    return re.sub(r"(?<!\d) | (?!\d)", "", formula)


def same_spelling(text: str, gold: str) -> bool:
    """Compare two texts, ignoring case in words and letters of choices, and spaces in formulas and brackets."""
    is_exact = is_formula(gold) or not re.search(r"\w", gold)
    text, gold = _SUBSCRIPT.sub(r"\1\2", text), _SUBSCRIPT.sub(r"\1\2", gold)  # H_2O is H2O
    if is_exact:
        return _tight(text) == _tight(gold)
    is_symbol = _LETTERS.fullmatch(gold) and not (_is_word(gold) or re.fullmatch(r"[a-jA-J]|[A-Z]{2,}", gold))
    return text == gold if is_symbol else text.casefold() == gold.casefold()


def names_another_symbol(text: str, gold: str) -> bool:
    """Say whether case makes it another symbol, as with Co and CO. A litre and words such as No may have either."""
    given, expected = _SHORT_SYMBOL.fullmatch(text), _SHORT_SYMBOL.fullmatch(gold)
    if not given or not expected or expected["symbol"].lower() in _EITHER_CASE:
        return False
    return given["symbol"] != expected["symbol"] and given["symbol"].lower() == expected["symbol"].lower()


def names_another_variable(text: str, gold: str) -> bool:
    """Say whether the answer is about another variable, as y = 3 is beside x = 3."""
    given, expected = _SUBJECT.search(text), _SUBJECT.match(gold)
    if not given or not expected:
        return False
    return given[1].strip("}").replace("{", "") != expected[1].strip("}").replace("{", "")


def may_be_the_range(text: str, gold: str) -> bool:
    """Say whether an inequality is given where the gold answer is an interval. It then does not count as hedging."""
    is_interval = "," in gold and re.fullmatch(r"(?:\w ?\\in ?)?(?:\\left)?[(\[].*[)\]]", gold)
    return bool(is_interval and re.search(r"[<>≤≥]|\\[lg]e", text))
