"""Multiple choice: the options in any published layout, and what a number means as the answer."""

import re
from collections.abc import Iterable

from grpokit.answers.options import Options, labelled, letters_in
from grpokit.console import note
from grpokit.errors import InputError

_MEANINGS = {
    "index": "a place among the choices, from 0",
    "index_from_1": "a place among the choices, from 1",
    "text": "the right choice itself",
}
UNLETTERED = "unlettered"  # used as the meaning for a row with no answer, whose options are asked for by their text


def possible_meanings(options: Options, answer: object) -> set[str] | None:
    """Return what this row's answer may mean, or None if it is no whole number or an option has such a label."""
    texts, has_labels = labelled(options)
    given = str(answer).strip().removesuffix(".0")
    if not re.fullmatch(r"\d{1,9}", given) or (has_labels and given in texts):
        return None
    fits = {"index": int(given) < len(texts), "index_from_1": 0 < int(given) <= len(texts)}
    return set(filter(fits.get, fits)) | ({"text"} if given in texts.values() else set())


def decide(rows: Iterable[set[str]], are_strings: bool, name: str) -> str:
    """Choose the meaning that fits most rows. In a tie, an index counts from 0, and a string is a choice's text."""
    rows = list(rows)
    counts = {meaning: sum(meaning in row for row in rows) for meaning in _MEANINGS}
    best = [meaning for meaning, count in counts.items() if count == max(counts.values())]
    if "text" in best and len(best) > 1 and counts["text"] and not are_strings:
        raise InputError(
            f"{name}: each answer could be {_MEANINGS[best[0]]}, or {_MEANINGS['text']}. "
            f"Set choice_answer to {' or '.join(best)}."
        )
    meaning = "text" if "text" in best else best[0]
    note(f"{name}: an answer that is a number is read as {_MEANINGS[meaning]}. choice_answer changes that.")
    return meaning


def shown(options: Options, answer: object, meaning: str) -> tuple[str, str | None]:
    """Return the options as the question lists them, and the gold answer's label where the row gives its index."""
    texts, has_labels = labelled(options)
    label = None
    given = str(answer).strip()
    possible = possible_meanings(options, answer)
    if possible is not None and meaning not in ("text", UNLETTERED):
        if meaning not in possible:
            raise ValueError(f"the answer {answer} is not {_MEANINGS[meaning]}. Mend it, or set choice_answer")
        first_index = 1 if meaning == "index_from_1" else 0
        label = list(texts)[int(float(str(answer))) - first_index]
    elif meaning == UNLETTERED or (given in texts.values() and not (has_labels and given in texts)):
        return "\n".join(f"- {text}" for text in texts.values()), None  # no letters: the text is what is asked for
    elif answer is not None and not (given.strip("() ").upper() in map(str.upper, texts) or letters_in(answer, texts)):
        raise ValueError(f"the answer {answer!s:.40} does not name one of the choices. Give its letter, from A on")
    return "\n".join(f"{name}. {text}" for name, text in texts.items()), label
