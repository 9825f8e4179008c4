"""Hold a reply to the labels that exist.

The model first replies freely, so it may reason, or name its label in a sentence. Only where that gives no label that
exists does it choose again, from where its answer began, under a grammar of the labels.
"""

import json
from dataclasses import dataclass

from grpokit.answers.format import AnswerFormat
from grpokit.answers.kinds.label import named_in, spelling
from grpokit.answers.kinds.sets import members
from grpokit.answers.phrases import count_words
from grpokit.engines.output_constraints import FOR_LLGUIDANCE


@dataclass(frozen=True)
class LabelSet:
    """The labels of a task, and the format in which a reply gives one of them, or several."""

    names: tuple[str, ...]
    layout: AnswerFormat
    takes_several: bool = False

    def is_given_in(self, reply: str) -> bool:
        """Say whether a reply's answer consists of labels that exist."""
        known, said = set(map(spelling, self.names)), self.layout.after_thinking(reply).strip()
        answers = self.layout.answers(reply) or [said]
        parts = [part for answer in answers for part in (members(answer) if self.takes_several else [answer])]
        if parts and all(spelling(part) in known for part in parts):
            return True
        named = [] if self.takes_several or self.layout.answers(reply) else named_in(said, self.names)
        return (
            len(named) == 1 and count_words(said) > count_words(named[0]) + 1 and "_" not in said.replace(named[0], "")
        )

    def opening(self, reply: str, uses_format: bool) -> tuple[str, str]:
        """Return the part of a reply that stays, up to where its label begins, and the text that follows the label."""
        thought, closed, rest = reply.rpartition("</think>")
        if "<think>" in rest:  # it was cut off
            thought, closed, rest = f"{reply}\n", "</think>", ""
        kept = thought + closed + "\n\n" * bool(closed)
        if not uses_format:
            return kept, ""
        before, after = self.layout.write("", "\0").partition(f"</{self.layout.reasoning_tag}>\n")[2].split("\0")
        working = rest.partition(self.layout.answer_mark)[0].strip()
        return f"{kept}{working}\n{before}" if working else kept + before, after

    def grammar(self, closing: str) -> str:
        """Return a grammar, in llguidance's Lark, of the labels and what follows them."""
        more = ' (", " LABEL)*' if self.takes_several else ""
        names = " | ".join(json.dumps(name, ensure_ascii=False) for name in self.names)
        return f"start: LABEL{more} {json.dumps(closing) if closing else ''}\nLABEL: {names}\n{FOR_LLGUIDANCE}"
