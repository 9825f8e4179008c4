"""Convert published row layouts to the library's own: SQuAD's paragraphs, and options in columns or in a text."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from grpokit.answers.options import CHOICES
from grpokit.data.columns import ANSWERS, RARER_ANSWERS, plain_name
from grpokit.data.records import Fields, Record

_OPTION = re.compile(r"(choice|option|opt?|ending|sol|alternative|answer|ans)[_.-]?(\d{1,2}|[a-j])")
_OPTION_LISTS = ("endings", "candidates", "answer_choices", "answer_options")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def _is_squad(paragraphs: object) -> bool:
    return isinstance(paragraphs, list) and all(isinstance(item, dict) and "qas" in item for item in paragraphs)


def flattened(record: Record) -> Iterator[Record]:
    """Yield a row for each question of an article or a paragraph in SQuAD's layout."""
    place, fields, _ = record
    paragraphs = [fields] if "qas" in fields else fields.get("paragraphs")
    if not (paragraphs and _is_squad(paragraphs)):
        yield record
        return
    article = {name: value for name, value in fields.items() if name not in ("paragraphs", "qas")}
    for number, paragraph in enumerate(paragraphs, 1):
        for index, question in enumerate(paragraph["qas"] or (), 1):
            passage = {name: value for name, value in paragraph.items() if name != "qas"}
            yield Record(f"{place}, paragraph {number}, question {index}", article | passage | question)


def _with_answer_texts(fields: Fields) -> Fields:
    """Turn SQuAD's list of answers, each with its `text`, into the flat layout's one object of lists."""
    answers = fields.get("answers")
    if not (answers and isinstance(answers, list) and all(isinstance(a, dict) and "text" in a for a in answers)):
        return fields
    return fields | {"answers": {key: [answer.get(key) for answer in answers] for key in answers[0]}}


def as_list(value: object) -> object:
    """Read a list that is written as text, as JSON, pandas and NumPy write it. Any other value stays as it is."""
    if not (isinstance(value, str) and value.startswith("[") and value.endswith("]")):
        return value
    with suppress(ValueError, SyntaxError, RecursionError):
        if re.fullmatch(r"[\s,]*", re.sub(_QUOTED, "", value[1:-1])):  # NumPy writes no commas
            return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, value)] or value
        return json.loads(value)
    return value


@lru_cache(maxsize=64)
def option_columns(names: tuple[str, ...]) -> list[str]:
    """Return the columns that each hold one option, such as choice0 and choice1, in their order."""
    found = [(match, name) for name in names if (match := _OPTION.fullmatch(plain_name(name)))]
    stems = {match[1] for match, _ in found}
    has_gold = any(plain_name(name) in (*ANSWERS, *RARER_ANSWERS) for name in names)
    if len(found) < 2 or len(stems) > 1 or (stems <= {"answer", "ans"} and not has_gold):
        return []
    return [name for _, name in sorted((match[2].zfill(2), name) for match, name in found)]


def _with_options(fields: Fields) -> Fields:
    """Give the row a list of its options under `choices`, wherever they are."""
    choice_columns = [name for name in fields if name.casefold() in CHOICES]
    if choice_columns:
        return fields | {name: as_list(fields[name]) for name in choice_columns}
    columns = option_columns(tuple(fields))
    if columns:
        options = [fields[name] for name in columns]
        while options and options[-1] in (None, ""):  # this row has fewer than others
            options.pop()
        return fields | {"choices": options}
    lists = (as_list(fields[name]) for name in _OPTION_LISTS if name in fields)
    return fields | next(({"choices": value} for value in lists if isinstance(value, list)), {})


def our_fields(fields: Fields) -> Fields:
    """Return a row's fields with its options and its answers where the reader looks for them."""
    return _with_options(_with_answer_texts(fields))


def in_our_layout(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        for place, fields, fault in flattened(record):
            yield Record(place, our_fields(fields), fault)
