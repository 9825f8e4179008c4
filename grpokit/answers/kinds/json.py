"""A JSON answer is compared as a value, so its spacing and the order of its keys do not count."""

import json
import re
from decimal import Decimal

_FENCE = re.compile(r"(?s)```(?:json)?(.*)```")


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return dict(pairs)


def _number(digits: str) -> tuple[Decimal]:
    """Wrap a number in a tuple, because Python would otherwise take 1 to equal true."""
    return (Decimal(digits),)


def _values(text: str) -> list[object]:
    """Return the text's value in a list, which is empty where it is not JSON."""
    fenced = _FENCE.fullmatch(text.strip())
    source = fenced[1] if fenced else text
    try:
        return [json.loads(source, object_pairs_hook=_object, parse_int=_number, parse_float=_number)]
    except (ValueError, ArithmeticError, RecursionError):
        return []


def fits(gold: str) -> bool:
    """Say whether the gold answer is a JSON object, or a list with strings in it.

    A list of numbers does not count, because it may be a point or an interval.
    """
    return gold[:1] in ("{", "[") and '"' in gold and bool(_values(gold))


def same(answer: str, gold: str) -> bool:
    return bool(_values(gold)) and _values(answer) == _values(gold)
