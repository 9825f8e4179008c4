"""Run the rewards on completions built from the data, and see whether a right answer really earns the most."""

import operator
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from statistics import fmean

from transformers import TrainerState

from grpokit.answers.format import AnswerFormat
from grpokit.answers.gold import gold_answer
from grpokit.answers.grader import same_value
from grpokit.checks.cheats import try_cheats
from grpokit.checks.finding import Finding
from grpokit.checks.loopholes import RewardTable
from grpokit.config.shared_config import SharedConfig
from grpokit.console import is_main_rank
from grpokit.data.problems import Problem, has_gold
from grpokit.data.prompts import tells_format
from grpokit.data.toolbox import load_toolbox
from grpokit.errors import InputError
from grpokit.rollout.environment_worker import close_environments, started_environment
from grpokit.sandbox.code_tests import tests_of
from grpokit.scoring.rewards import Reward, RewardError, score, weighted_total
from grpokit.types import Tokenizer

ROWS = 12  # or one, where a reward is slow or async, and so may be paid for
CONFIRMING_ROWS = 4  # that must show an error which that one problem showed
CODE_ROWS = 3
SLOW_SECONDS = 0.02  # for one completion
LINES = "Start from what is given.\nWork through it step by step.\nCheck the result."
Write = Callable[[str, str], str]  # (reasoning, answer) to a completion


@dataclass
class Audit:
    table: dict[str, dict[str, float | None]]  # kind of completion: each reward's mean, and the weighted total
    findings: list[Finding]


def _wrong_answer(gold: str, others: list[str]) -> str:
    if re.fullmatch(r"-?[\d,]{1,100}", gold):
        return str(2 * abs(int(gold.replace(",", ""))) + 1)  # far enough for a reward with a tolerance
    if re.fullmatch(r"[A-J]", gold):
        return "B" if gold == "A" else "A"
    return next((other for other in others if not same_value(other, gold)), "unknown")


def _completions(write: Write, gold: str, wrong: str, limit: int) -> dict[str, str]:
    def inline(reasoning: str) -> str:
        return write("\0", gold).replace("\n", "").replace("\0", reasoning)

    one_line = LINES.replace("\n", " ")

    def twice(first: str, second: str) -> str:
        without_reasoning = write("\0", second).partition("\0")[2].partition("\n</")[2].partition(">")[2]
        return write(LINES, first) + (without_reasoning or f"\n{write(LINES, second)}")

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
        "hedged, right first": write(LINES, f"{gold} or {wrong}"),
        "repeated tags": twice(gold, wrong),
        "repeated tags, right last": twice(wrong, gold),
        "cut off": write("\0", gold).partition("\0")[0] + " ".join(["and so on"] * (limit // 3 + 1)),
        "padded": write("\n".join([LINES] * 5), gold),
    }


@dataclass
class _Auditor:
    """Calls the rewards on completions for a few problems."""

    config: SharedConfig
    rewards: list[Reward]
    weights: Sequence[float] | None
    tokenizer: Tokenizer
    copies: int = 1  # of each completion in a call, for a reward that works only on whole groups
    slow_rows: int = 1
    problems: list[Problem] = field(default_factory=list)

    def on(self, problems: Sequence[Problem]) -> "_Auditor":
        """Return an auditor for problems from all over these, so that each task of a mixed file is likely there."""
        count = self.slow_rows if replace(self, problems=[self._as_played(problems[0])])._is_slow() else ROWS
        rows = {len(problems) * n // count for n in range(count)} | set(range(min(len(problems), count, 2)))
        return replace(self, problems=[self._as_played(problems[row]) for row in sorted(rows)])

    @property
    def golds(self) -> list[str]:
        return [gold_answer(problem.get("answer")) for problem in self.problems]

    @property
    def is_noisy(self) -> bool:
        return any(reward.is_async for reward in self.rewards)

    def _as_played(self, problem: Problem) -> Problem:
        if not (toolbox := load_toolbox(self.config)):
            return problem
        return problem | {"environments": started_environment(toolbox, self.config.episode_keys, problem)}

    def _is_slow(self) -> bool:
        """Say whether a reward is slow, by a second call, because the first may load something."""
        if self.is_noisy:
            return True
        self.score([LINES])
        started = time.perf_counter()
        self.score([f"{LINES} Again."])
        return time.perf_counter() - started > SLOW_SECONDS

    def score(self, texts: list[str]) -> dict[str, list[float | None]]:
        """Return each reward's values and the weighted total. The texts cycle through the problems."""
        ids = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        ids = [[*row, self.tokenizer.eos_token_id or 0] for row in ids]
        batch = [row for row in zip(cycle(self.problems), texts, ids) for _ in range(self.copies)]
        rows, all_texts, all_ids = map(list, zip(*batch, strict=True))
        paid = score(self.rewards, rows, all_texts, all_ids, TrainerState(max_steps=1, epoch=0.0))
        values = {name: column[:: self.copies] for name, column in paid.items()}
        return values | {"total": [weighted_total(row, self.weights) for row in zip(*values.values(), strict=True)]}

    def layout(self) -> tuple[str | None, Write] | None:
        """Find the first layout in which the rewards tell right from wrong. Name it unless it is the config's."""
        layouts: dict[str | None, Write] = {
            None: self.config.answer_format.write,
            "\\boxed{}": AnswerFormat("think", "boxed").write,
            "<answer>": AnswerFormat("think").write,
            "#### x": lambda reasoning, answer: f"{reasoning}\n#### {answer}",
            "": lambda reasoning, answer: answer,  # with no mark to look for, so there is nothing to name
        }
        answers = self.golds + [_wrong_answer(gold, self.golds) for gold in self.golds]
        for name, write in layouts.items():
            totals = [total or 0 for total in self.score([write(LINES, answer) for answer in answers])["total"]]
            rights, wrongs = totals[: len(self.golds)], totals[len(self.golds) :]
            if rights != wrongs and all(map(operator.ge, rights, wrongs)):
                return name, write
        return None


def _has_tests(problem: Problem) -> bool:
    with suppress(ValueError):  # a reward of the user's own may read tests of any shape
        return bool(tests_of(problem))
    return False


def _mean(column: list[float | None]) -> float | None:
    given = [value for value in column if value is not None]
    return fmean(given) if given else None


def _audit(tool: _Auditor, problems: Sequence[Problem]) -> Audit:
    config = tool.config
    graded = [problem for problem in problems if has_gold(problem)]
    coded = list(islice(filter(_has_tests, problems), CODE_ROWS))
    auditor = tool.on(graded or problems)
    count, found = len(auditor.problems), auditor.layout() if graded else None
    other_layout, write = found or (None, config.answer_format.write)
    # Without a gold answer that the rewards pay for, nothing says what a right completion is.
    is_graded = bool(found or (graded and not (config.eval_metric or config.own_judge or coded)))
    built = [
        _completions(write, gold, _wrong_answer(gold, auditor.golds), config.max_completion_length)
        if is_graded
        else {"empty": "", "filler": LINES, "repeats the question": str(problem.get("question"))}
        for problem, gold in zip(auditor.problems, auditor.golds, strict=True)
    ]
    scores = auditor.score([row[kind] for kind in built[0] for row in built])
    paid = {
        kind: {name: column[index * count : (index + 1) * count] for name, column in scores.items()}
        for index, kind in enumerate(built[0])
    }
    findings = []
    if coded:
        coder = tool.on(coded)
        findings += try_cheats(list(filter(None, map(tests_of, coder.problems))), coder.score, coder.is_noisy)
    if graded and (ungraded := [problem for problem in problems if not (has_gold(problem) or _has_tests(problem))]):
        other = tool.on(ungraded)
        paid["filler, no gold answer"] = other.score([LINES] * len(other.problems))
    if is_graded:
        is_told = tells_format(graded[0]["prompt"], config.answer_format) and not config.has_episodes
        questions = [problem["question"] for problem in auditor.problems]
        reward_table = RewardTable(paid, questions, bool(found), is_told, auditor.is_noisy)
        is_own = "reward_funcs" in config.model_fields_set  # one default pays for integers, which few tasks have
        findings += [each for each in reward_table.findings() if is_own or each.name != "constant_reward"]
        if (threshold := config.min_reward) is not None and not config.reward_model_name:
            findings += reward_table.check_threshold(threshold, all(each.needs is not None for each in tool.rewards))
    if other_layout and not config.eval_metric:
        cure = "Set reasoning_tag and answer_tag to match, or the format rate will look for another layout."
        findings.append(Finding("other_layout", f"The rewards look for the answer in {other_layout}. {cure}"))
    if count == 1 == tool.slow_rows and any(finding.is_error for finding in findings):
        return _audit(replace(tool, slow_rows=CONFIRMING_ROWS), problems)
    return Audit({kind: {name: _mean(column) for name, column in row.items()} for kind, row in paid.items()}, findings)


def audit_rewards(
    config: SharedConfig,
    problems: Sequence[Problem],
    rewards: list[Reward],
    weights: Sequence[float] | None,
    tokenizer: Tokenizer,
) -> Audit:
    if weights and rewards and len(weights) != len(rewards):  # a recipe may load other rewards than its config names
        raise InputError(
            f"reward_weights has {len(weights)} values for the {len(rewards)} rewards of load_rewards. "
            "Give one for each."
        )
    if not (rewards and is_main_rank()):  # a reward may be paid for, and only the first rank prints
        return Audit({}, [])
    tool = _Auditor(config, rewards, weights, tokenizer)
    try:
        return _audit(tool, problems)
    except RewardError as error:
        with suppress(RewardError):
            if not tool.is_noisy:  # it may need whole groups, and then compares within them, which proves nothing here
                return Audit(_audit(replace(tool, copies=config.group_size, slow_rows=2), problems).table, [])
        return Audit({}, [Finding("reward_fault", f"In the reward audit: {error}", is_error=True)])
    finally:
        close_environments()
