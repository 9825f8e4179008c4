"""Turn rows into problems: a prompt, a question, a gold answer, and the other columns."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from grpokit.answers.format import boxed_contents
from grpokit.answers.gold import gold_answer, is_sequence
from grpokit.answers.grader import KIND, same_value
from grpokit.answers.numbers import NUMBER, normalise
from grpokit.answers.options import CHOICES, letters_in, options_of
from grpokit.config.key_groups import DataKeys
from grpokit.config.named_code import is_needed, relies_on_gold, wants_gold
from grpokit.config.shared_config import SharedConfig
from grpokit.console import warn
from grpokit.data.choices import decide, possible_meanings, shown
from grpokit.data.columns import Columns, plain_name, recognise
from grpokit.data.conversion import Convert, Source, converted_rows, describe_source
from grpokit.data.derived import SQUAD_ANSWER
from grpokit.data.images import image_columns, is_embedded, take_images
from grpokit.data.kind_detection import refuse_doubtful_lists
from grpokit.data.label_detection import class_names, is_mostly_text
from grpokit.data.layouts import as_list
from grpokit.data.mixing import ADDED, with_added
from grpokit.data.prompts import Messages, prompt_builders
from grpokit.data.records import Fields
from grpokit.data.reservoir import Reservoir
from grpokit.data.roles import ColumnSample
from grpokit.data.sources import Table
from grpokit.data.turns import IMAGE, as_messages, tools_text
from grpokit.sandbox.code_tests import with_call

Problem = Fields

# The trainer gives these names a meaning of its own, so a column called so gets the prefix "data_".
_TAKEN = {"prompt", "question", "answer", "prompts", "completion", "completions", "completion_ids", "image", "images"}
_TAKEN |= {"trainer_state", "log_extra", "log_metric", "reasoning_tag", "answer_tag", "max_completion_length"}
_TAKEN |= {ADDED, KIND, "report_failure"}
_COMMA_DECIMAL = re.compile(r"-?(\d{1,3}(?:[. ]\d{3})+|\d+)(,\d+)?")
_ENGLISH_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")


def _is_taken(name: str, value: object) -> bool:
    """Say whether a column needs the prefix. The two sides of a pair keep their names only if they are messages."""
    is_messages = isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)
    return name in _TAKEN or (name in ("chosen", "rejected") and not is_messages)


def _options(fields: Fields, columns: Columns) -> Any:
    """Return the row's choices, where its question has some."""
    return next((fields[name] for name in columns.question if _holds_choices(name, fields[name])), None)


def _holds_choices(name: str, value: object) -> bool:
    return isinstance(value, list | dict) and plain_name(name).rpartition(".")[2] in CHOICES


def _question_part(name: str, value: Any, answer: Any, meaning: str) -> str:
    if _holds_choices(name, value):
        return shown(value, answer, meaning)[0]
    if name in set(ascii_uppercase) and value not in (None, ""):
        return f"{name}. {value}"
    if isinstance(value, list | dict):
        raise ValueError(f"{name} is not text. Set question_column to a column of text")
    return "" if value is None else str(value).strip()


def joined_question(fields: Fields, columns: Columns, answer: object, meaning: str = "text") -> str:
    parts = {name: _question_part(name, fields[name], answer, meaning) for name in columns.question}
    lines = (f"{name}: {part}" if name in columns.named else part for name, part in parts.items() if part)
    return "\n".join(lines)


def named_class(answer: object, names: list[str] | None) -> object:
    """Return the name of a class that is given by its number, where the file has the names."""
    if isinstance(answer, list) and names:
        return [named_class(item, names) for item in answer]
    if not names or type(answer) is not int:
        return answer
    if not 0 <= answer < len(names):
        raise ValueError(
            f"the label {answer} names no class, as in a test set that hides its labels. Use rows that have them"
        )
    return names[answer]


def check_text(text: str) -> None:
    if not text.isascii() and re.search(r"[\ud800-\udfff]", text):
        raise ValueError("the text holds half of a Unicode surrogate pair. Remove it")


def as_table_means(gold: str, mark: str | None, separator: str | None) -> str:
    """Read 2,5 as 2.5 where the table means that. Semicolons between cells are the sign of a decimal comma."""
    if separator and re.fullmatch(r"\(\d+(\.\d+)?\)|[\d.,]+-", gold):
        raise ValueError(
            f"the answer {gold} could be an accountant's negative number. Write it with a leading minus, or none"
        )
    number = _COMMA_DECIMAL.fullmatch(gold)
    if not number or mark == "." or (mark is None and separator is None):
        return gold
    if mark is None:
        if separator == ";" and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", gold):
            raise ValueError(f"the answer {gold} could be a decimal or a number of thousands. Set decimal_mark")
        if _ENGLISH_THOUSANDS.fullmatch(gold) or (separator != ";" and not number[2]):
            return gold
        if separator != ";":
            raise ValueError(f"the answer {gold} could be a decimal or a list. Set decimal_mark")
    return re.sub(r"[. ]", "", gold).replace(",", ".")


def as_list_means(answer: list[object], meaning: str, options: Mapping[str, str] | None) -> list[object]:
    """Rewrite a gold list so that the grader reads it as `meaning` says, which is a value of `answer_lists`.

    If `options` is given, a list that could be either one answer or several is refused.
    A list of texts that is the whole answer goes inside another list.
    """
    texts = [item for item in answer if isinstance(item, str)]
    if meaning == "any" and is_sequence(answer):
        return list(map(gold_answer, answer))
    if meaning == "set" and answer and not any(isinstance(item, list | dict) for item in answer):
        return [list(map(str, answer))]
    if len(answer) > 1 and meaning == "whole" and texts:
        return [list(map(str, answer))]
    if len(texts) > 1 and meaning == "auto" and options is not None:
        are_numbers = all(NUMBER.fullmatch(normalise(text)) for text in texts)
        if letters_in(answer, options) or (are_numbers and not all(same_value(text, texts[0]) for text in texts)):
            raise ValueError(
                f"the gold answer {answer!s:.60} could be one answer with several parts, or several that are each "
                "right. Set answer_lists to whole or any"
            )
    return answer


@dataclass(frozen=True)
class PromptRules:
    """The rules by which a config turns a row's conversation into its prompt."""

    plain: Callable[[Messages], Messages]  # completes a prompt that is built from the row's question
    ready: Callable[[Messages], Messages]  # completes a row whose `prompt` is a list of messages already
    shows_call: bool  # whether a question about code shows how its tests call the function
    wants_gold: bool  # whether the built-in grader needs the answer, so that an object or a class number is read for it


def make_problem(
    fields: Fields,
    columns: Columns,
    rules: PromptRules,
    config: SharedConfig,
    table: Table,
    strict: bool,
    meaning: str,
) -> Problem:
    """Make a problem of a row. Raise ValueError, with the cause and the fix, if it cannot be trained on."""
    conversation = as_messages(fields[columns.messages]) if columns.messages else []
    is_ready = plain_name(columns.messages or "") == "prompt"
    ends_in_reply = bool(conversation) and not is_ready and conversation[-1]["role"] == "assistant"
    reply = conversation.pop()["content"] if ends_in_reply else None
    written = fields[columns.answer] if columns.answer else reply
    answer = written
    if rules.wants_gold and not _options(fields, columns):
        answer = named_class(answer, table.class_names.get(columns.answer or ""))
        if answer and isinstance(answer, dict):
            answer = json.dumps(answer, ensure_ascii=False, default=str)
    if config.has_sets:
        answer = as_list(answer)
    gold = gold_answer(answer)
    if isinstance(answer, str) and "box" in answer and "####" not in answer and len(set(boxed_contents(answer))) > 1:
        raise ValueError("the solution holds several different boxes. Put the whole answer in one")
    is_structured = isinstance(answer, dict | list) and bool(answer)  # a reward of the user's own can read it
    if not (gold or is_structured):
        is_fault = strict or (answer not in (None, "") and not isinstance(answer, dict | list | str))
        if is_fault:
            raise ValueError("the gold answer is empty or unreadable. Give the row one")
    gold = as_table_means(gold, config.decimal_mark, table.separator)

    if columns.messages:
        question = next((turn["content"] for turn in reversed(conversation) if turn["role"] == "user"), "")
    else:
        question = joined_question(fields, columns, answer, meaning)
        if options := _options(fields, columns):
            gold = shown(options, answer, meaning)[1] or gold
        if rules.shows_call:
            question = with_call(question, fields)
        conversation = [{"role": "user", "content": question}]
    conversation = list(map(dict, conversation))
    images = take_images(conversation, fields, columns, config, Path(table.name).parent)
    if images:
        question = question.replace(IMAGE, "").strip() or IMAGE
    if not question.strip():
        raise ValueError("the question is empty. Give the row one")
    check_text(question + gold)

    complete_prompt = rules.ready if is_ready else rules.plain
    problem: Problem = {"prompt": complete_prompt(conversation), "question": question}
    if images:
        problem["images"] = images
    with suppress(ValueError):  # a column of that name may hold something else
        if tools := tools_text(fields.get("tools"), fields.get("functions")):
            problem["prompt"] = [problem["prompt"][0] | {"tools": tools}, *problem["prompt"][1:]]
    if gold or answer not in (None, ""):
        problem["answer"] = answer if isinstance(answer, dict | list) or not gold else gold
    if isinstance(answer, list):
        lists = "set" if config.has_sets else config.answer_lists
        if lists == "auto" and columns.answer == SQUAD_ANSWER:
            lists = "any"
        problem["answer"] = as_list_means(answer, lists, options_of(problem) if strict else None)

    # The row's other columns go into the problem, for the rewards.
    read = (columns.answer, columns.question[0] if len(columns.question) == 1 else columns.messages)
    embedded = (name for name in fields if images and is_embedded(fields[name]))
    taken = (*read, *image_columns(fields, config), *embedded)
    for name, value in fields.items():
        if name not in taken and not (name == "question" and value == question):
            problem[f"data_{name}" if _is_taken(name, value) else name] = value
    as_written = {
        name: fields[name] for name in read if name and name not in _TAKEN and not (images and name == columns.messages)
    }
    if columns.answer:
        as_written["data_answer"] = written
    return with_added(problem, as_written)


def has_gold(problem: Problem) -> bool:
    """Say whether the library's grader can compare an answer with this row's."""
    return bool(gold_answer(problem.get("answer")))


@dataclass
class _Reading:
    """The state of reading a source. What the rows show as a whole may call for reading them again."""

    config: SharedConfig
    sample: ColumnSample
    strict: bool = False
    meanings: dict[str, str] = field(default_factory=dict)  # by file: what a number means as the answer to a choice
    undecided: dict[str, list[tuple[set[str], bool]]] = field(default_factory=dict)

    def converter(self, table: Table) -> Convert:
        config = self.config
        is_about_gold = relies_on_gold(config)
        builders = prompt_builders(config)
        rules = PromptRules(*builders, shows_call=is_needed(config, "sandbox"), wants_gold=wants_gold(config))
        meaning = self.meanings.get(table.name, config.choice_answer)
        known: dict[tuple[object, ...], Columns] = {}

        def convert(fields: Fields, place: str) -> Problem:
            shape = tuple((name, isinstance(value, list) and bool(value)) for name, value in fields.items())
            if shape not in known:
                known[shape] = recognise(fields, config, place, needs_answer=self.strict)
                self.sample.assign(known[shape])
            columns = known[shape]
            answer = fields.get(columns.answer or "")
            options = _options(fields, columns)
            if options and meaning == "auto":
                possible = possible_meanings(options, answer)
                if possible is not None:
                    self.undecided.setdefault(table.name, []).append((possible, isinstance(answer, str)))
                    return {}  # it is converted when the source is read again
            needs_gold = self.strict or (bool(columns.answer) and is_about_gold)
            return make_problem(fields, columns, rules, config, table, needs_gold, meaning)

        return convert


def read_problems(
    source: Source, config: SharedConfig, held_out: bool = False, sample: ColumnSample | None = None
) -> list[Problem]:
    """Read a source's rows as problems. `sample` collects some values of each column."""
    reading = _Reading(config, sample or ColumnSample())

    def read() -> list[Problem]:
        reading.sample.values.clear()
        reservoir = Reservoir(None if held_out else config.row_limit, config.seed)
        for row in converted_rows(source, config, held_out, reading.converter, reading.sample, reservoir.wants_next):
            reservoir.add(row)
        reading.sample.rows_seen = reservoir.seen
        return reservoir.rows()

    problems = read()
    if reading.undecided:
        for name, rows in reading.undecided.items():
            reading.meanings[name] = decide((row[0] for row in rows), all(row[1] for row in rows), name)
        problems = read()
    some_lack_answers = len({"answer" in problem for problem in problems}) == 2
    if some_lack_answers and relies_on_gold(config):
        reading.strict = True  # reading again then names the row that has no answer
        problems = read()
    listed = [problem for problem in problems if isinstance(problem.get("answer"), list)]
    if all(len(row["answer"]) == 1 and has_gold(row) and not isinstance(row["answer"][0], list) for row in listed):
        for problem in listed:  # each list holds one answer, and stands for it
            problem["answer"] = as_table_means(gold_answer(problem["answer"]), config.decimal_mark, None)
    elif config.answer_lists == "auto" and is_needed(config, "gold") and SQUAD_ANSWER not in reading.sample.roles:
        refuse_doubtful_lists(problems, describe_source(source))
    names = class_names(problems) if wants_gold(config) else {}
    if names:
        for problem in problems:
            problem["answer"] = names[problem["answer"]]
    return problems


def warn_of_sentences(problems: list[Problem], config: DataKeys) -> None:
    """Warn of gold answers that are probably worked solutions with no marked value.

    A column of text spans gets no warning, because some spans are long.
    """
    texts = [problem["answer"] for problem in problems if problem.get(KIND) == "text" and not config.eval_metric]
    wordy = [text for text in texts if isinstance(text, str) and len(re.findall(r"[^\W\d]{2} ", text)) > 3]
    if wordy and not is_mostly_text([text for text in texts if len(str(text).split()) <= 4]):
        warn(
            f"{len(wordy):,} gold answers are sentences, which a completion would have to match word for word, such as "
            f"{wordy[0][:80]!r}. End a worked solution with #### and its value, or set answer_column."
        )
