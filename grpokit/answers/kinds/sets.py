"""A set is several labels, all of which must be given, in any order."""

import re

from grpokit.answers.kinds.label import spelling


def members(text: str) -> list[str]:
    """Split a set at its commas, semicolons, bars or lines, with or without brackets around it."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "{}"):
        text = text[1:-1]
    return [member.strip() for member in re.split(r"[,;|\n，、]", text) if member.strip()]


def same(answer: str, gold: str) -> bool:
    return set(map(spelling, members(answer))) == set(map(spelling, members(gold)))
