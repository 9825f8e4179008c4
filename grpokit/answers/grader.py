"""Decide whether a completion gives the gold answer. The gold answer's kind decides how the two are compared."""

import json
import re
from collections import deque
from collections.abc import Collection, Mapping
from decimal import Decimal
from itertools import accumulate, pairwise, repeat
from string import ascii_uppercase

from grpokit.answers.format import AnswerFormat, boxed_contents, with_think_tags
from grpokit.answers.gold import STATED, gold_answer, gold_answers, is_sequence
from grpokit.answers.kinds import COMPARISONS, WORKED_OUT, kind_of, label, number
from grpokit.answers.kinds import text as plain_text
from grpokit.answers.numbers import NUMBER, PLAIN, normalise
from grpokit.answers.options import letters_in, options_of, without_option_text
from grpokit.answers.phrases import without_lead_in

KIND = "answer_kind"  # the column that holds the kind of each row's gold answer
MAX_ANSWERS = 4  # how many differently written answers one completion may give
MAX_ANSWER_CHARS = 10_000  # how far an answer may exceed twice the gold answer's length

_CLOSING_LINE = re.compile(r"(?i)[ *#]*(?:final )?answer[ *]*:[ *]*(.+)")
Row = Mapping[str, object]


def compared_as(gold: str, kind: object) -> str:
    """Return the kind to compare by. An option that is given by its text is compared as that text would be."""
    if isinstance(kind, str) and kind in COMPARISONS and kind != "choice":
        return kind
    return kind_of(gold)


def takes_working(row: Row) -> bool:
    """Say whether a row's answer has to be worked out, and is not just looked up or recognised."""
    gold = gold_answer(row.get("answer"))
    return bool(gold) and (row.get(KIND) or kind_of(gold)) in WORKED_OUT


def same_value(answer: str, gold: str, bare: bool = False, kind: object = None) -> bool:
    """Say whether an answer has the same value as the gold answer.

    A `bare` answer must be nothing but the value. With no `kind`, the kind is inferred from the gold answer.
    """
    if not gold or len(answer) > MAX_ANSWER_CHARS + 2 * len(gold):
        return False
    if answer == gold:
        return True
    if kind != "text" and PLAIN.fullmatch(answer) and PLAIN.fullmatch(gold):  # the usual case, several times faster
        return Decimal(answer) == Decimal(gold)
    kind = compared_as(gold, kind)
    has_words = without_lead_in(answer) != answer or (kind == "number" and not number.is_alone(answer))
    if bare and has_words:
        return plain_text.same(answer, gold) and without_lead_in(answer) == answer
    return COMPARISONS[kind](answer, gold)


def _items(text: str) -> list[str]:
    """Split a list at the commas outside any inner brackets. The list's own brackets are optional."""
    text = re.sub(r"\\left|\\right|\\[,; ]", "", text).strip(" $.\n")
    depths = list(accumulate((char in "([{") - (char in ")]}") for char in text))
    if text[:1] in ("(", "[") and 0 not in depths[:-1]:
        text = text[1:-1]
        depths = [depth - 1 for depth in depths[1:-1]]
    commas = [index for index, char in enumerate(text) if char == "," and not depths[index]]
    return [text[start + 1 : end].strip() for start, end in pairwise([-1, *commas, len(text)])]


def _same_items(given: str, gold: object, bare: bool) -> bool:
    if not isinstance(gold, list):
        return same_value(given.strip("'\""), gold_answer(gold), bare)
    items = _items(given) if len(given) <= MAX_ANSWER_CHARS + 2 * len(str(gold)) else []
    return len(items) == len(gold) and all(map(_same_items, items, gold, repeat(bare)))


def _gives(given: str, answer: object, row: Row, bare: bool = False) -> bool:
    """Say whether `given`, which is one answer from a completion, matches the gold `answer`."""
    kind = row.get(KIND)
    options = options_of(row) if letters_in(answer, ascii_uppercase) else {}
    if isinstance(answer, dict):
        return same_value(given, json.dumps(answer, default=str), kind="json")
    letters = letters_in(answer, options)
    if letters and (isinstance(answer, str) or len(letters) == 1):
        given = without_option_text(given if bare else without_lead_in(given), options)
        if len(letters) > 1 and str(answer).isupper():
            return letters_in(normalise(given), options) == letters
    if isinstance(answer, list) and gold_answer(answer) and kind != "set":
        if is_sequence(answer):
            return _same_items(given, answer, bare)
        if len(answer) == 1 and isinstance(answer[0], list):  # the inner list is one answer
            items = answer[0]
            return _same_items(given, items, bare) or letters_in(given, options) == set(items)
        if len(answer) == 1 and _same_items(given, answer, bare):
            return True
    return any(same_value(given, gold, bare, kind) for gold in gold_answers(answer))


def marked_answers(text: str, layout: AnswerFormat, row: Row) -> list[str]:
    """Return the answers that a completion marks, in the config's way or in one that the row's own prompt asks for."""
    if answers := layout.answers(text):
        return answers
    said = layout.after_thinking(text).strip()
    asked = f"{row.get('prompt')} {row.get('question')}"
    boxes = boxed_contents(said) if "\\boxed" in asked else []
    if boxes:
        return boxes
    closing = _CLOSING_LINE.fullmatch(said.rpartition("\n")[2])
    return [closing[1]] if closing and "Answer:" in str(row.get("prompt")) else []


def is_correct(
    text: str, answer: object, answer_tag: str = "answer", reasoning_tag: str = "reasoning", row: Row | None = None
) -> bool:
    """Say whether a completion gives the gold answer, or one of a list of texts, and no other.

    The answer is what follows the tag, closed or not. With no tag, all that follows the thinking must be the value.
    The problem's `row` supplies its options, its `answer_kind`, and its `prompt`, which may ask for a box or for a
    closing "Answer:" line instead.
    """
    layout = AnswerFormat(reasoning_tag, answer_tag)
    row = row or {}
    answers = set(marked_answers(text, layout, row))
    if answers:
        return len(answers) <= MAX_ANSWERS and all(_gives(given, answer, row) for given in answers)
    return _gives(layout.after_thinking(text).strip(), answer, row, bare=True)


def _without_tags(text: str) -> str:
    return re.sub(r"</?\w+>", "\n", with_think_tags(text)[-MAX_ANSWER_CHARS:]).strip()


def _last_number(text: str) -> str:
    last = deque(NUMBER.finditer(normalise(text.replace("\n", " ; ")).casefold()), maxlen=1)
    return last[0][0] if last else ""


def stated_answer(text: str, layout: AnswerFormat, row: Row, labels: Collection[str] = ()) -> str:
    """Return the answer that a reader would take from a completion, whatever its tags. It may be empty.

    That is the marked answer, or else the last box or "the answer is", or else the last number or the one label.
    """
    golds = gold_answers(row.get("answer"))
    kind = compared_as(golds[0], row.get(KIND)) if golds[0] else row.get(KIND)
    whole = _without_tags(text)
    marked = marked_answers(text, layout, row) or boxed_contents(whole) or STATED.findall(whole)
    said = marked[-1] if marked else whole
    if kind == "label":
        said = marked[-1] if marked else layout.after_thinking(text).strip()[-MAX_ANSWER_CHARS:]
        named = label.named_in(said, labels)
        return named[0] if len(named) == 1 and not label.is_denied(said, named[0]) else said
    if kind == "number" and not marked:
        return _last_number(whole)
    if kind in ("text", "json", "set") or marked:
        return said
    return (whole.splitlines() or [""])[-1]


def is_leniently_correct(
    text: str, answer: object, answer_tag: str = "answer", row: Row | None = None, labels: Collection[str] = ()
) -> bool:
    """Say whether a completion gives the gold answer to a reader who ignores its tags.

    Where the answer is a label, `labels` holds all the labels that exist.
    """
    row = {**(row or {}), "answer": answer}
    if is_correct(text, answer, answer_tag, row=row):
        return True
    golds = list(filter(None, gold_answers(answer)))
    said = stated_answer(text, AnswerFormat(answer_tag=answer_tag), row, [*labels, *golds])
    if not (said and golds):
        return False
    if _gives(said, answer, row):
        return True
    kind = compared_as(golds[0], row.get(KIND))
    if kind == "number":
        return any(same_value(_last_number(_without_tags(text)), gold) for gold in golds)
    if kind in ("text", "date"):
        last_line = said.splitlines()[-1]
        return any(plain_text.is_named_in(said, gold) or same_value(last_line, gold, kind=kind) for gold in golds)
    return False
