"""Write a JSON schema, or the calls of some tools, as a grammar that constrains a reply."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from grpokit.data.prompts import Message
from grpokit.data.turns import CLOSE, OPEN
from grpokit.tokens.chat_template import PromptCodec

# vLLM's xgrammar reads Lark differently. With this rule in a grammar, it leaves that grammar to llguidance.
FOR_LLGUIDANCE = 'UNUSED: "::="'
# With free whitespace, a weak model can write blanks until it is cut off.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


@dataclass(frozen=True)
class OutputConstraint:
    """The forms that a reply may take. Each field that is set adds one possibility."""

    schema: Message | None = None
    tools: Sequence[Message] = ()  # each has a `name`, and may have `parameters`
    has_one_call: bool = False
    allows_text: bool = False  # before the calls, or in their place
    is_strict: bool = False  # whether the schema must be enforced whole; a tool says that in its own `strict`


def _json_rule(schema: Message, is_strict: bool) -> str:
    """Write a schema as a rule. Unless it is strict, what cannot be enforced is left out, at worst all but its type."""
    from llguidance import LLMatcher

    options = _OPTIONS | {"lenient": not is_strict}
    rule = f"%json {json.dumps(schema | {'x-guidance': options})}"
    if is_strict or not LLMatcher.validate_grammar(f"start: {rule}"):
        return rule
    return _json_rule({"type": "object"} if schema.get("type") == "object" else {}, is_strict=True)


def write_grammar(constraint: OutputConstraint, codec: PromptCodec, is_thinking: bool) -> str:
    """Return the constraint in llguidance's Lark syntax, in which a model may think before it replies.

    Raise ValueError for a schema that llguidance refuses.
    """
    from llguidance import LLMatcher

    added = {text: f"<[{token}]>" for token, text in codec.added_tokens.items()}

    def tag(text: str) -> str:
        return added.get(text) or json.dumps(text)

    def text_until(name: str, text: str) -> str:
        modifier = "" if text in added else "[lazy]"
        return f"{name}{modifier}: TEXT {tag(text)}"

    rules = ["TEXT: /(.|\\n)*/", "BLANKS: /\\n{1,2}/"]
    bodies = ["TEXT"] if constraint.allows_text else []
    if constraint.schema is not None:
        rules.append(f"value: {_json_rule(constraint.schema, constraint.is_strict)}")
        bodies.append("value")
    for number, tool in enumerate(constraint.tools):
        start = json.dumps(f'\n{{"name": {json.dumps(tool["name"])}, "arguments": ')
        rules.append(f'call_{number}: {start} arguments_{number} "}}\\n" {tag(CLOSE)}')
        arguments = _json_rule(tool.get("parameters") or {"const": {}}, bool(tool.get("strict")))
        rules.append(f"arguments_{number}: {arguments}")
    if constraint.tools:
        rules.append(text_until("lead", OPEN))
        rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(constraint.tools))))
        opening = "lead" if constraint.allows_text else tag(OPEN)
        more_calls = "" if constraint.has_one_call else f' ("\\n" {tag(OPEN)} call)*'
        bodies.append(f"{opening} call{more_calls}")

    if is_thinking:
        thinking = "thought BLANKS?"
    elif codec.thinks:
        thinking = f"({tag('<think>')} thought BLANKS?)?"
    else:
        thinking = ""
    start_rule = f"start: {thinking} ({' | '.join(bodies)})"
    text = "\n".join([start_rule, text_until("thought", "</think>"), *rules, FOR_LLGUIDANCE])
    if fault := LLMatcher.validate_grammar(text):
        reason = fault.splitlines()[0][:200]
        raise ValueError(f"its JSON schema cannot be enforced ({reason}). Simplify it, or drop strict")
    return text
