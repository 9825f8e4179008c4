"""Recognise which columns hold the question and the answer."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress

from grpokit.answers.options import CHOICES
from grpokit.answers.phrases import count_words
from grpokit.config.key_groups import DataKeys
from grpokit.config.named_code import is_needed, relies_on_gold, wants_gold
from grpokit.data.derived import SQUAD_ANSWER, TEMPLATED, VERL_ANSWER, template_fields
from grpokit.data.records import Fields
from grpokit.errors import InputError, MissingColumnError, suggest
from grpokit.sandbox.code_tests import TEST_COLUMNS

QUESTIONS = ("question", "problem", "prompt", "query", "instruction", "input", "text", "question_content")
ANSWERS = ("answer", "solution", "target", "output", "response", "label", "gold", "final_answer", "ground_truth")
RARER_ANSWERS = ("answerkey", VERL_ANSWER)  # tried only where a row has none of ANSWERS
# These are tried last, and only for the built-in grader.
LAST_ANSWERS = (SQUAD_ANSWER, "answers", "labels", "correct_answer", "gold_label")
CONVERSATIONS = ("messages", "conversations", "conversation")
CONTEXTS = ("body", "context", "passage", "story")  # a question beside one of these is not whole without it
# Each of these is a part of the problem wherever it is found. The prompt shows it under its name.
_PART = re.compile(
    r"premise|hypothesis|claim|evidence|article|paragraph|document|goal|ctx|sentence|(?:sentence|question|text)_?[12ab]"
)
_ANSWER_WORD = re.compile(r"(?i)answer|categor|class|correct|expected|gold|intent|label|result|sentiment|topic|truth")
_BOOKKEEPING = re.compile(r"(?i)(?<![a-z])(?:id|index|date|time|created|updated|url|unnamed)(?![a-z])")
OPTION_LETTERS = tuple("abcdefghij")  # one column for each option


def plain_name(name: str) -> str:
    return "_".join(name.casefold().split())


def header_names(config: DataKeys) -> set[str]:
    """Return the names that mark a row of a table as its header."""
    configured = [*(config.question_column or []), config.answer_column or "", *config.text_column]
    configured += template_fields(config)
    return {*QUESTIONS, *ANSWERS, "chosen", *(plain_name(name) for name in configured if name and not name.isdigit())}


def _plain_columns(fields: Fields, taken: Collection[str | None] = ()) -> list[str]:
    """Return the columns that hold one plain value, and are no id or date."""
    is_plain = (isinstance(value, str | int | float) for value in fields.values())
    return [name for name in compress(fields, is_plain) if name not in taken and not _BOOKKEEPING.search(name)]


def likely_columns(rows: Sequence[Fields], taken: Collection[str] = ()) -> tuple[list[str], str | None]:
    """Guess the question's columns and the answer's, for an error to suggest. The `taken` ones are neither.

    The answer has a name that says so, or else the fewest different values and the least text. The question is the
    longest text, together with any other column that holds a sentence.
    """
    columns = {name: [str(row.get(name) or "") for row in rows[:200]] for name in _plain_columns(rows[0], taken)}
    sizes = {name: sum(map(len, values)) for name, values in columns.items()}
    longest = None if taken else max(sizes, key=sizes.__getitem__, default=None)
    varied = [name for name, values in columns.items() if name != longest and len(set(values)) >= min(2, len(values))]

    def rank(name: str) -> tuple[bool, int, int]:
        return not _ANSWER_WORD.search(name), len(set(columns[name])), sizes[name]

    answer = min(varied, key=rank, default=None)
    sentences = [name for name in columns if name != answer and count_words(columns[name][0]) > 2]
    return [name for name in columns if longest and (name == longest or name in sentences)], answer


@dataclass(frozen=True)
class Columns:
    """The names of the columns that hold a row's question, or its messages, and its answer."""

    question: tuple[str, ...]  # joined in this order; empty where there are messages
    messages: str | None
    answer: str | None  # None: the conversation's last reply, if there is one
    named: tuple[str, ...] = ()  # the parts of the question that are shown under their names


def _as_yaml(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"[{', '.join(names)}]"


def recognise(
    fields: Fields, config: DataKeys, place: str, answer: str | None = None, needs_answer: bool = True
) -> Columns:
    """Choose the columns of the question and the answer. `answer` is the answer's column, if it is known already.

    Where the names leave the choice open, the error says which config key decides it.
    """
    names = {plain_name(name): name for name in fields}
    found = f"The columns are: {', '.join(fields) or 'none'}."

    def present(candidates: tuple[str, ...]) -> list[str]:
        return [name for name in fields if plain_name(name) in candidates]

    def configured(name: str, key: str) -> str:
        if name not in fields and plain_name(name) not in names:
            raise MissingColumnError(f"{place}: {key} names {name}, which is not there.{suggest(name, fields)} {found}")
        return name if name in fields else names[plain_name(name)]

    def only(candidates: list[str], what: str) -> str:
        if not candidates:
            fix = f"Set {what}_column, or add a header line to a table that has none."
            asked, gold = likely_columns([fields])
            needed = []
            if asked and what == "question":
                needed.append(f"question_column: {_as_yaml(asked)}")
            if gold and not (what == "question" and (answer or present(ANSWERS))):
                needed.append(f"answer_column: {gold}")
            if needed and config.data_kind == "problems":  # the guess looks for a short value, which a reply is not
                fix += f" It is probably {' and '.join(needed)}."
            raise MissingColumnError(f"{place}: no column is known to hold the {what}. {found} {fix}")
        if len(candidates) > 1:
            both = f", to {_as_yaml(candidates)} if it takes them all" if what == "question" else ""
            raise InputError(
                f"{place}: the {what} could be {' or '.join(candidates)}. {found} Set {what}_column{both}."
            )
        return candidates[0]

    def holds_messages(name: str) -> bool:
        value = fields[name]
        return isinstance(value, list) and bool(value) and isinstance(value[0], dict)

    if config.answer_column:
        answer = configured(config.answer_column, "answer_column")
    named: list[str] = []
    pair = _plain_columns(fields) if relies_on_gold(config) else []  # a table of two columns needs no known names
    if config.question_template:
        question = [TEMPLATED]
    elif config.question_column:
        question = [configured(name, "question_column") for name in config.question_column]
    elif conversations := [name for name in present(("prompt", *CONVERSATIONS)) if holds_messages(name)]:
        question = present(("prompt",)) if "prompt" in map(plain_name, conversations) else conversations[:1]
    else:
        lettered = present(OPTION_LETTERS) if {"A", "B"} <= set(fields) else []
        candidates = [name for name in present(QUESTIONS) if name != answer]
        if "entry_point" in fields and len(candidates) > 1:  # LeetCodeDataset's prompt holds the imports
            candidates = [name for name in candidates if name != "prompt"]
        if set(map(plain_name, candidates)) - {"text"} == {"input", "instruction"}:  # Alpaca; text is all of the row
            question = [names["instruction"], names["input"]]
        else:
            texts = [name for name, value in fields.items() if isinstance(value, str) and name != answer]
            parts = [name for name in texts if _PART.fullmatch(plain_name(name)) and name not in config.ignore_fields]
            if not (candidates or parts) and len(pair) == 2:
                if answer in pair:
                    candidates = [name for name in pair if name != answer]
                else:
                    candidates = likely_columns([fields])[0]
            asked = [only(candidates, "question")] if candidates or not parts else []
            asked = [name for name in fields if name in (*asked, *parts)]
            named = asked if len(asked) > 1 else []
            question = [*present(CONTEXTS), *asked, *present(CHOICES), *lettered]

    messages = question[0] if len(question) == 1 and holds_messages(question[0]) else None
    if answer is None:
        # Beside a column that is called "answer", a solution or a label is something else.
        candidates = present(("answer",)) or [name for name in present(ANSWERS) if name not in question]
        candidates = candidates or present(RARER_ANSWERS)
        if not candidates and wants_gold(config):
            others = [name for name in pair if name not in question and len(pair) == 2 and not messages]
            candidates = present(LAST_ANSWERS[:1]) or present(LAST_ANSWERS) or (others if len(others) == 1 else [])
        if present(TEST_COLUMNS) and is_needed(config, "tests"):
            # The tests say what is right, so a solution's text is not the answer.
            candidates = present(("answer",))
        needs_answer &= config.data_kind != "prompts" and (messages is None or plain_name(messages) == "prompt")
        if candidates or needs_answer:
            answer = only(candidates, "answer")
    return Columns(() if messages else tuple(question), messages, answer, tuple(named))
