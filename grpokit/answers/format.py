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
    text = reply if isinstance(reply, str) else "".join(part.get("text", "") for part in reply)
    return with_think_tags(text)


def boxed_contents(text: str) -> list[str]:
    """Return what each outermost, closed \\boxed{...} or \\fbox{...} holds. A box of one term needs no braces."""
    text = _BRACELESS_BOX.sub(r"\\boxed{\1}", text)
    contents = []
    start, depth = 0, 0
    for match in re.finditer(r"\\(?:boxed|fbox) ?\{|\\[{}]|[{}]", text):
        token = match.group()
        if depth == 0 and "box" in token:
            start = match.end()
            depth = 1
        elif depth and token not in ("\\{", "\\}"):
            depth += -1 if token == "}" else 1
            if depth == 0:
                contents.append(text[start : match.start()].strip())
    return contents


@dataclass(frozen=True)
class AnswerFormat:
    """The layout of a completion: a reasoning block, and then the answer.

    The answer has a tag of its own, or is in \\boxed{} where `answer_tag` is "boxed".
    """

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
        """Drop the <think> block, closed or not. Where answers are boxed, drop the reasoning block too."""
        text = with_think_tags(text)
        tags = ["think", self.reasoning_tag] if self.answer_tag == BOXED else ["think"]
        for tag in tags:
            text = text.rpartition(f"</{tag}>")[2].partition(f"<{tag}>")[0]
        return text

    def answers(self, text: str) -> list[str]:
        """Return every answer that is marked as one after the thinking. An answer tag need not be closed."""
        text = self.after_thinking(text)
        if self.answer_tag == BOXED:
            return boxed_contents(text)
        after_openings = text.split(f"<{self.answer_tag}>")[1:]
        if not after_openings:
            return []
        *earlier, last = (part.partition(f"</{self.answer_tag}>") for part in after_openings)
        # An unclosed tag with the end of the reasoning after it is only a mention of the tag.
        given = [answer for answer, closed, _ in earlier if closed or not re.search(r"</\w+>", answer)]
        return [answer.strip() for answer in [*given, last[0]]]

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
        """Return what a completion says before its answer, without the tags. With no marked answer, return it all."""
        text = with_think_tags(text)
        before, has_answer, _ = text.rpartition(self.answer_mark)
        any_tag = "|".join(map(re.escape, [*self.tags, "<think>", "</think>"]))
        return re.sub(any_tag, "", before if has_answer else text).strip()
