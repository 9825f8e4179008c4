"""Tell a unit from the value before it, and one unit from another."""

import re
from collections import Counter
from typing import NamedTuple

from grpokit.answers.numbers import NUMBER, normalise, with_carets
from grpokit.answers.phrases import without_lead_in

# This maps each spelling of a unit to the first one in its group.
_NAMES = {
    name: names[0]
    for unit in (
        "mm millimeter millimetre;cm centimeter centimetre;m meter metre;km kilometer kilometre;in inch inche;"
        "ft foot feet;mi mile;mg milligram;g gram;kg kilogram;lb pound;oz ounce;mL ml milliliter millilitre;"
        "L l liter litre;s sec second;min minute;h hr hour;day;week;month;year yr;unit;"
        "gallon gal;quart qt;pint;cup;teaspoon tsp;tablespoon tbsp;yard yd;acre;hectare;ton tonne;knot;decade;"
        "century centurie;ms millisecond;byte;bit;KB kilobyte;MB megabyte;GB gigabyte;TB terabyte;cal calorie;"
        "kcal kilocalorie;kW kilowatt;kWh;kJ kilojoule;hp horsepower;psi;rpm;mph;kph kmh kmph;"
        "cent;dollar usd;"
        "N newton;J joule;W watt;V volt;A amp ampere;K kelvin;Pa pascal;Hz hertz;Ω ohm;C coulomb;mol mole;rad radian"
    ).split(";")
    for names in [unit.split()]
    for name in names
}
_SYMBOL = re.compile(r"[pnμmckMGT]?(?:[mgsAKNJWVCFHTΩL]|mol|Pa|Hz|eV|cal)|atm|bar")
_WORD = re.compile(r"(?=.*[aeiouy])[a-z]{4,}")
_WRAPPED = re.compile(r"\\(?:text|mathrm|mbox|operatorname) ?\{([^{}]*)\}")
_MARK = "\0"  # stands for a thin space or an edge of \text{...}, which hint that a unit follows
_TERM = r"([A-Za-zμΩ]+)\0?(?: ?\^ ?\{?(-?\d)\}?)?"
_ENDING = re.compile(
    rf"(?:(?<=[\d}})])|(?<=\\pi)(?![a-z])|(?=\0))[ \0]*{_TERM}(?:(?:[ \0/·*]|\\cdot)+{_TERM}){{0,5}}[ \0]*$"
)
_VARIABLE = re.compile(r"(?<![\\a-z])[A-Za-z](?![-+]?\d)")
MAX_CHARS = 200
_DEGREE = r"(?:°|\^ ?\{?\\circ\}?|degrees?)"
_SCALE = re.compile(
    rf"(?i)(?<=\d) ?(?:[℃℉]|{_DEGREE}? ?(?:celsius|fahrenheit)|{_DEGREE} ?(?:[CF]\b|\\\w+\{{ ?[CF]\}}))"
)
_SPEEDS = {"mph": ("mi", "h"), "kph": ("km", "h")}
# The families are currencies, eras, temperature scales and measures of angle.
# Two texts differ if they name different members of one family.
_FAMILIES = [
    {
        "dollar": r"\$|\b(?:dollars?|usd|bucks?)\b",
        "cent": r"¢|\b(?:cents?|penn(?:y|ies)|pence)\b(?<!per cent)",
        "euro": r"€|\b(?:euros?|eur)\b",
        "pound": r"£|\b(?:pounds?|gbp)\b",
        "yen": r"¥|\b(?:yen|jpy|yuan)\b",
        "rupee": r"₹|\b(?:rupees?|inr|rs)\b",
    },
    {"before": r"(?<![a-z])b\.? ?c\.?(?: ?e)?(?![a-z])", "after": r"(?<![a-z.])(?:a\.? ?d|c\.? ?e)(?![a-z])"},
    {"celsius": r"℃|° ?c\b|celsius|centigrade|degrees c\b", "fahrenheit": r"℉|° ?f\b|fahrenheit|degrees f\b"},
    {"angle": r"°(?! ?[cf]\b)|degrees?(?! [cf])\b", "radian": r"\brad(?:ian)?s?\b"},
]


class Quantity(NamedTuple):
    """A value, as text, and the unit that was written after it."""

    value: str
    unit: frozenset[tuple[str, int]] | None  # each symbol with its power; None where there is none that we know


def _symbol(word: str) -> str | None:
    if _SYMBOL.fullmatch(word):
        return word
    name = word.lower() if len(word) > 1 else word
    return _NAMES.get(name) or _NAMES.get(name.removesuffix("s"))


def _marked(text: str) -> str:
    """Write units in one notation, with `_MARK` in place of LaTeX's text wrappers and thin spaces."""

    def as_power(match: re.Match[str]) -> str:
        power = 3 if match[1] == "cubic" else 2
        return f"{match[2]}^{power}"

    text = _WRAPPED.sub(rf"{_MARK}\1{_MARK}", with_carets(text).strip(" $."))
    text = re.sub(r"(?<=[a-z]) (?:per|an?) (?=[a-z])", "/", text)
    text = re.sub(r"\\mu[ \0]*|µ", "μ", text.replace(r"\Omega", "Ω"))
    text = re.sub(r"\\[,; ]|~", _MARK, text)
    return re.sub(r"\b(square|sq|cubic) ([a-z]+)", as_power, text)


def _reads_as_unit(value: str, written: str, names: list[str]) -> bool:
    """Say whether known symbols are a unit, since 2 m g may be a product of variables."""
    is_plain = "/" in written or "-" in written or any(len(name) > 1 and name != "mg" for name in names)
    if _VARIABLE.search(value):
        return is_plain and written.count(_MARK) > 1
    is_measured = "10^" in value or (len(names) == 1 and "." in value)
    return is_plain or is_measured or _MARK in written or written == " m"


def _powers(written: str) -> Counter[str | None]:
    """Return the power of each symbol in a written unit. Words that are no known unit are counted under None."""
    powers = Counter[str | None]()
    for term in re.finditer(_TERM, written):
        symbol = _symbol(term[1])
        power = int(term[2] or 1)
        if "/" in written[: term.start()]:
            power = -power
        if symbol and symbol in _SPEEDS:
            distance, time = _SPEEDS[symbol]
            powers[distance] += power
            powers[time] -= power
        else:
            powers[symbol] += power
    return powers


def quantity(text: str) -> Quantity:
    """Split a text into its value and its unit. An ending that may be a variable stays in the value."""
    if len(text) > MAX_CHARS:
        return Quantity(text, None)
    marked = _marked(text)
    ending = _ENDING.search(marked)
    if not ending or ending.start() == 0:
        return Quantity(text, None)
    value = marked[: ending.start()].replace(_MARK, " ")
    written = ending.group().replace(r"\cdot", "·")
    powers = _powers(written)
    names = [name for name, _ in re.findall(_TERM, written)]
    if None in powers:  # words in \text, such as apples
        are_words = written.count(_MARK) > 1 and all(_WORD.fullmatch(name) or _symbol(name) for name in names)
        measure, has_of, _ = marked.rpartition(" of ")  # as in 5 liters of water
        return Quantity(value if are_words else text, quantity(measure).unit if has_of else None)
    result = value.rpartition("=")[2]
    unit = None if _VARIABLE.search(result) else frozenset((str(name), power) for name, power in powers.items())
    return Quantity(value if _reads_as_unit(result, written, names) else text, unit)


def _named(text: str, family: dict[str, str]) -> set[str]:
    """Return the members of a family, such as the currencies, that a text names."""
    text = re.sub(r"\^ ?\{?\\circ\}?", "°", _WRAPPED.sub(r" \1", text))
    text = re.sub(r"(?<!\\)\$+([^$]*[^$\s\\])\$+(?!\d)", r"\1", text)  # LaTeX's dollars come in pairs
    return {name for name, pattern in family.items() if re.search(pattern, text.casefold())}


def families_differ(answer: str, gold: str) -> bool:
    """Say whether the two name different currencies, eras or scales."""
    named = ((_named(answer[:MAX_CHARS], family), _named(gold[:MAX_CHARS], family)) for family in _FAMILIES)
    return any(given and expected and not given & expected for given, expected in named)


def units_differ(answer: str, gold: str) -> bool:
    """Say whether the two name different known units, currencies, eras or scales. One that names none fits any."""
    if families_differ(answer, gold):
        return True
    if max(len(answer), len(gold)) <= MAX_CHARS:
        for price, other in ((answer, gold), (gold, answer)):
            is_price = re.match(r" ?\\?[$€£¥₹] ?\d[^$]*$", price)
            if is_price and quantity(other).unit and not _named(other, _FAMILIES[0]):
                return True  # the other text has a unit, and it is not a currency
    without_opening_words = re.sub(r"^[A-Za-z ,':]{4,80} (?=[-\d])", "", answer)
    given_unit = quantity(without_opening_words).unit
    expected_unit = quantity(gold).unit
    return bool(given_unit and expected_unit and given_unit != expected_unit)


def is_named_unit(word: str) -> bool:
    """Say whether a word is a unit, a currency, an era or a scale that we know."""
    return bool(_symbol(word) or NUMBER.fullmatch(f"1 {word.lower()}") or _signs(word))


def _signs(text: str) -> set[str]:
    """Return the currencies, eras and scales that a text names, and whether it is a percentage or a rank."""
    others = {"percent": r"%|per ?cent", "rank": r"\d(?:st|nd|rd|th)\b"}
    return set().union(*(_named(text, family) for family in (*_FAMILIES, others)))


def _words(text: str) -> list[str]:
    """Return the words of a text other than its number and its `_signs`, with one spelling for each unit and noun."""
    text = _WRAPPED.sub(r" \1 ", text).replace(r"\Omega", "Ω")
    text = without_lead_in(normalise(text)).rpartition("=")[2].casefold()
    family_patterns = [pattern for family in _FAMILIES for pattern in family.values()]
    for pattern in (r"\\[a-z]+|per ?cent|degrees?", *family_patterns):
        text = re.sub(pattern, " ", text)
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", text))
    words = [word for word in words if not NUMBER.fullmatch(f"1 {word}") and word not in ("e", "the")]
    return [(_symbol(word) or re.sub(r"(?<=\w\w)(?:ies|e?s|[ey])$", "", word)).casefold() for word in words]


def _with_one_scale(text: str) -> str:
    """Return the end of a text, with any temperature scale written as °C, so that its spelling does not count."""
    ending = without_temperature_scale(text[-MAX_CHARS:])
    return f"{ending}°C" if _SCALE.search(text) else ending


def words_differ(answer: str, gold: str) -> bool:
    """Say whether both texts have words beside their number, and those cannot be shown to mean the same."""
    if not re.search(r"[^-\d.,/ ]", gold):
        return False
    answer, gold = _with_one_scale(answer), _with_one_scale(gold)
    given, expected = _words(answer), _words(gold)
    given_signs, expected_signs = _signs(answer), _signs(gold)
    if not (given or given_signs) or not (expected or expected_signs):
        return False
    if not (given and expected):  # words after the same sign say no more than they would after a bare number
        return not given_signs & expected_signs
    given_value, given_unit = quantity(answer)
    expected_value, expected_unit = quantity(gold)
    has_same_unit = given_unit is not None and given_unit == expected_unit
    values = re.sub(r"\\[a-z]+", "", given_value + expected_value)
    is_measure = not re.search(r"[^\W\d]{3}", values)
    return given != expected and not (has_same_unit and is_measure)


def without_temperature_scale(text: str) -> str:
    """Drop the Celsius or Fahrenheit after a number, whose letter would pass for a variable."""
    return _SCALE.sub("", text) if len(text) <= MAX_CHARS else text
