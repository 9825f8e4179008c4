"""Account for every column: it is in the prompt, is the answer, is read by a reward, or is plainly a tag or an id."""

import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from grpokit.answers.gold import gold_answer
from grpokit.answers.phrases import count_words
from grpokit.config.named_code import is_needed, named_rewards, needs_of
from grpokit.config.shared_config import SharedConfig
from grpokit.data.columns import Columns, plain_name
from grpokit.data.derived import TEMPLATED
from grpokit.data.images import is_picture
from grpokit.data.records import Fields, texts_in
from grpokit.errors import InputError
from grpokit.sandbox.code_tests import ROW_COLUMNS

SAMPLED_VALUES = 128  # of each column
SENTENCE_WORDS = 3
# The roles of a column, in the words that the user reads.
PROMPT = "in the prompt"
ANSWER = "the answer"
REWARDS = "for the rewards"
SOLUTION = "a solution"
TAG = "tags or ids"
IGNORED = "ignored"
Values = list[tuple[Any, Fields]]  # some values of a column, each with its row
_SOLUTION = re.compile(r"(?i)solution|reasoning|rationale|explanation|equation|formula|answer|trace|generation|^cot$")
_RECORDING = re.compile(r"(?i)[^\n]*\.(?:mp4|webm|mov|avi|mkv|wav|mp3|flac|ogg|m4a|opus)")
_MEDIA = ("video", "videos", "audio", "audios", "speech", "sound")


def _texts(value: object) -> Iterator[str]:
    """Yield each text in a field that is not blank, without the white space around it."""
    return filter(None, map(str.strip, texts_in(value)))


def _words(value: object) -> int:
    """Count the words of a field's longest text. A name, a path or a date has none to speak of."""
    prose = (re.sub(r"(?a)\S*[\d_/\\@:]\S*", "", text[:2000]) for text in _texts(value))
    return max(map(count_words, prose), default=0)


def _is_in(value: object, shown: str) -> bool:
    """Say whether a field is part of a text, or a copy of that text with more around it."""
    texts = list(_texts(value))
    if not texts:
        return False
    has_every_sentence = all(text in shown or _words(text) < SENTENCE_WORDS for text in texts)
    return has_every_sentence and max(texts, key=len) in shown


@dataclass
class ColumnSample:
    """The first values of each column of a source, each with the row that was made from its record."""

    values: dict[str, Values] = field(default_factory=lambda: defaultdict(list))
    places: dict[str, str] = field(default_factory=dict)  # of each column's first value
    roles: dict[str, str] = field(default_factory=dict)  # as far as the reader knows them
    layouts: list[Columns] = field(default_factory=list)  # each way in which rows hold their question
    rows_seen: int = 0  # in the source, whether or not they were converted

    def assign(self, columns: Columns) -> None:
        """Note the columns that the reader takes for the question and for the answer."""
        if columns not in self.layouts:
            self.layouts.append(columns)
        self.roles |= dict.fromkeys(filter(None, [*columns.question, columns.messages]), PROMPT)
        if columns.answer:
            self.roles[columns.answer] = self.roles[columns.answer.partition(".")[0]] = ANSWER

    def add(self, fields: Fields, row: Fields, place: str) -> None:
        for name, value in fields.items():
            if len(self.values[name]) < SAMPLED_VALUES and value not in (None, "", [], {}) and "prompt" in row:
                self.values[name].append((value, row))
                self.places.setdefault(name, place)


def _reward_code(config: SharedConfig) -> str:
    """Return the source of the user's own rewards, which may take any column from their keyword arguments."""
    sources = []
    for function in named_rewards(config):
        function = getattr(function, "func", function)
        with suppress(TypeError, OSError, ValueError):
            sources.append(str(inspect.signature(function)) if function else "")
            if function and needs_of(function) is None:
                sources.append(inspect.getsource(inspect.getmodule(function) or function))
    return " ".join([*sources, str(config.reward_options)])


def columns_named_by_rewards(
    columns: Iterable[str], config: SharedConfig, parameters: Collection[str] = ()
) -> list[str]:
    """Return the columns that a reward names, as a parameter or in a quoted text."""
    code = _reward_code(config)

    def is_named(column: str) -> bool:
        name = rf"(?:data_)?{re.escape(column)}"
        return column in parameters or bool(re.search(rf"""["']{name}["']|[(,]\s*{name}\s*[,:=)]""", code))

    return list(filter(is_named, columns))


def _unread_part(name: str, sample: Values) -> str | None:
    """Say which part of a problem a leftover column holds, if it holds any."""
    values = [value for value, _ in sample]
    if plain_name(name) in _MEDIA or any(_RECORDING.fullmatch(text) for text in _texts(values[0])):
        return "sound or video, which no model here reads"
    if is_picture(values[0]):
        return "pictures"
    distinct = len(set(map(str, values)))
    if distinct == 1:
        return None
    are_lists = all(isinstance(value, list) and len(value) > 1 for value in values)
    if are_lists and all(gold_answer(row.get("answer")) in map(str, value) for value, row in sample):
        return "the options"
    words = fmean(map(_words, values))
    is_tag = words < SENTENCE_WORDS or (words < 3 * SENTENCE_WORDS and 3 * distinct <= len(values))
    return None if is_tag else "sentences that differ by row"


def _holds_question(value: object, row: Fields) -> bool:
    """Say whether a field repeats the row's question with more around it, as a rendered conversation does."""
    question = next((turn["content"] for turn in reversed(row["prompt"]) if turn["role"] == "user"), "")
    return len(question) > 8 and question.strip() in " ".join(_texts(value))


def _role(name: str, sample: Values, config: SharedConfig, is_named: bool) -> str:
    def is_within(*sides: str) -> bool:
        shown = (" ".join(_texts([row.get(side) for side in sides])) for _, row in sample)
        return fmean(_is_in(value, text) for (value, _), text in zip(sample, shown, strict=True)) >= 0.9

    if plain_name(name) in ("tools", "functions") and any(row["prompt"][0].get("tools") for _, row in sample):
        return PROMPT
    if config.data_kind == "pairs" and re.search("chosen|rejected|preferred|^input$|^messages$", plain_name(name)):
        return ANSWER
    has_images = any(turn.get("images") for turn in sample[0][1]["prompt"])
    if is_within("prompt") or (has_images and is_picture(sample[0][0]) and name not in config.ignore_fields):
        return PROMPT
    if is_within("completion", "chosen", "rejected", "answer"):
        return ANSWER
    is_tested = name in ROW_COLUMNS and is_needed(config, "tests")
    if is_tested or config.own_judge or is_named:
        return REWARDS
    if name in config.ignore_fields:
        return IGNORED
    is_copy = all(_holds_question(value, row) for value, row in sample)
    if name == config.reasoning_column or _SOLUTION.search(name) or is_copy:
        return SOLUTION
    return TAG


def column_roles(sample: ColumnSample, config: SharedConfig) -> dict[str, list[str]]:
    """Return the columns under each role. Refuse a leftover one that holds part of the problem."""
    roles = defaultdict(list)
    named = columns_named_by_rewards(sample.values, config)
    for name, values in sample.values.items():
        if not values or name == TEMPLATED:
            continue
        role = sample.roles.get(name) or _role(name, values, config, name in named)
        part = _unread_part(name, values) if role == TAG else None
        if part:
            is_off = part == "pictures" and config.vision is False
            if not (is_off or "all" in config.ignore_fields):
                raise InputError(_refusal(name, part, sample, config))
            role = IGNORED
        roles[role].append(name)
    return {role: roles[role] for role in (PROMPT, ANSWER, REWARDS, SOLUTION, TAG, IGNORED) if roles[role]}


def _refusal(name: str, part: str, sample: ColumnSample, config: SharedConfig) -> str:
    asked = [column for column in sample.values if column == name or sample.roles.get(column) == PROMPT]
    asked = [column for column in asked if sample.values[column]]
    first_values = (sample.values[column][0][0] for column in asked)
    is_joinable = part.startswith("sentences") and all(isinstance(value, str) for value in first_values)
    if part == "pictures":
        fix = "Give paths from the data's folder to files that exist, or"
    elif part.startswith("sound"):
        fix = "Remove those rows, or"
    elif is_joinable and not config.question_template:
        fix = f"To show it to the model, set question_column: [{', '.join(asked)}]. Or"
    else:
        fix = "To show it to the model, name it in question_template. Or"
    return (
        f"{sample.places[name]}: the column {name} holds {part}, and would not reach the model. "
        f"{fix} set ignore_fields: [{name}] to train without it."
    )


def describe_roles(roles: dict[str, list[str]]) -> str:
    return "Columns: " + "; ".join(f"{role}: {', '.join(names)}" for role, names in roles.items()) + "."
