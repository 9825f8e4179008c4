"""Find the solution in a completion, among its drafts, its examples of use and its output."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from grpokit.answers.format import AnswerFormat
from grpokit.sandbox.code_tests import tests_of

MAX_BLOCKS = 64  # only this many of a completion's last code blocks are considered
_FENCE = re.compile(r"(?m)^([ \t]*)```+[ \t]*([\w+-]*).*\n?|```([\w+]*)[ \t]*$\n?")
_DEFINED = re.compile(r"(?m)^[ \t]*(?:async +)?(?:def|class) +(\w+)|^(\w+) *=(?!=)")
_IMPORTED = re.compile(r"(?m)^(?:import|from) .*")
_READS = re.compile(r"\binput\b|\bstdin\b|\bopen\(0")
_WRITES = re.compile(r"\bprint\b|\bstdout\b")


def _blocks(text: str) -> list[str]:
    """Return the fenced blocks that may be Python, closed or not, without the indent of their fence."""
    fences = list(_FENCE.finditer(text))
    blocks = []
    for opening, closing in zip(fences[::2], [*fences[1::2], None], strict=False):
        language = opening[2] or opening[3] or ""
        if re.fullmatch(r"(?i)(py(thon)?3?)?", language):
            indent = opening[1] or ""
            end = closing.start() if closing else None
            lines = text[opening.end() : end].splitlines(keepends=True)
            blocks.append("".join(line.removeprefix(indent) for line in lines))
    return blocks[-MAX_BLOCKS:]


def _defined(block: str) -> set[str]:
    return {function or variable for function, variable in _DEFINED.findall(block)}


def _borrowed(block: str, earlier: str) -> set[str]:
    """Return the functions and classes of an earlier block that this one calls and does not define."""
    called = set(re.findall(r"(?<![\w.])(\w+)\(", block))
    return (called - _defined(block)) & _defined(earlier)


def _is_solution(block: str, earlier: list[str], names: Sequence[str]) -> bool:
    if names:
        return bool(_defined(block) & set(names))
    is_example = any(_READS.search(other) or _borrowed(block, other) for other in earlier)
    return bool(_READS.search(block) or (_WRITES.search(block) and not is_example))


def code_in(text: str, names: Sequence[str] = (), answer_tag: str = "answer") -> str:
    """Return the last block that defines one of `names`, or without names the last that is a whole program.

    Earlier blocks that it depends on come before it. With no such block it is the last one, or else the whole text.
    """
    _, is_tagged, tagged = text.rpartition(f"<{answer_tag}>")
    tagged = tagged.partition(f"</{answer_tag}>")[0] if is_tagged else ""
    blocks = _blocks(re.sub(rf"</?{answer_tag}>", "\n", text))
    if tagged.strip() and "```" not in tagged:  # code in the answer tag needs no fence
        blocks.append(tagged)
    indices = [index for index, block in enumerate(blocks) if _is_solution(block, blocks[:index], names)]
    if not indices:
        return blocks[-1] if blocks else text
    code = blocks[indices[-1]]
    if code is tagged and "\n" not in code[:2]:  # it starts on the line of the tag
        code = code.lstrip(" ")
    for earlier in reversed(blocks[: indices[-1]]):
        is_needed = _borrowed(code, earlier) or (_defined(earlier) & set(names)) - _defined(code)
        is_only_imports = earlier.strip() and not _IMPORTED.sub("", earlier).strip()
        if is_needed or is_only_imports:
            code = f"{earlier}\n{code}"
    return code


def find_solution(text: str, row: Mapping[str, Any], layout: AnswerFormat) -> str:
    """Return the code that a completion gives, after its thinking, as its solution to a row's problem."""
    tests = tests_of(row)
    return code_in(layout.after_thinking(text), tests.names if tests else (), layout.answer_tag)
