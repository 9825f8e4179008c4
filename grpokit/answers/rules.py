"""Small rules for what neither a number nor math-verify settles. Each takes normalised text, with its case."""

import re

_CLOCK = re.compile(
    r"(?i)(?<![\d:.])([01]?\d|2[0-4])(?::([0-5]\d)(?::([0-5]\d))?|(?= ?[ap]\.? ?m\b))(?![\d:]) ?(?:([ap])\.? ?m\b)?"
)
_OPERATOR = re.compile(
    r"[\w)}] ?[+*/^_=<>] ?[-\w({\\]|\\[a-zA-Z]|\d[A-Za-z]|\b[A-Za-z]{1,2} ?- ?[A-Za-z\d]{1,2}\b"
    r"|^-\w\b|^[A-Za-z](?: [A-Za-z])+$"
)
_LETTERS = re.compile(r"[A-Za-z]+")
_SUBJECT = re.compile(r"(?:^|\w\w:? )([A-Za-z](?:_\{?\w+\}?)?) ?=")


def _is_word(letters: str) -> bool:
    return re.search(r"(?i)[aeiouy]", letters) is not None


def is_formula(text: str) -> bool:
    """Whether it joins symbols by operators, as M/m does, and input/output does not."""
    has_symbol = "\\" in text or any(len(run) < 3 or not _is_word(run) for run in _LETTERS.findall(text))
    return has_symbol and _OPERATOR.search(text) is not None


def same_spelling(text: str, gold: str) -> bool:
    """Case is ignored in words and in the letter of a choice. Spaces are ignored in formulas and among brackets."""
    if is_formula(gold) or not re.search(r"\w", gold):
        tight = (re.sub(r"(?<!\d) | (?!\d)", "", each) for each in (text, gold))
        return (
            len({re.sub(r"(?<![\\A-Za-z])[A-Z][a-z]*[aeiou][a-z]{2,}", lambda w: w[0].lower(), e) for e in tight}) == 1
        )
    is_symbol = _LETTERS.fullmatch(gold) and not (_is_word(gold) or re.fullmatch(r"[a-jA-J]|[A-Z]{2,}", gold))
    return text == gold if is_symbol else text.casefold() == gold.casefold()


def same_time(text: str, gold: str) -> bool | None:
    """None unless the gold answer is a time of day. 1:10 may be a ratio too, so a fraction is left to the next rule."""
    if not (due := _CLOCK.fullmatch(gold)) or "/" in text:
        return None
    if not (given := _CLOCK.search(text)) or re.search(r"\d", text[: given.start()] + text[given.end() :]):
        return None if due[2] is None and not given else False
    hours = [int(each[1]) % 12 + 12 * (each[4] in "pP") if each[4] else int(each[1]) for each in (given, due)]
    says_half = [bool(each[4]) or not 1 <= int(each[1]) <= 12 for each in (given, due)]
    same_hour = hours[0] == hours[1] or (
        not all(says_half) and bool(given[4] or due[4]) and given[1] in (due[1], f"0{due[1]}")
    )
    return same_hour and all(int(given[part] or 0) == int(due[part] or 0) for part in (2, 3))


def names_another_variable(text: str, gold: str) -> bool:
    """As y = 3 does for x = 3."""
    given, due = (match and re.sub(r"[{}]", "", match[1]) for match in map(_SUBJECT.search, (text, gold)))
    return bool(
        given
        and due
        and given != due
        and text.count("=") == gold.count("=") == 1
        and gold[0] == due[0]
        and re.search(r"= ?-?[\d.,/e+-]+$", gold)
    )


def may_be_the_range(text: str, gold: str) -> bool:
    """Whether an inequality is given for an interval. It is then no hedge."""
    return bool(
        re.fullmatch(r"(?:\w ?\\in ?)?(?:\\left)?[(\[].*[)\]]", gold[:500])
        and "," in gold
        and re.search(r"[<>≤≥]|\\[lg]e", text)
    )
