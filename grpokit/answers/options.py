"""The options of a multiple-choice question, and the ways in which an answer names them."""

import re
from collections.abc import Collection, Mapping
from string import ascii_uppercase
from typing import Any

from grpokit.answers.numbers import normalise

CHOICES = ("choices", "options")  # the columns that may hold a row's options
Options = list[Any] | dict[str, Any]  # a row's choices, in any published layout
_LABEL = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):]\s")
_LABELLED = re.compile(r"(?is)(?:option )?\(?([a-z]) ?[-.:)] ?(.+)")


def labelled(options: Options) -> tuple[dict[str, str], bool]:
    """Return each option's text under its label, and whether the labels are the data's own."""
    if isinstance(options, dict):
        is_columns = isinstance(options.get("text"), list) and isinstance(options.get("label"), list)  # as in ARC
        pairs = zip(options["label"], options["text"], strict=True) if is_columns else options.items()
        return {str(label): str(text) for label, text in pairs if text is not None}, True
    if options and all(isinstance(option, dict) and {"label", "text"} <= option.keys() for option in options):
        return {str(option["label"]): str(option["text"]) for option in options}, True
    if len(options) > len(ascii_uppercase):
        return {str(number): str(text) for number, text in enumerate(options, 1)}, False
    found = dict(zip(ascii_uppercase, map(str, options), strict=False))
    prefixes = {letter: re.match(rf"(?i)\s*\(?{letter}\s?[.):]\s*", text) for letter, text in found.items()}
    if all(prefixes.values()):  # each option already starts with its letter
        found = {letter: found[letter][prefix.end() :] for letter, prefix in prefixes.items() if prefix}
    return found, False


def options_of(row: Mapping[str, Any]) -> dict[str, str]:
    """Return each option's text under its label, from a row's own column, or as its question lists them."""
    for options in map(row.get, CHOICES):
        if isinstance(options, list | dict) and options:
            return labelled(options)[0]
    question = str(row.get("question") or "")
    is_listed = "\nB. " in question  # with one option a line, a letter within a line is a word
    labels: list[re.Match[str]] = []
    for label in _LABEL.finditer(question):
        if is_listed and question[label.start() - 1] != "\n":
            continue
        if ord(label[1]) - ord("A") == len(labels):
            labels.append(label)
        elif label[1] == "A":  # the list starts again
            labels = [label]
    ends = [*(label.start() for label in labels[1:]), None]
    return {label[1]: question[label.end() : end].strip() for label, end in zip(labels, ends, strict=False)}


def letters_in(answer: object, labels: Collection[str]) -> frozenset[str] | None:
    """Return the options that an answer such as AD or "A, D" names, or None if it is anything else."""
    text = ",".join(map(str, answer)) if isinstance(answer, list) else str(answer)
    letters = re.sub(r"\band\b|[\s,;&、()\[\]{}'\"]", "", text[:200]).upper()
    named = frozenset(letters)
    if named and len(named) == len(letters) and named <= set(labels):
        return named
    return None


def _folded(text: str) -> str:
    return "".join(normalise(text).casefold().split())


def without_option_text(answer: str, options: Mapping[str, str]) -> str:
    """Shorten "D. the option's text" to its letter. If the text is another option's, return an empty string."""
    found = _LABELLED.fullmatch(answer.replace("**", "").strip())
    if not found:
        return answer
    letter = found[1].upper()
    if letter not in options:
        return answer
    named = [label for label, text in options.items() if _folded(text) == _folded(found[2])]
    if letter in named:
        return letter
    return "" if named else answer
