"""Find the parts of a conversation that the model's chat template would leave out."""

import re
from collections.abc import Iterator

from grpokit.config.key_groups import DataKeys
from grpokit.console import warn
from grpokit.data.problems import Problem
from grpokit.data.prompts import Message, Messages
from grpokit.data.records import texts_in
from grpokit.data.turns import IMAGE, as_functions
from grpokit.errors import InputError
from grpokit.tokens.chat_template import PromptCodec


def _parts(turn: Message, is_last: bool) -> Iterator[tuple[str, object]]:
    """Yield each field that the model must see. A template may drop earlier thinking, as it does when sampling."""
    content = "".join(texts_in(turn["content"])).replace(IMAGE, " ")
    yield "content", re.sub("</?think>", " ", content if is_last else content.rpartition("</think>")[2])
    yield "reasoning_content", is_last and turn.get("reasoning_content")
    for field, keys in (("tool_calls", ("name", "arguments")), ("tools", ("name", "description"))):
        functions = as_functions(turn[field], field) if turn.get(field) else []
        yield field, [function["function"].get(key) for function in functions for key in keys]


def _is_plain(turns: Messages) -> bool:
    """Say whether a conversation has only questions and replies, which every template shows."""
    after_system = turns[1:] if turns[0]["role"] == "system" else turns
    roles = {turn["role"] for turn in after_system}
    fields = {key for turn in turns for key, value in turn.items() if value}
    return roles <= {"user", "assistant"} and not fields & {"tools", "tool_calls", "reasoning_content"}


def lost_part(codec: PromptCodec, row: Problem) -> str | None:
    """Name the first field whose words are not all in the text that the model gets."""
    sides = [row[side] for side in ("completion", "chosen", "rejected") if row.get(side)]
    if isinstance(row["prompt"], str):
        return None
    for side in sides or [[]]:
        turns = [*row["prompt"], *side]
        # Only a conversation has learnt turns. In a problem, a column called context is the user's own.
        first = max(1, row.get("context") or 0) if "completion" in row else len(turns)
        reply_ends = [index + 1 for index in range(first, len(turns)) if turns[index]["role"] == "assistant"]
        if _is_plain(turns):
            continue
        for end in reply_ends or [len(turns)]:
            text = codec.render(turns[:end], whole=bool(sides))
            for index, turn in enumerate(turns[:end]):
                for field, value in _parts(turn, index == end - 1):
                    if not all(word in text for piece in texts_in(value) for word in re.findall(r"\w+", piece)):
                        return f"{field} of a message with the role {turn['role']}"
    return None


def whole_rows(codec: PromptCodec, rows: list[Problem], config: DataKeys) -> list[Problem]:
    """Return the rows of which the model sees every part. Any other is refused, or left out with `skip_bad_rows`."""
    lost = [None if "all" in config.ignore_fields else lost_part(codec, row) for row in rows]
    faulty = [(row, part) for row, part in zip(rows, lost, strict=True) if part]
    if faulty:
        row, part = faulty[0]
        message = f"The model's chat template leaves out the {part}, in {len(faulty):,} rows such as "
        message += f"{row['question'][:80]!r}."
        if not config.skip_bad_rows:
            raise InputError(f"{message} Mend those rows, use another model, or set skip_bad_rows: true.")
        warn(f"{message} They are skipped.")
    return [row for row, part in zip(rows, lost, strict=True) if not part]
