"""Hold a reply to a JSON schema, or to the calls of some tools. llguidance says which tokens may come next."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpokit.data.prompts import Message
from grpokit.data.tokens import PromptCodec
from grpokit.data.turns import CLOSE, OPEN
from grpokit.types import Tokenizer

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
    text += '\nUNUSED: "::="'  # so that vLLM's xgrammar, which reads Lark otherwise, leaves it to llguidance
    if fault := LLMatcher.validate_grammar(text):
        raise ValueError(f"its JSON schema cannot be enforced ({fault.splitlines()[0][:200]}). Simplify the schema")
    return text


@dataclass(frozen=True)
class Grammar:
    text: str
    tokenizer: Tokenizer


@lru_cache(4)
def _vocabulary(tokenizer: Tokenizer, width: int, end_tokens: tuple[int, ...]) -> Any:
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer, max(width, len(tokenizer)), list(end_tokens))


class Guide:
    """Follows the rows of one batch through a grammar."""

    def __init__(self, grammar: Grammar, end_tokens: tuple[int, ...]) -> None:
        self._grammar, self._end_tokens = grammar, end_tokens
        self._matchers: dict[tuple[int, ...], Any] = {}  # by the tokens that each has read

    def forbidden(self, written: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
        """Return a mask, shaped as `logits`, of the tokens that cannot follow what each row has written."""
        from llguidance import LLMatcher

        width, rows, earlier = logits.shape[1], list(map(tuple, written)), self._matchers
        vocabulary = _vocabulary(self._grammar.tokenizer, width, self._end_tokens)
        self._matchers = {(): earlier.get(()) or LLMatcher(vocabulary, self._grammar.text, log_level=0)}
        for ids in set(rows):
            known = ids[:-1] if ids[:-1] in earlier else ()
            self._matchers[ids] = matcher = (earlier[known] if known else self._matchers[()]).deep_copy()
            matcher.consume_tokens(list(ids[len(known) :]))  # past its end, it allows only an end token
        masks = {ids: np.frombuffer(self._matchers[ids].compute_logit_bias(), np.uint8)[:width] for ids in set(rows)}
        return torch.from_numpy(np.stack([masks[ids] for ids in rows]) == 0).to(logits.device)
