"""Tell a unit from the value before it, and one unit from another."""

import re
from collections import Counter
from typing import NamedTuple

from grpokit.answers.numbers import with_carets

_NAMES = {
    name: names[0]
    for unit in (
        "mm millimeter millimetre;cm centimeter centimetre;m meter metre;km kilometer kilometre;in inch inche;"
        "ft foot feet;mi mile;mg milligram;g gram;kg kilogram;lb pound;oz ounce;mL ml milliliter millilitre;"
        "L l liter litre;s sec second;min minute;h hr hour;day;week;month;year yr;cent;dollar usd;unit;"
        "N newton;J joule;W watt;V volt;A amp ampere;K kelvin;Pa pascal;Hz hertz;Ω ohm;C coulomb;mol mole;rad radian"
    ).split(";")
    for names in [unit.split()]
    for name in names
}
_SYMBOL = re.compile(r"[pnμmckMGT]?(?:[mgsAKNJWVCFHTΩL]|mol|Pa|Hz|eV|cal)|atm|bar")
_WORD = re.compile(r"(?=.*[aeiouy])[a-z]{4,}")
_WRAPPED = re.compile(r"\\(?:text|mathrm|mbox|operatorname) ?\{([^{}]*)\}")
_MARK = "\0"  # where a wrapper or a thin space says that text follows
_TERM = r"([A-Za-zμΩ]+)\0?(?: ?\^ ?\{?(-?\d)\}?)?"
_ENDING = re.compile(
    rf"(?:(?<=[\d}})])|(?<=\\pi)(?![a-z])|(?=\0))[ \0]*{_TERM}(?:(?:[ \0/·*]|\\cdot)+{_TERM}){{0,5}}[ \0]*$"
)
MAX_CHARS = 200


class Quantity(NamedTuple):
    value: str
    unit: frozenset[tuple[str, int]] | None  # each symbol with its power; None where there is none that we know


def _symbol(word: str) -> str | None:
    if _SYMBOL.fullmatch(word):
        return word
    name = word.lower() if len(word) > 1 else word
    return _NAMES.get(name) or _NAMES.get(name.removesuffix("s"))


def quantity(text: str) -> Quantity:
    """A lone letter may be a variable. It is a unit in \\text, after a thin space, or after a measured value."""
    marked = _WRAPPED.sub(rf"{_MARK}\1{_MARK}", with_carets(text[:MAX_CHARS]).strip(" $."))
    marked = re.sub(r"\\[,; ]|~", _MARK, re.sub(r"\\mu[ \0]*|µ", "μ", marked))
    if len(text) > MAX_CHARS or not (ending := _ENDING.search(marked)) or not (value := marked[: ending.start()]):
        return Quantity(text, None)
    written, powers = ending.group().replace(r"\cdot", "·"), Counter[str | None]()
    terms = list(re.finditer(_TERM, written))
    for term in terms:
        powers[_symbol(term[1])] += int(term[2] or 1) * (-1 if "/" in written[: term.start()] else 1)
    is_known, is_constant = None not in powers, not re.search(r"(?<![\\a-z])[A-Za-z](?![-+]?\d)", value.split("=")[-1])
    if is_known:
        is_plain = "/" in written or any(len(term[1]) > 1 and term[1] != "mg" for term in terms)
        is_unit = (is_constant and (_MARK in written or is_plain or bool(re.search(r"\.\d|10\^", value)))) or (
            written.count(_MARK) > 1 and is_plain
        )
    else:
        is_unit = written.count(_MARK) > 1 and all(_WORD.fullmatch(term[1]) or _symbol(term[1]) for term in terms)
    unit = frozenset((str(symbol), power) for symbol, power in powers.items()) if is_known and is_constant else None
    return Quantity(value.replace(_MARK, " ") if is_unit else text, unit)
