"""Find the column whose text earns the rewards, and the column with the working that leads to it."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from grpokit.answers.format import AnswerFormat, boxed_contents
from grpokit.answers.gold import STATED, gold_answer
from grpokit.answers.grader import KIND, is_leniently_correct, takes_working
from grpokit.answers.kinds import WORKED_OUT, kind_of
from grpokit.answers.kinds.sets import members
from grpokit.answers.options import options_of
from grpokit.config.shared_config import SharedConfig
from grpokit.data.mixing import without_added
from grpokit.data.problems import Problem
from grpokit.data.prompts import tells_format
from grpokit.data.roles import columns_named_by_rewards
from grpokit.errors import InputError, suggest
from grpokit.rollout.groups import Rollout
from grpokit.sandbox.code_tests import TEST_COLUMNS
from grpokit.scoring.rewards import RewardError
from grpokit.scoring.scorer import Scorer
from grpokit.scoring.working import shows_working
from grpokit.scoring.written import scored_replies
from grpokit.types import Tokenizer

MAX_COLUMNS = 4  # that are tried at once, because a reward may be slow or paid for
ROWS_READ = 200  # to see whether a column leads to the answers
_GOLD = re.compile(r"(?i)answer|solution|gold|target|reference|expected|output|response|code|sql|query|label|truth")
_SOLUTIONS = ("data_answer", "solution", "reasoning", "rationale", "explanation")


@dataclass(frozen=True)
class Gold:
    """The column that holds each row's right answer, and the format in which a reply gives it."""

    column: str
    layout: AnswerFormat | None  # None where the reply is the bare text
    rewards: tuple[int, ...] = ()  # the indices of the rewards that tell a row's own reply from another's

    def text(self, problem: Problem) -> str:
        value = problem.get(self.column)
        if self.column == "answer" and (gold := gold_answer(value)):
            return ", ".join(members(gold)) if problem.get(KIND) == "set" else gold
        if value is None:
            return ""
        return value.strip() if isinstance(value, str) else json.dumps(value, default=str)

    def reply(self, problem: Problem, working: str = "") -> str:
        return self.layout.write(working, self.text(problem)) if self.layout else self.text(problem)

    def is_worked_out(self, rows: Sequence[Problem]) -> bool:
        """Say whether a good part of the answers take working: they are numbers, maths, choices or tested code."""

        def needs_working(row: Problem) -> bool:
            if any(map(row.get, TEST_COLUMNS)):
                return True
            return takes_working(row) if self.column == "answer" else kind_of(self.text(row)) in WORKED_OUT

        return fmean(map(needs_working, rows[:ROWS_READ])) >= 0.2

    def earned(self, rollout: Rollout, weights: Sequence[float] | None) -> float:
        """Return what a rollout earns for its answer, and not for its format."""
        values = (_weight(weights, index) * rollout.rewards[index] for index in self.rewards)
        return sum(value for value in values if not math.isnan(value))


def _weight(weights: Sequence[float] | None, index: int) -> float:
    return weights[index] if weights else 1.0


def _try_on_rewards(tokenizer: Tokenizer, scorer: Scorer, gold: Gold, rows: list[Problem]) -> tuple[float, Gold] | None:
    """Score a column's replies on their own rows and on other rows.

    Return their mean reward and `gold` with the rewards that prefer a row's own reply, or None if no reward does.
    """

    def with_other_text(row: Problem) -> Problem | None:
        return next((other for other in rows if gold.text(other) not in ("", gold.text(row))), None)

    pairs = [(row, with_other_text(row)) for row in rows]
    known = [(row, other) for row, other in pairs if other and gold.text(row)]
    if len(known) < 4:
        return None
    with suppress(RewardError):  # a reward need not understand every column
        replies = [[gold.reply(row), gold.reply(other)] for row, other in known]
        groups = scored_replies(tokenizer, scorer, [row for row, _ in known], replies)

        def tells_apart(index: int) -> bool:
            leads = (group.rollouts[0].rewards[index] - group.rollouts[1].rewards[index] for group in groups)
            gains = [_weight(scorer.weights, index) * lead for lead in leads if not math.isnan(lead)]
            return len(gains) >= 4 and min(gains) >= 0 and fmean(gain > 0 for gain in gains) >= 0.7

        indices = tuple(filter(tells_apart, range(len(scorer.rewards))))
        if indices:
            return fmean(group.rollouts[0].reward for group in groups), replace(gold, rewards=indices)
    return None


def _with_another_answer(rows: list[Problem], count: int) -> list[Problem]:
    """Return the first rows, and one whose answer differs from theirs, which the first of a skewed set may lack."""
    differing = [row for row in rows[count:] if row.get("answer") != rows[0].get("answer")]
    return [*rows[:count], *differing[:1]]


def find_gold(tokenizer: Tokenizer, scorer: Scorer, rows: list[Problem], config: SharedConfig) -> Gold | None:
    """Score likely columns with the run's rewards, and return the one that earns most.

    The columns that the rewards name are tried first.
    """
    layout = config.answer_format
    rows = _with_another_answer(rows, 16)
    names = dict.fromkeys(name for row in rows for name in without_added(row))
    columns = [name for name in names if name not in ("prompt", "question")]
    parameters = [name for reward in scorer.rewards for name in reward.parameters]
    named = columns_named_by_rewards(columns, config, parameters)
    likely = [name for name in columns if _GOLD.search(name) and name not in named]

    def priority(name: str) -> tuple[bool, bool, bool]:
        return name != "answer", name not in parameters, not _GOLD.search(name)

    forms: list[AnswerFormat | None] = [layout, None] if tells_format(rows[0]["prompt"], layout) else [None]
    for candidates in (named, likely):
        candidates = sorted(candidates, key=priority)[:MAX_COLUMNS]
        for form in forms:
            results = [_try_on_rewards(tokenizer, scorer, Gold(name, form), rows) for name in candidates]
            found = [result for result in results if result]
            if found:
                return max(found, key=lambda result: result[0])[1]
    return None


def working_in(problem: Problem, column: str) -> str:
    """Return a row's worked solution, without GSM8K's final answer and calculator notes."""
    text = problem.get(column)
    if not isinstance(text, str):
        return ""
    if "####" in text:
        text = text.rpartition("####")[0]
    return re.sub(r"<<[^<>]*>>", "", text).strip()


def _leads_to_answer(problem: Problem, column: str, layout: AnswerFormat) -> bool:
    """Say whether a field shows working that ends in the row's answer. A label must be stated, not just mentioned."""
    text = str(problem.get(column) or "")
    answer = problem.get("answer")
    if not shows_working(working_in(problem, column), layout):
        return False
    if "####" in text or boxed_contents(text) or STATED.search(text):
        return is_leniently_correct(f"The answer is {gold_answer(text)}", answer, row=problem)
    option = options_of(problem).get(str(answer), "")
    if not takes_working(problem):
        return False
    return is_leniently_correct(text, answer, row=problem) or bool(option and option in text)


def find_reasoning(rows: list[Problem], config: SharedConfig) -> str | None:
    """Return the column with the rows' working: the one that the config names, or one that leads to the answers."""
    columns = list(dict.fromkeys(name for row in rows[:ROWS_READ] for name in row))
    named = config.reasoning_column
    if named:
        column = f"data_{named}" if f"data_{named}" in columns else named
        if not any(working_in(row, column) for row in rows):
            raise InputError(f"reasoning_column: no training row has text in {named}.{suggest(named, columns)}")
        return column
    candidates = [name for name in columns if name.casefold() in _SOLUTIONS and name not in config.ignore_fields]
    for column in candidates:
        filled = [row for row in rows[:ROWS_READ] if working_in(row, column)]
        if filled and fmean(_leads_to_answer(row, column, config.answer_format) for row in filled) >= 0.7:
            return column
    return None
