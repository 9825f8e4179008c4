"""Rewards for the answer itself."""

import re
from typing import Any

from grpokit import AnswerFormat, completion_text, is_correct, needs

LETTERS = re.compile(r"\(?[A-Ja-j]\)?|[A-J](?:,? ?[A-J])+")
INTEGER = re.compile(r"[-+−]?(?:\d{1,3}(?:,\d{3})+|\d+)")


def extract_xml_answer(text: str, answer_tag: str = "answer") -> str:
    """Return what follows the last <answer>, closed or not. With no tag, the whole text."""
    answers = AnswerFormat(answer_tag=answer_tag).answers(text)
    return answers[-1] if answers else text.strip()


def _rows(prompts: list[Any] | None, count: int, columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Return what the grader reads of each problem: its prompt, its question, its options and its kind of answer."""
    names = ("question", "choices", "options", "answer_kind")
    known = {name: columns.get(name) for name in names} | {"prompt": prompts}
    return [
        {name: column[row] for name, column in known.items() if column and row < len(column)} for row in range(count)
    ]


@needs("gold", "format")
def correctness_reward_func(
    prompts: list[Any],
    completions: list[Any],
    answer: list[Any],
    answer_tag: str = "answer",
    reasoning_tag: str = "reasoning",
    **kwargs: Any,
) -> list[float | None]:
    """Pay 2.0 if the answer has the gold answer's value, or None for a row with none. Answers that disagree earn 0."""
    return [
        None if gold is None else 2.0 * is_correct(completion_text(completion), gold, answer_tag, reasoning_tag, row)
        for completion, gold, row in zip(completions, answer, _rows(prompts, len(answer), kwargs), strict=True)
    ]


@needs("format")
def int_reward_func(
    completions: list[Any], answer_tag: str = "answer", reasoning_tag: str = "reasoning", **kwargs: Any
) -> list[float | None]:
    """Pay 0.5 where the answer is one integer, negative or with thousands separators too."""
    answers = map(AnswerFormat(reasoning_tag, answer_tag).sole_answer, map(completion_text, completions))
    return [0.5 if INTEGER.fullmatch(answer or "") else 0.0 for answer in answers]


@needs("gold", "format")
def choice_reward_func(
    completions: list[Any],
    answer: list[Any],
    answer_tag: str = "answer",
    reasoning_tag: str = "reasoning",
    **kwargs: Any,
) -> list[float | None]:
    """Pay 2.0 for the right letter, as B, (B) or "B. Paris", or None if the gold is not letters from A to J."""
    return [
        2.0 * is_correct(completion_text(completion), gold, answer_tag, reasoning_tag, row)
        if LETTERS.fullmatch(str(gold).strip())
        else None
        for completion, gold, row in zip(completions, answer, _rows(None, len(answer), kwargs), strict=True)
    ]
