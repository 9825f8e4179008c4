"""Keep GRPO from training reasoning away: a reply with no working never counts above one that has some."""

import re

from grpokit.answers.format import AnswerFormat
from grpokit.answers.grader import takes_working
from grpokit.answers.phrases import count_words
from grpokit.data.problems import Problem
from grpokit.data.prompts import as_turns

MIN_WORDS = 4  # as in "2 + 3 = 5"
_ASKED = re.compile(r"(?i)step.by.step|\breason|<think>|\bthink (?:first|carefully|through)|show (?:your|the) work")
_STATEMENT = re.compile(r"(?i)(?:the )?(?:final |correct )?answer(?: is|:)")


def shows_working(reply: str, layout: AnswerFormat) -> bool:
    return count_words(_STATEMENT.sub("", layout.working(reply))) >= MIN_WORDS


def is_working_asked(problem: Problem, thinks: bool) -> bool:
    """Say whether the answer has to be worked out, and either the prompt asks for working or the model `thinks`."""
    if not takes_working(problem):
        return False
    return thinks or any(_ASKED.search(str(turn["content"])) for turn in as_turns(problem["prompt"]))
