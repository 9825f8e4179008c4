"""The layout that a completion is asked for, and where its answer lies.

Everything here takes time linear in the text, whatever a model writes.
"""

import re
from dataclasses import dataclass
from typing import Any

BOXED = "boxed"
_BRACELESS_BOX = re.compile(r"\\boxed(?: +|(?=\d))(-?\d+(?:[.,/]\d+)*|\\?[a-zA-Z]+(?:\{[^{}]*\}){0,2})")

# gpt-oss and Gemma 4 think in a channel of their own.
_CHANNELS = {
    r"(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final ?(?:<\|constrain\|>\w*)?<\|message\|>": "</think>",
    r"<channel\|>": "</think>",
    r"<\|channel\|>analysis<\|message\|>|<\|channel>(?:thought)?": "<think>",
    r"<\|return\|>": "",
}


def with_think_tags(text: str) -> str:
    """Write a model's thinking channel as a <think> block."""
    if "<|channel" not in text and "<channel|>" not in text:
        return text
    for pattern, tag in _CHANNELS.items():
        text = re.sub(pattern, tag, text)
    return text.removeprefix("</think>")  # a final channel may come with no thinking before it


def completion_text(completion: Any) -> str:
    """Return the text of a completion, which is a string or a list of messages."""
    if isinstance(completion, str):
        return with_think_tags(completion)
    replies = [
        message.get("content") or "" for message in completion if message.get("role", "assistant") == "assistant"
    ]
    reply = replies[-1] if replies else ""
    return with_think_tags(reply if isinstance(reply, str) else "".join(part.get("text", "") for part in reply))


def boxed_contents(text: str) -> list[str]:
    """Return what each outermost, closed \\boxed{...} or \\fbox{...} holds. A box of one term needs no braces."""
    text, contents = _BRACELESS_BOX.sub(r"\\boxed{\1}", text), []
    start, depth = 0, 0
    for match in re.finditer(r"\\(?:boxed|fbox) ?\{|\\[{}]|[{}]", text):
        mark = match.group()
        if depth == 0 and "box" in mark:
            start, depth = match.end(), 1
        elif depth and mark not in ("\\{", "\\}"):
            depth += -1 if mark == "}" else 1
            if depth == 0:
                contents.append(text[start : match.start()].strip())
    return contents


@dataclass(frozen=True)
class AnswerFormat:
    """A reasoning block, then the answer: in a tag of its own, or in \\boxed{} where `answer_tag` is "boxed"."""

    reasoning_tag: str = "reasoning"
    answer_tag: str = "answer"

    @property
    def tags(self) -> list[str]:
        """The tags of a well-formed completion, in order."""
        names = [self.reasoning_tag] if self.answer_tag == BOXED else [self.reasoning_tag, self.answer_tag]
        return [tag for name in names for tag in (f"<{name}>", f"</{name}>")]

    @property
    def instruction(self) -> str:
        return "Respond in the following format:\n" + self.write("...", "...")

    @property
    def answer_mark(self) -> str:
        """The text that opens an answer."""
        return "\\boxed" if self.answer_tag == BOXED else f"<{self.answer_tag}>"

    def write(self, reasoning: str, answer: str) -> str:
        """Lay out a well-formed completion."""
        tag = self.answer_tag
        ending = f"\\boxed{{{answer}}}" if tag == BOXED else f"<{tag}>\n{answer}\n</{tag}>"
        return f"<{self.reasoning_tag}>\n{reasoning}\n</{self.reasoning_tag}>\n{ending}"

    def after_thinking(self, text: str) -> str:
        """Drop the thinking, closed or not. Reasoning in another tag counts as that only where answers are boxed."""
        text = with_think_tags(text)
        for tag in ("think", self.reasoning_tag) if self.answer_tag == BOXED else ("think",):
            text = text.rpartition(f"</{tag}>")[2].partition(f"<{tag}>")[0]
        return text

    def answers(self, text: str) -> list[str]:
        """Return every answer that is marked as one after the thinking. An answer tag need not be closed."""
        text = self.after_thinking(text)
        if self.answer_tag == BOXED:
            return boxed_contents(text)
        *earlier, last = (part.partition(f"</{self.answer_tag}>") for part in text.split(f"<{self.answer_tag}>"))
        # An unclosed tag with the end of the reasoning after it is only a mention of the tag.
        given = [answer for answer, closed, _ in earlier[1:] if closed or not re.search(r"</\w+>", answer)]
        return [answer.strip() for answer in [*given, last[0]]] if earlier else []

    def sole_answer(self, text: str) -> str | None:
        """Return the marked answer, or else all that follows the thinking. Marked answers that differ give None."""
        first, *others = set(self.answers(text)) or {self.after_thinking(text).strip()}
        return None if others else first

    def matches(self, text: str) -> bool:
        """Say whether a reasoning block is followed by an answer, with any white space and any number of lines."""
        after_opening = with_think_tags(text).partition(f"<{self.reasoning_tag}>")[2]
        if self.answer_tag == BOXED:
            return bool(boxed_contents(after_opening.partition(f"</{self.reasoning_tag}>")[2]))
        joint = re.search(rf"</{self.reasoning_tag}>\s*<{self.answer_tag}>", after_opening)
        return joint is not None and f"</{self.answer_tag}>" in after_opening[joint.end() :]

    def working(self, text: str) -> str:
        """Return all that a completion says before its answer, without our tags. With no answer marked, that is all."""
        text = with_think_tags(text)
        before, mark, _ = text.rpartition(self.answer_mark)
        return re.sub(
            "|".join(map(re.escape, [*self.tags, "<think>", "</think>"])), "", before if mark else text
        ).strip()
