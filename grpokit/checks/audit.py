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

ROWS = 12  # how many problems are tried; a slow or async reward gets only one, because it may cost money
CONFIRMING_ROWS = 4  # how many problems are tried to confirm an error that a single problem showed
CODE_ROWS = 3
SLOW_SECONDS = 0.02  # for one completion
LINES = "Start from what is given.\nWork through it step by step.\nCheck the result."
Write = Callable[[str, str], str]  # (reasoning, answer) to a completion


@dataclass
class Audit:
    """The result of the reward audit."""

    table: dict[str, dict[str, float | None]]  # by kind of completion, each reward's mean and the weighted total
    findings: list[Finding]


def _wrong_answer(gold: str, others: list[str]) -> str:
    if re.fullmatch(r"-?[\d,]{1,100}", gold):
        return str(2 * abs(int(gold.replace(",", ""))) + 1)  # far enough for a reward with a tolerance
    if re.fullmatch(r"[A-J]", gold):
        return "B" if gold == "A" else "A"
    return next((other for other in others if not same_value(other, gold)), "unknown")


def _completions(write: Write, gold: str, wrong: str, limit: int) -> dict[str, str]:
    """Return a completion of each kind for one problem. `limit` is the most tokens that a completion may have."""

    # "\0" holds the place of the reasoning, so that the layout around it can be cut or changed.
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
    """A scorer of written completions for a small sample of the problems."""

    config: SharedConfig
    rewards: list[Reward]
    weights: Sequence[float] | None
    tokenizer: Tokenizer
    copies: int = 1  # how often a call repeats each completion, for a reward that works only on whole groups
    slow_rows: int = 1  # how many problems are sampled where a reward is slow
    problems: list[Problem] = field(default_factory=list)

    def on(self, problems: Sequence[Problem]) -> "_Auditor":
        """Return an auditor for an evenly spaced sample of the problems, so that it covers a file of mixed tasks."""
        probe = replace(self, problems=[self._with_environment(problems[0])])
        count = self.slow_rows if probe._is_slow() else ROWS
        indices = {len(problems) * n // count for n in range(count)}
        indices |= set(range(min(len(problems), count, 2)))
        return replace(self, problems=[self._with_environment(problems[index]) for index in sorted(indices)])

    @property
    def golds(self) -> list[str]:
        return [gold_answer(problem.get("answer")) for problem in self.problems]

    @property
    def is_noisy(self) -> bool:
        return any(reward.is_async for reward in self.rewards)

    def _with_environment(self, problem: Problem) -> Problem:
        toolbox = load_toolbox(self.config)
        if not toolbox:
            return problem
        return problem | {"environments": started_environment(toolbox, self.config.episode_keys, problem)}

    def _is_slow(self) -> bool:
        """Say whether a reward is slow. The second call is timed, because the first may load something."""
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
            texts = [write(LINES, answer) for answer in answers]
            totals = [total or 0 for total in self.score(texts)["total"]]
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


def _audit(base: _Auditor, problems: Sequence[Problem]) -> Audit:
    config = base.config
    graded = [problem for problem in problems if has_gold(problem)]
    coded = list(islice(filter(_has_tests, problems), CODE_ROWS))
    auditor = base.on(graded or problems)
    count = len(auditor.problems)
    found = auditor.layout() if graded else None
    other_layout, write = found or (None, config.answer_format.write)
    # Without a gold answer that the rewards pay for, nothing says what a right completion is.
    is_graded = bool(found or (graded and not (config.eval_metric or config.own_judge or coded)))
    built = []
    for problem, gold in zip(auditor.problems, auditor.golds, strict=True):
        if is_graded:
            wrong = _wrong_answer(gold, auditor.golds)
            built.append(_completions(write, gold, wrong, config.max_completion_length))
        else:
            built.append({"empty": "", "filler": LINES, "repeats the question": str(problem.get("question"))})
    scores = auditor.score([row[kind] for kind in built[0] for row in built])
    paid = {
        kind: {name: column[index * count : (index + 1) * count] for name, column in scores.items()}
        for index, kind in enumerate(built[0])
    }
    findings = []
    if coded:
        code_auditor = base.on(coded)
        tests = list(filter(None, map(tests_of, code_auditor.problems)))
        findings += try_cheats(tests, code_auditor.score, code_auditor.is_noisy)
    if graded:
        ungraded = [problem for problem in problems if not (has_gold(problem) or _has_tests(problem))]
        if ungraded:
            other = base.on(ungraded)
            paid["filler, no gold answer"] = other.score([LINES] * len(other.problems))
    if is_graded:
        is_told = tells_format(graded[0]["prompt"], config.answer_format) and not config.has_episodes
        questions = [problem["question"] for problem in auditor.problems]
        reward_table = RewardTable(paid, questions, bool(found), is_told, auditor.is_noisy)
        # One default reward pays for integers, which few tasks have, so a constant default is not reported.
        is_own = "reward_funcs" in config.model_fields_set
        findings += [finding for finding in reward_table.findings() if is_own or finding.name != "constant_reward"]
        if config.min_reward is not None and not config.reward_model_name:
            knows_rewards = all(reward.needs is not None for reward in base.rewards)
            findings += reward_table.check_threshold(config.min_reward, knows_rewards)
    if other_layout and not config.eval_metric:
        cure = "Set reasoning_tag and answer_tag to match, or the format rate will look for another layout."
        findings.append(Finding("other_layout", f"The rewards look for the answer in {other_layout}. {cure}"))
    if count == 1 and base.slow_rows == 1 and any(finding.is_error for finding in findings):
        return _audit(replace(base, slow_rows=CONFIRMING_ROWS), problems)
    means = {kind: {name: _mean(column) for name, column in row.items()} for kind, row in paid.items()}
    return Audit(means, findings)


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
    if not (rewards and is_main_rank()):  # a reward may cost money, and only the first rank prints
        return Audit({}, [])
    base = _Auditor(config, rewards, weights, tokenizer)
    try:
        return _audit(base, problems)
    except RewardError as error:
        with suppress(RewardError):
            if not base.is_noisy:
                # The reward may need whole groups. It then compares within them, so its findings prove nothing.
                on_groups = replace(base, copies=config.group_size, slow_rows=2)
                return Audit(_audit(on_groups, problems).table, [])
        return Audit({}, [Finding("reward_fault", f"In the reward audit: {error}", is_error=True)])
    finally:
        close_environments()
