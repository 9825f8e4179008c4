"""Write a JSON schema, or the calls of some tools, as a grammar that a reply can be held to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from grpokit.data.prompts import Message
from grpokit.data.tokens import PromptCodec
from grpokit.data.turns import CLOSE, OPEN

FOR_LLGUIDANCE = 'UNUSED: "::="'  # with this rule vLLM's xgrammar, which reads Lark otherwise, leaves a grammar alone
# With free whitespace, a weak model can write blanks until it is cut off.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


@dataclass(frozen=True)
class Form:
    """What a reply may be. Each field that is set adds one possibility."""

    schema: Message | None = None
    tools: Sequence[Message] = ()  # each has a `name`, and may have `parameters`
    has_one_call: bool = False
    allows_text: bool = False  # before the calls, or in their place


def write_grammar(form: Form, codec: PromptCodec, is_thinking: bool) -> str:
    """Return the form in llguidance's Lark. A model may think first. Raise ValueError for a schema that it refuses."""
    from llguidance import LLMatcher

    added = {text: f"<[{token}]>" for token, text in codec.added_tokens.items()}

    def tag(text: str) -> str:
        return added.get(text) or json.dumps(text)

    def text_until(name: str, text: str) -> str:
        return f"{name}{'' if text in added else '[lazy]'}: TEXT {tag(text)}"

    rules, bodies = ["TEXT: /(.|\\n)*/", "BLANKS: /\\n{1,2}/"], ["TEXT"] * form.allows_text
    if form.schema is not None:
        rules.append(f"value: %json {json.dumps(form.schema | _SPACING)}")
        bodies.append("value")
    for number, tool in enumerate(form.tools):
        start = json.dumps(f'\n{{"name": {json.dumps(tool["name"])}, "arguments": ')
        rules.append(f'call_{number}: {start} arguments_{number} "}}\\n" {tag(CLOSE)}')
        rules.append(f"arguments_{number}: %json {json.dumps((tool.get('parameters') or {'const': {}}) | _SPACING)}")
    if form.tools:
        rules += [text_until("lead", OPEN), "call: " + " | ".join(f"call_{n}" for n in range(len(form.tools)))]
        more = "" if form.has_one_call else f' ("\\n" {tag(OPEN)} call)*'
        bodies.append(f"{'lead' if form.allows_text else tag(OPEN)} call{more}")
    thinking = "thought BLANKS?" if is_thinking else f"({tag('<think>')} thought BLANKS?)?" if codec.thinks else ""
    text = "\n".join([f"start: {thinking} ({' | '.join(bodies)})", text_until("thought", "</think>"), *rules])
    text += f"\n{FOR_LLGUIDANCE}"
    if fault := LLMatcher.validate_grammar(text):
        raise ValueError(f"its JSON schema cannot be enforced ({fault.splitlines()[0][:200]}). Simplify the schema")
    return text
