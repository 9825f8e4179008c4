"""Write a JSON schema, or the calls of some tools, as a grammar that a reply can be held to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from grpokit.data.prompts import Message
from grpokit.data.turns import CLOSE, OPEN
from grpokit.tokens.chat_template import PromptCodec

FOR_LLGUIDANCE = 'UNUSED: "::="'  # with this rule vLLM's xgrammar, which reads Lark otherwise, leaves a grammar alone
# With free whitespace, a weak model can write blanks until it is cut off.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


@dataclass(frozen=True)
class OutputConstraint:
    """What a reply may be. Each field that is set adds one possibility."""

    schema: Message | None = None
    tools: Sequence[Message] = ()  # each has a `name`, and may have `parameters`
    has_one_call: bool = False
    allows_text: bool = False  # before the calls, or in their place
    is_strict: bool = False  # whether the schema must be enforced whole; a tool says that in its own `strict`


def _json_rule(schema: Message, is_strict: bool) -> str:
    """Write a schema as a rule. Unless it is strict, what cannot be enforced is left out, at worst all but its type."""
    from llguidance import LLMatcher

    rule = f"%json {json.dumps(schema | {'x-guidance': _OPTIONS | {'lenient': not is_strict}})}"
    if is_strict or not LLMatcher.validate_grammar(f"start: {rule}"):
        return rule
    return _json_rule({"type": "object"} if schema.get("type") == "object" else {}, is_strict=True)


def write_grammar(form: OutputConstraint, codec: PromptCodec, is_thinking: bool) -> str:
    """Return the form in llguidance's Lark. A model may think first. Raise ValueError for a schema that it refuses."""
    from llguidance import LLMatcher

    added = {text: f"<[{token}]>" for token, text in codec.added_tokens.items()}

    def tag(text: str) -> str:
        return added.get(text) or json.dumps(text)

    def text_until(name: str, text: str) -> str:
        return f"{name}{'' if text in added else '[lazy]'}: TEXT {tag(text)}"

    rules, bodies = ["TEXT: /(.|\\n)*/", "BLANKS: /\\n{1,2}/"], ["TEXT"] * form.allows_text
    if form.schema is not None:
        rules.append(f"value: {_json_rule(form.schema, form.is_strict)}")
        bodies.append("value")
    for number, tool in enumerate(form.tools):
        start = json.dumps(f'\n{{"name": {json.dumps(tool["name"])}, "arguments": ')
        rules.append(f'call_{number}: {start} arguments_{number} "}}\\n" {tag(CLOSE)}')
        arguments = _json_rule(tool.get("parameters") or {"const": {}}, bool(tool.get("strict")))
        rules.append(f"arguments_{number}: {arguments}")
    if form.tools:
        rules += [text_until("lead", OPEN), "call: " + " | ".join(f"call_{n}" for n in range(len(form.tools)))]
        more = "" if form.has_one_call else f' ("\\n" {tag(OPEN)} call)*'
        bodies.append(f"{'lead' if form.allows_text else tag(OPEN)} call{more}")
    thinking = "thought BLANKS?" if is_thinking else f"({tag('<think>')} thought BLANKS?)?" if codec.thinks else ""
    text = "\n".join([f"start: {thinking} ({' | '.join(bodies)})", text_until("thought", "</think>"), *rules])
    text += f"\n{FOR_LLGUIDANCE}"
    if fault := LLMatcher.validate_grammar(text):
        raise ValueError(
            f"its JSON schema cannot be enforced ({fault.splitlines()[0][:200]}). Simplify it, or drop strict"
        )
    return text
