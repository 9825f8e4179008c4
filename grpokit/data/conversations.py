"""Turn rows into conversations to learn from, or into pairs of replies.

Each has a `prompt` and a `question`, as a problem does. `completion`, or `chosen` and `rejected`, hold the last reply
as a list of one message. A side of a pair may have several.
`context` counts the first turns, whose replies are only shown, and not learnt.
"""

import operator
import re
from functools import partial
from itertools import takewhile
from pathlib import Path

from grpokit.answers.format import boxed_contents
from grpokit.answers.gold import gold_answer
from grpokit.config.key_groups import DataKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.console import warn
from grpokit.data.columns import Columns, plain_name, recognise
from grpokit.data.conversion import Convert, Source, converted_rows
from grpokit.data.images import is_embedded, take_images
from grpokit.data.problems import Problem, as_table_means, check_text, joined_question, named_class
from grpokit.data.prompts import Message, Messages, preamble, with_preamble
from grpokit.data.records import Fields
from grpokit.data.roles import ColumnSample
from grpokit.data.sources import Table
from grpokit.data.turns import read_turn, tools_text
from grpokit.errors import MissingColumnError

OWN_KEYS = ("prompt", "question", "answer", "completion", "chosen", "rejected", "context", "text")
_READ = {*OWN_KEYS, "system", "history", "tools", "functions", "image", "images"}
_REASONINGS = ("reasoning", "rationale", "solution", "explanation")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # in the transcripts of Anthropic's HH
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*>>")  # GSM8K's


def _replies(value: object, config: DataKeys) -> Messages:
    """Read a text, a message, or a list of messages that ends with a reply."""
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[-1], dict)):
        turns = [read_turn(turn, config.ignore_fields) for turn in (value if isinstance(value, list) else [value])]
    else:
        turns = [{"role": "assistant", "content": value if isinstance(value, str) else gold_answer(value)}]
    _check_reply(turns[-1])
    return turns


def _check_reply(turn: Message) -> None:
    if turn["role"] != "assistant" or not (turn["content"].strip() or turn.get("tool_calls")):
        raise ValueError("the row does not end with a reply. Give it one")
    if turn.get("weight") == 0:
        raise ValueError("its last reply has weight 0, so it would not be learnt. Remove that turn")


def _transcript(text: str) -> Messages:
    parts = _SPEAKER.split(text)[1:]
    return [{"role": role.lower(), "content": said.strip()} for role, said in zip(parts[::2], parts[1::2], strict=True)]


def _solution(text: str, column: str, fields: Fields) -> tuple[str, str] | None:
    """Return the reasoning and the value, where a reply is a worked solution or a bare answer."""
    reasoning, _, ending = text.rpartition("####")
    if reasoning and len(ending.split()) <= 4 and gold_answer(text):  # a heading in Markdown has text after it
        return _CALCULATOR_NOTE.sub("", reasoning).strip(), gold_answer(text)
    if column == "solution" and boxed_contents(text):
        return text.strip(), gold_answer(text)
    given = [fields[name].strip() for name in _REASONINGS if name != column and isinstance(fields.get(name), str)]
    if column not in ("output", "response", "completion") and (given or len(text.split()) <= 4) and gold_answer(text):
        return next(iter(given), ""), gold_answer(text)
    return None


def _turns(fields: Fields, columns: Columns, config: DataKeys) -> Messages:
    if columns.messages:
        return [read_turn(turn, config.ignore_fields) for turn in fields[columns.messages]]
    return [{"role": "user", "content": joined_question(fields, columns, fields.get(columns.answer or ""))}]


def _with_columns(turns: Messages, named: Fields) -> Messages:
    """Put the columns `system` and `history` before the turns, unless those already hold them."""
    history = named.get("history") or []
    system = str(named.get("system") or named.get("system_prompt") or "")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ValueError("history is not a list of [question, reply] pairs. Make it one")
    texts = [str(text) for pair in history for text in pair]
    own = turns[:1] if turns[0]["role"] == "system" else []
    earlier = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]
    if not set(texts) <= {turn["content"] for turn in turns}:
        turns = [*own, *earlier, *turns[len(own) :]]
    if not system or (own and system.strip() in own[0]["content"]):
        return turns
    return with_preamble([{"role": "system", "content": system}], turns)


def _as_pair(fields: Fields) -> Fields:
    """Rename the columns of OpenAI's and ms-swift's pairs."""
    if isinstance(fields.get("input"), dict) and "preferred_output" in fields:
        names = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
        return {names.get(name, name): value for name, value in (fields | fields["input"]).items() if name != "input"}
    if "chosen" in fields or not fields.keys() & {"rejected_response", "rejected_messages"}:
        return fields
    names = {
        "rejected_response": "rejected",
        "rejected_messages": "rejected",
        "response": "chosen",
        "messages": "chosen",
    }
    return {names.get(name, name): value for name, value in fields.items()}


def _pair(fields: Fields, named: Fields, config: DataKeys, place: str) -> tuple[Messages, Problem, Columns]:
    """Return a pair's prompt, its two sides, and the columns that were read. `named` is `fields` by plain names."""
    if "chosen" not in named or "rejected" not in named:
        raise MissingColumnError(
            f"{place}: a pair needs the columns chosen and rejected, and these are: {', '.join(fields)}. "
            "To build pairs from problems, set pair_source: rollouts."
        )
    if all(isinstance(named[side], str) and _SPEAKER.match(named[side]) for side in ("chosen", "rejected")):
        named = named | {side: _transcript(named[side]) for side in ("chosen", "rejected")}
    chosen, rejected = (_replies(named[side], config) for side in ("chosen", "rejected"))
    if chosen[0]["role"] == "assistant":
        chosen_column = next(name for name in fields if plain_name(name) == "chosen")
        columns = recognise(fields, config, place, chosen_column)
        prompt = _turns(fields, columns, config)
    else:  # `chosen` is the whole conversation
        columns = Columns((), "chosen", None)
        prompt = _unrepeated(named.get("prompt"), chosen, config)
        if rejected[0]["role"] == "assistant":  # `rejected` stands in for all that follows the last question
            last = max((index for index, turn in enumerate(chosen) if turn["role"] == "user"), default=0)
            rejected = [*chosen[: last + 1], *rejected]
    shared = len(list(takewhile(bool, map(operator.eq, chosen[:-1], rejected[:-1]))))
    if not chosen[shared]["role"] == rejected[shared]["role"] == "assistant":
        raise ValueError("chosen and rejected differ before their last reply. Give both the same prompt")
    return [*prompt, *chosen[:shared]], {"chosen": chosen[shared:], "rejected": rejected[shared:]}, columns


def _unrepeated(prompt: object, conversation: Messages, config: DataKeys) -> Messages:
    """Return the turns of a `prompt` column that a whole conversation beside it does not repeat."""
    given = prompt if isinstance(prompt, list) else [{"role": "user", "content": str(prompt or "")}]
    said = [turn["content"].strip() for turn in conversation if turn["content"].strip()]

    def is_repeated(text: str) -> bool:
        return any(text in other or other in text for other in said[:-1])

    turns = (read_turn(turn, config.ignore_fields) for turn in given)
    return [turn for turn in turns if not is_repeated(turn["content"].strip())]


def _exchange(
    fields: Fields, named: Fields, config: DataKeys, place: str, separator: str | None
) -> tuple[Messages, Problem, Columns]:
    """Return the turns before a conversation's last reply, a row with that reply, and the columns that were read."""
    completion_column = next((name for name in fields if plain_name(name) == "completion"), None)
    columns = recognise(fields, config, place, completion_column)
    turns = _turns(fields, columns, config)
    layout = config.answer_format
    gold = gold_answer(named.get("answer"))
    row: Problem = {}
    if turns[-1]["role"] == "assistant" and plain_name(columns.answer or "") != "completion":
        reply = turns.pop()
        _check_reply(reply)
    elif columns.answer:
        *earlier, reply = _replies(fields[columns.answer], config)
        turns = [*turns, *earlier]
        row["earlier"] = len(earlier)
        if gold and plain_name(columns.answer) == "answer":
            gold = ""  # it is the reply, which may be prose
        if not layout.matches(reply["content"]):
            solution = _solution(reply["content"], plain_name(columns.answer), named)
            if solution:
                reasoning, value = solution
                gold = as_table_means(value, config.decimal_mark, separator)
                reply["content"] = layout.write(reasoning, gold)
    elif config.data_kind == "prompts":
        return turns, {}, columns
    else:
        raise ValueError("the conversation does not end with a reply. Give it one")
    if not gold and layout.matches(reply["content"]):
        gold = gold_answer(reply["content"])
    row["completion"] = [reply]
    if gold:
        row["answer"] = gold
    return turns, row, columns


def _convert(table: Table, config: SharedConfig, sample: ColumnSample, fields: Fields, place: str) -> Problem:
    fields = {name: value for name, value in fields.items() if value is not None}
    if "label" in table.class_names:
        fields["label"] = named_class(fields.get("label"), table.class_names["label"])
    if config.data_kind == "pairs":
        fields = _as_pair(fields)
    named = {plain_name(name): value for name, value in fields.items()}
    if config.data_kind == "pairs":
        turns, row, columns = _pair(fields, named, config, place)
    else:
        turns, row, columns = _exchange(fields, named, config, place, table.separator)
    sample.assign(columns)
    turns = _with_columns(turns, named)
    learnt = row.pop("earlier", 0)  # this many of the last turns belong to the completion
    question = "\n".join(turn["content"] for turn in turns if turn["role"] == "user")
    has_user = any(turn["role"] == "user" for turn in turns)
    if not (has_user and (take_images(turns, fields, columns, config, Path(table.name).parent) or question.strip())):
        raise ValueError("the question is empty. Give the row one")

    reply = (row.get("completion") or row.get("chosen") or [{"content": ""}])[-1]["content"]
    before = preamble(config)
    if config.system_prompt == config.answer_format.instruction and not config.answer_format.matches(reply):
        before = before[1:]  # a chat is not in the format, and would teach the model to ignore the instruction
    is_ready = plain_name(columns.messages or "") == "prompt"
    prompt = turns if is_ready or turns[: len(before)] == before else with_preamble(before, turns)
    if is_ready:
        row["context"] = len(prompt) - learnt
    else:
        system_turns = 1 if turns[0]["role"] == "system" else 0
        row["context"] = len(prompt) - len(turns) + system_turns
    if tools := tools_text(named.get("tools"), named.get("functions")):
        prompt[0] = prompt[0] | {"tools": tools}
    check_text("".join(turn["content"] for turn in [*prompt, *row.get("rejected", [])]) + reply)
    used = (*columns.question, columns.messages, columns.answer)
    others = {name: value for name, value in fields.items() if name not in used and plain_name(name) not in _READ}
    others = {name: value for name, value in others.items() if not is_embedded(value)}
    return {"prompt": prompt, "question": question, **row, **others}


def read_conversations(source: Source, config: SharedConfig, held_out: bool, sample: ColumnSample) -> list[Problem]:
    def converter(table: Table) -> Convert:
        return partial(_convert, table, config, sample)

    rows = list(converted_rows(source, config, held_out, converter, sample))
    if config.data_kind == "conversations" and not held_out:
        replies = ((row["completion"][0]["content"], row.get("answer", "")) for row in rows)
        bare = sum(reply == config.answer_format.write("", gold) for reply, gold in replies)
        if bare:
            warn(f"{bare:,} rows have an answer and no worked solution, so they teach answering with no reasoning.")
    return rows
