"""The turns of a conversation, with their tool calls and images: from a file's layout to a chat template's.

A turn has a `role` and a `content`. Its `tool_calls`, and the first turn's `tools`, are JSON text, which a table can
hold whatever their shape. Its `images` are paths or data URLs, one for each <image> in its content.
"""

import json
from collections.abc import Callable, Collection
from typing import Any

from grpokit.data.prompts import Message, Messages

IMAGE = "<image>"
ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "tool_call": "assistant"}
ROLES |= dict.fromkeys(("observation", "function", "tool_response"), "tool")
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_LABELS = ("role", "from", "name", "id", "tool_call_id", "type", "weight")  # metadata, with no text to lose
_IGNORE = "Put it in the content, or name it in ignore_fields"
OPEN, CLOSE = "<tool_call>", "</tool_call>"
HOW_TO_CALL = 'Call a tool with <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


def _parsed(value: object, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{what} is not valid JSON. Mend it") from None


def as_functions(value: object, what: str) -> list[Message]:
    """Read tools or their calls, each with or without OpenAI's wrapping."""
    parsed = _parsed(value, what)
    items = parsed if isinstance(parsed, list) else [parsed]
    functions = [item.get("function", item) if isinstance(item, dict) else None for item in items]
    if not all(isinstance(function, dict) and function.get("name") for function in functions):
        raise ValueError(f"{what} has no name. Give it one")

    def with_arguments(function: Message) -> Message:
        if "arguments" not in function:
            return dict(function)
        return function | {"arguments": _parsed(function["arguments"] or "{}", f"the arguments of {what}")}

    wrapped = (item if "function" in item else {"type": "function", "function": item} for item in items)
    return [item | {"function": with_arguments(item["function"])} for item in wrapped]


def tools_text(*values: object) -> str | None:
    """Return the tools that some columns describe, as the JSON that a first turn holds."""
    tools = [tool for value in values if value for tool in as_functions(value, "a tool")]
    return json.dumps(tools, ensure_ascii=False, default=str) if tools else None


def _joined(parts: list[Message], is_ignored: Callable[[str], bool]) -> tuple[str, str]:
    """Return the text and the thinking of a content that is a list of parts."""
    texts, thoughts = [], []
    for part in parts:
        kind = str(part.get("type"))
        if "image" in kind:
            texts.append(IMAGE)
        elif kind in THOUGHT_FIELDS:
            thoughts.append(str(part.get(kind) or part.get("text") or part.get("value") or ""))
        elif isinstance(text := part.get("text", part.get("value" if kind == "text" else "refusal")), str):
            texts.append(text)
        elif not is_ignored(kind):
            raise ValueError(f"a message has a part of type {kind!r:.40}, which no model would see. {_IGNORE}")
    return "".join(texts), "\n".join(thoughts)


def read_turn(turn: object, ignored: Collection[str] = ("all",)) -> Message:
    """Read a chat message or a turn of ShareGPT's. A text that would be lost is refused, unless it is `ignored`."""
    spoken_as = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(turn, dict) or not isinstance(spoken_as, str):
        raise ValueError("a message lacks its role. Give each a role and a content")
    role = ROLES.get(spoken_as, spoken_as)
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"the role {role!r:.40} is not known. Use system, user, assistant or tool")

    def is_ignored(name: str) -> bool:
        return name in ignored or "all" in ignored

    # Fields are taken out of `left` as they are read, so that any text that remains would be lost.
    left = {key: value for key, value in turn.items() if value is not None and key not in ignored}
    content = left.pop("content" if turn.get("role") else "value", None)
    thought = ""
    calls = [left.pop(key, None) for key in ("tool_calls", "function_call")]
    if spoken_as in ("function_call", "tool_call"):
        calls = [content, *calls]
        content = ""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if (
        role == "tool"
        and isinstance(content, list | dict)
        and not (is_parts and all("type" in part for part in content))
    ):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif is_parts:
        content, thought = _joined(content, is_ignored)
    thoughts = dict.fromkeys(filter(None, [thought, *(str(left.pop(key, "")) for key in THOUGHT_FIELDS)]))
    if left.get("refusal"):
        content = "\n".join(map(str, filter(None, [content, left.pop("refusal")])))
    if not (isinstance(content, str) or (content is None and (any(calls) or thoughts))):
        raise ValueError("a message lacks its text. Give each a role and a content")

    found: Message = {"role": role, "content": content or ""}
    is_unlearnt = left.get("weight") == 0 or (role == "assistant" and left.get("loss_weight") == 0)
    found |= {key: left[key] for key in ("name", "tool_call_id") if isinstance(left.get(key), str)}
    if thoughts:
        found["reasoning_content"] = "\n".join(thoughts)
    if is_unlearnt:
        found["weight"] = 0
    functions = [function for call in calls if call for function in as_functions(call, "a tool call")]
    if functions:
        found["tool_calls"] = json.dumps(functions, ensure_ascii=False, default=str)
    for key, value in left.items():
        if value and isinstance(value, str | list | dict) and key not in _LABELS and not is_ignored(key):
            raise ValueError(f"a message has the field {key}, which no model would see. {_IGNORE}")
    return found


def as_messages(turns: list[object]) -> Messages:
    """Read the messages of a prompt. One that a template can take as it is keeps all its fields, for the rewards."""

    def read(turn: Any) -> Message:
        is_plain = isinstance(turn, dict) and isinstance(turn.get("content"), str) and not turn.get("function_call")
        if is_plain and isinstance(turn.get("role"), str) and turn["role"] not in ROLES:
            return turn
        return read_turn(turn)

    return list(map(read, turns))


def images_of(turns: str | Messages) -> list[str]:
    return [] if isinstance(turns, str) else [image for turn in turns for image in turn.get("images") or ()]


def _spelt_out(turns: Messages, tools: list[Any] | None) -> Messages:
    """Write tools and calls into the text, for a template that knows nothing of them and would drop them."""

    def tagged(tag: str, text: object) -> str:
        return f"<{tag}>\n{text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)}\n</{tag}>"

    for turn in turns:
        calls = [tagged("tool_call", call.get("function", call)) for call in turn.pop("tool_calls", None) or ()]
        if calls:
            turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if turn["role"] == "tool":
            turn.update(role="user", content=tagged("tool_response", turn["content"]))
    for index in reversed(range(1, len(turns))):  # some templates refuse two user turns in a row
        if all(turn["content"].startswith("<tool_response>") for turn in turns[index - 1 : index + 1]):
            later = turns.pop(index)
            earlier = turns[index - 1]
            earlier["content"] += f"\n{later['content']}"
            if images := images_of([earlier, later]):
                earlier["images"] = images
    if not tools:
        return turns
    offer = "You can call these tools:\n" + tagged("tools", [tool["function"] for tool in tools]) + f"\n{HOW_TO_CALL}"
    own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, offer])}, *turns]


def knows_tools(template: str) -> bool:
    return "tool_calls" in template and "tools" in template


def for_template(
    turns: Messages, has_tool_template: bool, thought_field: str | None
) -> tuple[Messages, list[Message] | None]:
    """Return the messages and the tools to give a chat template. What it has no field for goes into the text."""
    turns = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
    tools = _parsed(turns[0].pop("tools", None), "tools")
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = as_functions(calls, "a tool call")
        thoughts = (str(turn.pop(key, "")) for key in THOUGHT_FIELDS)
        thought = "\n".join(dict.fromkeys(filter(None, thoughts)))
        if thought and thought_field:
            turn[thought_field] = thought
        elif thought:
            turn["content"] = _with_thinking(thought, turn["content"])
        if not isinstance(turn["content"], str) and turn["role"] == "tool":
            turn["content"] = json.dumps(turn["content"], ensure_ascii=False, default=str)
    return (turns, tools) if has_tool_template else (_spelt_out(turns, tools), None)


def _with_thinking(thought: str, content: str) -> str:
    """Put the thinking before the content in <think> tags, unless the content holds it already."""
    if "</think>" in content and thought.strip() in content:
        return content
    return f"<think>\n{thought.strip()}\n</think>\n\n{content}"


def in_parts(turn: Message, escape_special_tokens: Callable[[str], str] = str) -> Message:
    """Split a turn into parts, as the template of a model that takes images wants it."""
    texts = turn["content"].split(IMAGE) if turn.get("images") else [turn["content"]]
    parts: list[dict[str, str]] = []
    for text in texts:
        if parts:  # an image lies between one text and the next
            parts.append({"type": "image"})
        parts.append({"type": "text", "text": escape_special_tokens(text)})
    rest = {name: value for name, value in turn.items() if name != "images"}
    return rest | {"content": [part for part in parts if part.get("text") != ""] or parts}


def readable(messages: object) -> str:
    """Return a transcript with a line or more for each message. Anything else is shown as it is."""
    if not (isinstance(messages, list) and all(isinstance(turn, dict) and "role" in turn for turn in messages)):
        return str(messages)

    def line(message: Message) -> str:
        calls = (call["function"] for call in _parsed(message.get("tool_calls"), "a tool call") or ())
        call_lines = [f"{call['name']}({json.dumps(call.get('arguments'), ensure_ascii=False)})" for call in calls]
        return f"[{message.get('role')}] " + "\n".join(filter(None, [str(message.get("content") or ""), *call_lines]))

    return "\n".join(map(line, messages))
