"""Read a number as people and models write it, exactly and at any size."""

import decimal
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal

# Decimals multiply and compare exactly here, and 1e999999999 is never written out.
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
NUMBER = re.compile(
    rf"(?P<minus>(?<![\da-z)])-\s?)?(?:(?P<whole>\d+) (?=\d+/\d))?(?P<top>{_DECIMAL})"
    rf"(?:e(?P<exponent>[-+]?\d{{1,9}})(?!\d)| ?/ ?(?P<bottom>-?{_DECIMAL}))?"
    r"(?: ?(?P<scale>hundred|thousand|million|billion|trillion)\b)?(?P<percent> ?(?:%|per ?cent\b))?"
)
PLAIN = re.compile(r"-?\d+(?:\.\d+)?")
_SCALES = {None: 0, "hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_POWER_OF_TEN = r"10 ?\^ ?(?:[{(] ?([-+]?\d{1,9}) ?[})]|([-+]?\d{1,9})(?![\d.]\d*\d))"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[−–]", "-"),
        (r"⁄", "/"),
        (r"(?<=10) ?\*\* ?(?=[-(]?-?\d)", "^"),
        (r"(?<=\d) ?\\(?:mathrm|text) ?\{[eE]\}\{([-+]?\d+)\}", r"e\1"),
        (r"\\(?:boxed|text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}", r" \1 "),
        (r"(-?)\\[dt]?frac ?\{ ?(-?[\d.,]+) ?\} ?\{ ?(-?[\d.,]+) ?\}", r" \1\2/\3"),
        (r"--(?=\d)", ""),
        (r"\{,\}|,\\!", ","),
        (r"\^ ?\{?\\circ\}?|°", " "),
        (r"\\[,;! ]|\\[()\[\]]|~", " "),
        (r"\\?[$€£¥₹]|\*\*|__|`", ""),
        (r"\\%", "%"),
        (r"(?<=\d)[^\S\n]*\n\s*(?=\d)", " ; "),  # numbers on two lines are two numbers
        (r"\s+", " "),
        (r"^ ?\\boxed ?\{([^{}]*)\}", r"\1"),
        (r"\b(mm|cm|m|km|in|ft|yd|mi|units?) ?\^\{?[23]\}?", r"\1"),
        (rf"(?<![\d.,/^])({_DECIMAL}) ?(?:\\times|\\cdot|[×·⋅x*]) ?{_POWER_OF_TEN}", r"\1e\2\3"),
        (rf"^ ?(-?){_POWER_OF_TEN}", r"\g<1>1e\2\3"),
    ]
]
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )\d{1,3}(?:[ '’]\d{3})+(?![\d/])")


def with_carets(text: str) -> str:
    """Write superscripts with a caret, so that 3² becomes 3^{2}."""
    return re.sub(r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power.group().translate(_SUPERSCRIPTS)}}}", text)


def normalise(text: str) -> str:
    """Drop markup and currency signs, and write plain digits, single spaces and powers of ten as in 1.7e4."""
    if not text.isascii():  # NFKC alone would turn 3² into 32 and 1½ into 11/2
        text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", with_carets(text)))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _SPACED_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number.group()), text)
    if re.fullmatch(r" ?[A-Za-z]'+ ?", text):  # a prime is no quotation mark
        return text.strip()
    return text.strip(" *_\"'“”").rstrip(".。 ")


@dataclass(frozen=True)
class Number:
    """An exact number, held as the fraction `top / bottom`, which may be a percentage."""

    top: Decimal
    bottom: Decimal
    percent: bool

    @classmethod
    def from_match(cls, match: re.Match[str]) -> "Number":
        top, bottom = (Decimal((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
        if match["whole"]:
            top = _EXACT.fma(Decimal(match["whole"]), bottom, top)
        top = _EXACT.scaleb(top, int(match["exponent"] or 0) + _SCALES[match["scale"]])
        if match["minus"]:
            top = top.copy_negate()
        return cls(top, bottom, bool(match["percent"]))

    def equals(self, other: "Number") -> bool:
        """Compare two numbers. 25% equals both 25 and 0.25, because data sets write it both ways."""
        if not self.bottom or not other.bottom:
            return False
        mine = _EXACT.multiply(self.top, other.bottom)
        theirs = _EXACT.multiply(other.top, self.bottom)
        return mine == theirs or _EXACT.scaleb(mine, 2 * (other.percent - self.percent)) == theirs
