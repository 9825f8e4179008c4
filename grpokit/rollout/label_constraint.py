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
        known = set(map(spelling, self.names))
        text = self.layout.after_thinking(reply).strip()
        marked_answers = self.layout.answers(reply)
        answers = marked_answers or [text]
        parts = [part for answer in answers for part in (members(answer) if self.takes_several else [answer])]
        if parts and all(spelling(part) in known for part in parts):
            return True
        if self.takes_several or marked_answers:
            return False
        # A sentence that names exactly one label also counts.
        named = named_in(text, self.names)
        if len(named) != 1:
            return False
        is_sentence = count_words(text) > count_words(named[0]) + 1
        return is_sentence and "_" not in text.replace(named[0], "")

    def opening(self, reply: str, uses_format: bool) -> tuple[str, str]:
        """Return the part of a reply that stays, up to where its label begins, and the text that follows the label."""
        thought, closing_tag, rest = reply.rpartition("</think>")
        if "<think>" in rest:  # the thinking was cut off
            kept = f"{reply}\n</think>\n\n"
            rest = ""
        elif closing_tag:
            kept = f"{thought}</think>\n\n"
        else:
            kept = ""
        if not uses_format:
            return kept, ""
        # Write a reply with a placeholder as its answer, to find the text on either side of an answer.
        template = self.layout.write("", "\0")
        before, after = template.partition(f"</{self.layout.reasoning_tag}>\n")[2].split("\0")
        working = rest.partition(self.layout.answer_mark)[0].strip()
        if working:
            kept += f"{working}\n"
        return kept + before, after

    def grammar(self, closing: str) -> str:
        """Return a grammar, in llguidance's Lark, of the labels and what follows them."""
        more = ' (", " LABEL)*' if self.takes_several else ""
        names = " | ".join(json.dumps(name, ensure_ascii=False) for name in self.names)
        return f"start: LABEL{more} {json.dumps(closing) if closing else ''}\nLABEL: {names}\n{FOR_LLGUIDANCE}"
