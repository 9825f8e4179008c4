"""Constrain a reply to a grammar. llguidance says which tokens may come next."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpokit.types import Tokenizer


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's Lark syntax, with the tokenizer whose tokens it constrains."""

    text: str
    tokenizer: Tokenizer

    def ending_in(self, end_tokens: Sequence[int]) -> str:
        """Return the text for an engine that knows only the tokenizer's end token, and would forbid the others."""
        others = " | ".join(f"<[{token}]>" for token in end_tokens if token != self.tokenizer.eos_token_id)
        if not others:
            return self.text
        rules = self.text.replace("start:", "reply:", 1)
        return f"start: reply ({others})?\n{rules}"


@lru_cache(4)
def _vocabulary(tokenizer: Tokenizer, width: int, end_tokens: tuple[int, ...]) -> Any:
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer, max(width, len(tokenizer)), list(end_tokens) or None)


class GrammarMatcher:
    """The state that each row of one batch has reached in a grammar."""

    def __init__(self, grammar: Grammar, end_tokens: tuple[int, ...]) -> None:
        self._grammar = grammar
        self._end_tokens = end_tokens
        self._matchers: dict[tuple[int, ...], Any] = {}  # by the tokens that each has read

    def forbidden(self, written: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
        """Return a mask, shaped as `logits`, of the tokens that cannot follow what each row has written."""
        from llguidance import LLMatcher

        width = logits.shape[1]
        rows = [tuple(ids) for ids in written]
        earlier = self._matchers
        vocabulary = _vocabulary(self._grammar.tokenizer, width, self._end_tokens)
        self._matchers = {(): earlier.get(()) or LLMatcher(vocabulary, self._grammar.text, log_level=0)}
        for ids in set(rows):
            # Go on from the previous step's matcher if there is one, and otherwise from the start.
            known = ids[:-1] if ids[:-1] in earlier else ()
            matcher = (earlier[known] if known else self._matchers[()]).deep_copy()
            self._matchers[ids] = matcher
            matcher.consume_tokens(list(ids[len(known) :]))  # past the grammar's end, it allows only an end token
        masks = {ids: np.frombuffer(self._matchers[ids].compute_logit_bias(), np.uint8)[:width] for ids in set(rows)}
        return torch.from_numpy(np.stack([masks[ids] for ids in rows]) == 0).to(logits.device)
