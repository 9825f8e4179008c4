"""Choose the replies that a warm start learns from. Where an answer has to be worked out, each shows working."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from grpokit.answers.format import BOXED, AnswerFormat, with_think_tags
from grpokit.answers.grader import KIND
from grpokit.answers.kinds.label import spelling
from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.data.mixing import ADDED
from grpokit.data.problems import Problem
from grpokit.data.prompts import as_turns, mentions
from grpokit.models.libraries import captured_output
from grpokit.rollout.episodes import collect_with_progress
from grpokit.rollout.groups import Group, Rollout
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.scorer import Scorer, grade_groups
from grpokit.scoring.working import shows_working
from grpokit.scoring.written import scored_replies
from grpokit.training.stages.calculations import calculation, have_calculations
from grpokit.training.stages.gold_columns import Gold, find_gold, find_reasoning, working_in
from grpokit.types import Tokenizer
from grpokit.user_code import auto_rules

Sides = tuple[list[Problem], list[Problem]]  # the rows to train on, and the validation rows


class NoWarmStartError(Exception):
    """The decision to take no warm start. Its message gives the reason."""


@dataclass
class Replies:
    """The replies to learn, and those of the validation rows if the data has them, each with its row's index."""

    source: str
    taught: list[tuple[int, str]]
    validated: list[tuple[int, str]]
    takes_working: bool

    @property
    def description(self) -> str:
        first = textwrap.indent(self.taught[0][1][:600], "  | ", lambda _: True)
        return f"{len(self.taught):,} replies from {self.source}, such as:\n{first}"


def is_demanded(config: SharedConfig) -> bool:
    """Say whether the config asks for a warm start, so that going without one is an error."""
    return config.warm_start is True or bool(config.warm_start_steps or config.reasoning_column)


def in_format(text: str, answer: str, layout: AnswerFormat) -> str:
    """Rewrite a right reply in the format, with all of its reasoning."""
    thought, closed, rest = with_think_tags(text).rpartition("</think>")
    if closed and layout.reasoning_tag == "think":
        return layout.write(thought.replace("<think>", "").strip(), answer)
    working = re.sub(r"(?:\s*(?:####|The answer is:?) *\S+)+$", "", layout.working(rest))
    thinking = f"{thought}{closed}\n\n" if closed else ""
    return thinking + layout.write(working, answer)


class _Sampling:
    """A sampler of first rollouts for the training rows, which compares their rewards with the gold reply's."""

    def __init__(self, sampler: Sampler, scorer: Scorer, gold: Gold, config: SharedConfig) -> None:
        self._sampler, self._scorer, self._gold, self._config = sampler, scorer, gold, config

    def groups(self, rows: list[Problem], size: int) -> list[tuple[Group, list[bool]]]:
        """Return each row's group, and whether each rollout earns as much for its answer as the gold reply does."""
        gold, weights = self._gold, self._scorer.weights
        with captured_output(self._config.verbose):
            groups = collect_with_progress("Sampling", self._sampler, rows, size)
            groups = grade_groups(self._scorer.score(groups), self._config)
        gold_replies = [[gold.reply(row)] for row in rows]
        gold_groups = scored_replies(self._sampler.codec.tokenizer, self._scorer, rows, gold_replies)
        results = []
        for group, gold_group in zip(groups, gold_groups, strict=True):
            threshold = gold.earned(gold_group.rollouts[0], weights) - 1e-9
            results.append((group, [gold.earned(rollout, weights) >= threshold for rollout in group.rollouts]))
        return results

    def own_reply(self, group: Group, are_paid: list[bool]) -> str | None:
        """Return the group's first right reply that shows working, in a form that the rewards pay for."""
        layout = self._config.answer_format
        answer = self._gold.text(group.problem)
        for rollout, is_paid in zip(group.rollouts, are_paid, strict=True):
            if rollout.cut_off or not shows_working(rollout.text, layout):
                continue
            if is_paid and (rollout.formatted or not (self._gold.layout and self._gold.column == "answer")):
                return rollout.text
            if rollout.lenient_correct and self._gold.layout:
                return in_format(rollout.text, answer, layout)
            if rollout.lenient_correct and layout.answer_tag == BOXED and mentions(group.problem["prompt"], "\\boxed"):
                return f"{rollout.text.rstrip()}\n\\boxed{{{answer}}}"
        return None


def _thinks(rollouts: list[Rollout], layout: AnswerFormat) -> bool:
    """Say whether the model writes a thinking block of its own, which a row's short solution would replace."""
    texts = [with_think_tags(rollout.text) for rollout in rollouts]
    return fmean("<think>" in text and shows_working(text, layout) for text in texts) >= 0.5


def _from_data(
    source: str, gold: Gold, sides: Sides, working: Callable[[Problem], str] | None, config: SharedConfig
) -> Replies:
    """Write each row's gold reply. Leave out a row that lacks its `working`, or whose answer is none of the labels."""
    labels = set() if config.has_sets or gold.column != "answer" else set(map(spelling, config.label_names))

    def replies(rows: list[Problem]) -> list[tuple[int, str]]:
        written = []
        for index, row in enumerate(rows):
            text = gold.text(row)
            if not text or (labels and spelling(text) not in labels):
                continue
            steps = working(row) if working else ""
            if steps or not working:
                written.append((index, gold.reply(row, steps)))
        return written

    return Replies(source, replies(sides[0]), replies(sides[1]), gold.is_worked_out(sides[0]))


def from_rows(gold: Gold, sides: Sides, config: SharedConfig, takes_solutions: bool = True) -> Replies | None:
    """Return the rows' own replies: with their solutions, or alone where the answers take no working."""
    column = find_reasoning(sides[0], config) if gold.layout and takes_solutions else None
    if config.reasoning_column and not column:
        raise NoWarmStartError("reasoning_column is set, and the prompts ask for no reasoning block to put it in")
    source = f"the column {_name_in_file(sides[0][0], gold.column)}"
    if column:
        source += f", with the working in {_name_in_file(sides[0][0], column)}"
        return _from_data(source, gold, sides, partial(working_in, column=column), config)
    return None if gold.is_worked_out(sides[0]) else _from_data(source, gold, sides, None, config)


def from_calculations(gold: Gold, sides: Sides, config: SharedConfig) -> Replies | None:
    if not (gold.layout and gold.column == "answer" and have_calculations(sides[0])):
        return None
    return _from_data("calculations on each question's numbers that give its answer", gold, sides, calculation, config)


def _own_replies(
    sampling: _Sampling, rows: list[Problem], first: list[tuple[Group, list[bool]]], has_time: Callable[[], bool]
) -> Replies:
    """Go on sampling until there are enough right replies, or it has cost too much."""
    rules = auto_rules()
    tried = list(first)
    while True:
        own_replies = [sampling.own_reply(group, are_paid) for group, are_paid in tried]
        replies = [(index, reply) for index, reply in enumerate(own_replies) if reply]
        more = rows[len(tried) :][: rules.FIRST_GROUPS]
        if not (more and rules.should_sample_more(len(replies), len(tried)) and has_time()):
            break
        tried += sampling.groups(more, rules.FIRST_GROUP_SIZE)
    if len(replies) < rules.MIN_OWN_REPLIES:
        raise NoWarmStartError(
            f"the answers take working, and only {len(replies)} of {len(tried)} rows got a right reply with some. "
            "Bare answers would teach the model not to reason. Give the rows a reasoning_column, or add `examples`"
        )
    return Replies("its own right replies", replies, [], takes_working=True)


def gold_for_warm_start(tokenizer: Tokenizer, scorer: Scorer, rows: list[Problem], config: SharedConfig) -> Gold:
    if config.has_episodes:
        raise NoWarmStartError("it does not work with tools, an environment or an agent")
    if any(as_turns(row["prompt"])[-1]["role"] == "assistant" for row in rows):
        raise NoWarmStartError("the prompts begin the reply, and a gold answer may not follow on from that")
    gold = find_gold(tokenizer, scorer, rows, config)
    if not gold:
        raise NoWarmStartError("no column of the training rows holds a reply that the rewards pay for")
    return gold


def choose_replies(
    sampler: Sampler, scorer: Scorer, sides: Sides, config: SharedConfig, has_time: Callable[[], bool]
) -> Replies:
    """Return what the model should learn before GRPO, or raise NoWarmStartError. Every rank calls this."""
    rules = auto_rules()
    rows = sides[0]
    gold = gold_for_warm_start(sampler.codec.tokenizer, scorer, rows, config)
    if not (gold.is_worked_out(rows) or sampler.codec.thinks):
        replies = from_rows(gold, sides, config)
        if replies:
            return replies
    note("Sampling some first rollouts, to see whether the model needs a warm start...")
    sampling = _Sampling(sampler, scorer, gold, config)
    first = sampling.groups(rows[: rules.FIRST_GROUPS], rules.FIRST_GROUP_SIZE)
    right = [are_paid for _, are_paid in first]
    rollouts = [rollout for group, _ in first for rollout in group.rollouts]
    if not (is_demanded(config) or rules.needs_warm_start(right)):
        raise NoWarmStartError(f"{fmean(map(fmean, right)):.0%} of the first rollouts are right")
    keeps_thinking = _thinks(rollouts, config.answer_format) and not config.reasoning_column
    replies = from_rows(gold, sides, config, takes_solutions=not keeps_thinking)
    if not (replies or keeps_thinking):
        accuracy = fmean(rollout.lenient_correct for rollout in rollouts)
        if rules.prefers_calculations(accuracy):
            replies = from_calculations(gold, sides, config)
    return replies or _own_replies(sampling, rows, first, has_time)


def _name_in_file(row: Problem, column: str) -> str:
    """Return the name that a column has in the file, where the reader has renamed it."""
    if column not in ("answer", "data_answer"):
        return column
    added = [name for name in row.get(ADDED) or () if name not in ("data_answer", KIND)]
    return next((name for name in added if row[name] == row.get("data_answer")), "answer")
