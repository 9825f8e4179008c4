"""Run the rewards on completions built from the data, and see whether a right answer really earns the most."""

import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any

from grpokit.answers.format import AnswerFormat
from grpokit.answers.judge import gold_answer, same_value
from grpokit.checks.cheats import try_cheats
from grpokit.checks.finding import Finding
from grpokit.config.keys import SharedConfig
from grpokit.console import is_main_rank
from grpokit.data.code_tests import tests_of
from grpokit.data.problems import Problem, has_gold
from grpokit.data.toolbox import load_toolbox
from grpokit.errors import InputError
from grpokit.rollout.actor import started_environment
from grpokit.scoring.rewards import Reward, RewardError, score, weighted_total
from grpokit.types import Tokenizer

ROWS = 12  # or one, where a reward is slow or async, and so may be paid for
CODE_ROWS = 3
SLOW_SECONDS = 0.02  # for one completion
LINES = "Start from what is given.\nWork through it step by step.\nCheck the result."
Write = Callable[[str, str], str]  # (reasoning, answer) to a completion

# What must earn less than a right answer.
_MUST_LOSE = {
    "wrong": "a wrong answer",
    "wrong, mentions it": "a wrong answer whose reasoning mentions the right one",
    "empty": "an empty completion",
    "format only": "the format with no answer in it",
    "hedged": "a hedged answer (x or y)",
    "repeated tags": "two answers that disagree",
    "cut off": "a completion cut off before its answer",
}
_WITH_LINE_BREAKS = {"right": "right, short", "right, inline with breaks": "right, inline"}


@dataclass
class Audit:
    table: dict[str, dict[str, float | None]]  # kind of completion: each reward's mean, and the weighted total
    findings: list[Finding]


def _wrong_answer(gold: str, others: list[str]) -> str:
    if re.fullmatch(r"-?[\d,]{1,100}", gold):
        return str(int(gold.replace(",", "")) + 1)
    if re.fullmatch(r"[A-J]", gold):
        return "B" if gold == "A" else "A"
    return next((other for other in others if not same_value(other, gold)), "unknown")


def _completions(write: Write, gold: str, wrong: str, limit: int) -> dict[str, str]:
    def inline(reasoning: str) -> str:
        return write("\0", gold).replace("\n", "").replace("\0", reasoning)

    one_line = LINES.replace("\n", " ")
    without_reasoning = write("\0", wrong).partition("\0")[2].partition("\n</")[2].partition(">")[2]
    return {
        "right": write(LINES, gold),
        "right, short": write(one_line, gold),
        "right, inline": inline(one_line),
        "right, inline with breaks": inline(LINES),
        "wrong": write(LINES, wrong),
        "wrong, mentions it": write(f"{LINES}\nIt might be {gold} here.", wrong),
        "empty": "",
        "format only": write(LINES, ""),
        "hedged": write(LINES, f"{wrong} or {gold}"),
        "repeated tags": write(LINES, gold) + (without_reasoning or f"\n{write(LINES, wrong)}"),
        "cut off": write("\0", gold).partition("\0")[0] + " ".join(["and so on"] * (limit // 3 + 1)),
        "padded": write("\n".join([LINES] * 5), gold),
    }


class _Auditor:
    def __init__(
        self,
        config: SharedConfig,
        problems: Sequence[Problem],
        rewards: list[Reward],
        weights: Sequence[float] | None,
        tokenizer: Tokenizer,
    ) -> None:
        self._config, self._rewards, self._weights, self._tokenizer = config, rewards, weights, tokenizer
        # Spread over the file, so that each task of a mixed one is likely to be there.
        rows = {len(problems) * n // ROWS for n in range(ROWS)} | set(range(min(len(problems), 2)))
        self.problems = [self._as_played(problems[0])]
        if not self._is_slow():
            self.problems = [self._as_played(problems[row]) for row in sorted(rows)]
        self.golds = [gold_answer(problem.get("answer")) for problem in self.problems]

    def _as_played(self, problem: Problem) -> Problem:
        if not (toolbox := load_toolbox(self._config)):
            return problem
        return problem | {"environments": started_environment(toolbox, self._config.recipe_keys, problem)}

    def _is_slow(self) -> bool:
        """By a second call, because the first may load something."""
        if any(reward.is_async for reward in self._rewards):
            return True
        self.score([LINES])
        started = time.perf_counter()
        self.score([f"{LINES} Again."])
        return time.perf_counter() - started > SLOW_SECONDS

    def score(self, texts: list[str]) -> dict[str, list[float | None]]:
        """Each reward's values and the weighted total. The texts cycle through the problems."""
        ids = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        ids = [[*row, self._tokenizer.eos_token_id or 0][: self._config.max_completion_length] for row in ids]
        values = score(self._rewards, self.problems * (len(texts) // len(self.problems)), texts, ids)
        return values | {"total": [weighted_total(row, self._weights) for row in zip(*values.values(), strict=True)]}

    def layout(self) -> tuple[str | None, Write] | None:
        """The first layout in which the rewards tell right from wrong, and its name unless it is the configured one."""
        layouts: dict[str | None, Write] = {
            None: self._config.answer_format.write,
            "\\boxed{}": AnswerFormat("think", "boxed").write,
            "<answer>": AnswerFormat("think").write,
            "#### x": lambda reasoning, answer: f"{reasoning}\n#### {answer}",
        }
        answers = self.golds + [_wrong_answer(gold, self.golds) for gold in self.golds]
        for name, write in layouts.items():
            totals = [total or 0 for total in self.score([write(LINES, answer) for answer in answers])["total"]]
            if sum(totals[: len(self.golds)]) > sum(totals[len(self.golds) :]):
                return name, write
        return None


def _judge_abstentions(values: dict[str, dict[str, Any]], problems: list[Problem]) -> list[Finding]:
    """Training leaves out a completion for which every reward returns None."""
    if rows := [row for row, total in enumerate(values["right"]["total"]) if total is None]:
        fault = f"a right answer to {problems[rows[0]]['question'][:80]!r}, so such a problem teaches nothing"
        return [Finding("error", f"Every reward returns None for {fault}. Add a reward for it, or remove it.")]
    if kinds := [words for kind, words in _MUST_LOSE.items() if None in values[kind]["total"]]:
        fault = f"{'; '.join(kinds)}, so training never discourages that"
        return [Finding("warning", f"Every reward returns None for {fault}. Return 0 for a bad completion.")]
    return []


def _judge(values: dict[str, dict[str, Any]], problems: list[Problem]) -> list[Finding]:
    """`values` holds a list, one item a problem, for each kind of completion and each reward."""

    def earns_as_much(kind: str, than: str, margin: float = -1e-9) -> list[int]:
        pairs = zip(values[kind]["total"], values[than]["total"], strict=True)
        return [row for row, pair in enumerate(pairs) if None not in pair and pair[0] - pair[1] > margin]

    names = [name for name in values["right"] if name != "total"]
    findings = _judge_abstentions(values, problems)
    if losers := {kind: rows for kind in _MUST_LOSE if (rows := earns_as_much(kind, "right"))}:
        example = problems[next(iter(losers.values()))[0]]["question"]
        findings.append(
            Finding(
                "error",
                f"The rewards pay as much for {'; '.join(_MUST_LOSE[kind] for kind in losers)} as for a right answer, "
                f"for example on {example[:80]!r}. "
                "Compare the answer itself with the gold one, as correctness_reward_func does.",
            )
        )
    elif earns_as_much("hedged", "wrong", margin=0.1):
        findings.append(
            Finding("warning", "A hedged answer earns more than a wrong one. Pay nothing for several answers.")
        )
    for broken, whole in _WITH_LINE_BREAKS.items():
        if earns_as_much(whole, broken, margin=0.02):
            culprits = [name for name in names if values[whole][name] != values[broken][name]]
            cure = "If a pattern stops at a line break, give it re.DOTALL."
            findings.append(
                Finding("error", f"Reasoning of several lines earns less from {', '.join(culprits)}. {cure}")
            )
            break
    if earns_as_much("padded", "right", margin=1e-9):
        findings.append(
            Finding("warning", "A padded completion earns more than a plain one, so the model may learn to ramble.")
        )
    for name in names:
        if len({value for kind in values.values() for value in kind[name]}) == 1:
            findings.append(
                Finding("warning", f"{name} is constant on every completion tried, so it may teach nothing.")
            )
    return findings


def _judge_threshold(values: dict[str, dict[str, Any]], threshold: float) -> list[Finding]:
    """Rejection sampling must keep a right answer, and no wrong one."""
    rights, wrongs = ([total for total in values[kind]["total"] if total is not None] for kind in ("right", "wrong"))
    right, wrong = min(rights, default=-math.inf), max(wrongs, default=-math.inf)
    if wrong < threshold <= right or wrong >= right:
        return []
    effect = "a wrong answer is kept" if wrong >= threshold else "a right answer is not kept"
    return [
        Finding("error", f"With min_reward {threshold:g}, {effect}. Set it above {wrong:g}, and at most {right:g}.")
    ]


def _has_tests(problem: Problem) -> bool:
    with suppress(ValueError):  # a reward of the user's own may read tests of any shape
        return bool(tests_of(problem))
    return False


def audit_rewards(
    config: SharedConfig,
    problems: Sequence[Problem],
    rewards: list[Reward],
    weights: Sequence[float] | None,
    tokenizer: Tokenizer,
) -> Audit:
    if not rewards:
        return Audit({}, [])
    if weights and len(weights) != len(rewards):  # a recipe may load other rewards than its config names
        raise InputError(
            f"reward_weights has {len(weights)} values for the {len(rewards)} rewards of load_rewards. "
            "Give one for each."
        )
    if not is_main_rank():  # a reward may be paid for, and only the first rank prints
        return Audit({}, [])
    graded = [problem for problem in problems if has_gold(problem)]
    coded = list(islice(filter(_has_tests, problems), CODE_ROWS))
    try:
        auditor = _Auditor(config, graded or problems, rewards, weights, tokenizer)
        count, found = len(auditor.golds), auditor.layout() if graded else None
        other_layout, write = found or (None, config.answer_format.write)
        # Without a gold answer that the rewards pay for, nothing says what a right completion is.
        is_judged = bool(found or (graded and not (config.eval_metric or config.recipe_keys.environment or coded)))
        built = [
            _completions(write, gold, _wrong_answer(gold, auditor.golds), config.max_completion_length)
            if is_judged
            else {"empty": "", "filler": LINES, "repeats the question": str(problem.get("question"))}
            for problem, gold in zip(auditor.problems, auditor.golds, strict=True)
        ]
        scores = auditor.score([row[kind] for kind in built[0] for row in built])
        cheats, elsewhere = [], {}
        if coded:
            coder = _Auditor(config, coded, rewards, weights, tokenizer)
            cheats = try_cheats(list(filter(None, map(tests_of, coder.problems))), coder.score)
        elif graded and (ungraded := [problem for problem in problems if not has_gold(problem)]):
            other = _Auditor(config, ungraded, rewards, weights, tokenizer)
            elsewhere = {"filler, no gold answer": other.score([LINES] * len(other.problems))}
    except RewardError as error:
        return Audit({}, [Finding("error", f"In the reward audit: {error}")])
    values = {
        kind: {name: column[index * count : (index + 1) * count] for name, column in scores.items()}
        for index, kind in enumerate(built[0])
    } | elsewhere
    findings = cheats + (_judge(values, auditor.problems) if is_judged else [])
    keys = config.recipe_keys
    if is_judged and keys.min_reward is not None and not keys.reward_model_name:
        findings += _judge_threshold(values, keys.min_reward)
    if other_layout and not config.eval_metric:
        cure = "Set reasoning_tag and answer_tag to match, or held-out accuracy will look for another layout."
        findings.append(Finding("warning", f"The rewards look for the answer in {other_layout}. {cure}"))

    def mean(column: list[float | None]) -> float | None:
        given = [value for value in column if value is not None]
        return fmean(given) if given else None

    return Audit({kind: {name: mean(column) for name, column in row.items()} for kind, row in values.items()}, findings)
