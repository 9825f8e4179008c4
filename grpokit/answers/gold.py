"""Find the value in a gold answer, which may be a number, a list, or a whole worked solution."""

import math
import re
from decimal import Decimal
from typing import cast

from grpokit.answers.format import AnswerFormat, boxed_contents
from grpokit.answers.numbers import PLAIN

STATED = re.compile(r"(?i)the (?:final )?answer is:? *(.{1,200}?)\.?$", re.MULTILINE)
_NO_VALUE = re.compile(r"(?i)nan|null|#?n/a|#(?:div/0|value|ref|name|num|null|spill|calc|error)[!?]|err:\d+")


def is_sequence(answer: object) -> bool:
    """Say whether a gold answer is a list of several numbers, or of such lists, which is itself the answer."""

    def holds_numbers(item: object) -> bool:
        if isinstance(item, list):
            return bool(item) and all(map(holds_numbers, item))
        return type(item) in (int, float)

    return isinstance(answer, list) and holds_numbers(answer) and (len(answer) > 1 or isinstance(answer[0], list))


def _are_texts(items: list[object]) -> bool:
    return all(isinstance(item, str) for item in items)


def gold_answer(answer: object) -> str:
    """Return the final value of a number, a worked solution, or the first accepted text. Without one it is empty."""
    if isinstance(answer, str) and PLAIN.fullmatch(answer):  # the usual case, kept fast for grading
        return answer
    if isinstance(answer, float):
        # 15 digits drop binary noise such as 0.30000000000000004.
        exact = int(answer) if answer.is_integer() and abs(answer) < 2**53 else f"{answer:.15g}"
        return format(Decimal(exact), "f") if math.isfinite(answer) else ""
    if isinstance(answer, int) and not isinstance(answer, bool):
        return str(Decimal(answer))
    if is_sequence(answer):
        items = list(map(gold_answer, cast(list[object], answer)))
        return f"[{', '.join(items)}]" if all(items) else ""
    if isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], list):  # texts that form one answer
        return f"[{', '.join(map(str, answer[0]))}]" if _are_texts(answer[0]) else ""
    if isinstance(answer, list) and answer and (len(answer) == 1 or _are_texts(answer)):
        return gold_answer(answer[0])
    if not isinstance(answer, str | bool | Decimal):
        return ""
    _, hashes, text = str(answer).rpartition("####")
    marked = AnswerFormat().answers(text) or boxed_contents(text) or STATED.findall(text)
    if marked:
        text = marked[-1]
    elif hashes:
        text = text.strip().partition("\n")[0]
    text = text.strip()
    is_value = re.search(r"[\w∞()\[\]{}<>]", text) and not _NO_VALUE.fullmatch(text)
    return text if is_value else ""


def gold_answers(answer: object) -> list[str]:
    """Return every value that is accepted."""
    if isinstance(answer, list) and _are_texts(answer) and gold_answer(answer):
        return [gold_answer(text) for text in answer]
    return [gold_answer(answer)]
