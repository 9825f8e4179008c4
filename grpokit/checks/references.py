"""Run the solutions that come with coding problems, and an empty one, to see whether the tests tell them apart."""

import random
from itertools import islice

from grpokit.checks.finding import Finding
from grpokit.data.problems import Problem, has_gold
from grpokit.sandbox.code_tests import reference_solutions, tests_of
from grpokit.scoring.rewards import Reward, RewardError, score

ROWS = 12
TRIES = 3  # how many of a row's solutions are tried, because APPS has some in Python 2
FAULTY_SHARE = 0.25  # published sets have a few rows whose own solution fails, and those spoil no run


def _passes(reward: Reward, rows: list[Problem], codes: list[str]) -> list[bool]:
    if not rows:
        return []
    texts = [code if "```" in code else f"```python\n{code}\n```" for code in codes]
    (values,) = score([reward], rows, texts, [[]] * len(rows)).values()
    return [(value or 0) >= 1 for value in values]


def _findings(reward: Reward, rows: list[Problem]) -> list[Finding]:
    solved = [row for row in rows if reference_solutions(row)]
    failing = solved
    for index in range(TRIES):
        tried = [row for row in failing if len(reference_solutions(row)) > index]
        passed = _passes(reward, tried, [reference_solutions(row)[index] for row in tried])
        failing = [row for row in failing if not (row in tried and passed[tried.index(row)])]
    empty_passes = _passes(reward, rows, [""] * len(rows))
    trivial = [row for row, passes in zip(rows, empty_passes, strict=True) if passes]
    findings = []
    if failing:
        message = (
            f"The data's own solution fails its tests in {len(failing)} of {len(solved)} sampled rows, such as "
            f"{failing[0]['question'][:80]!r}, so right code would go unpaid. Mend those tests, or give "
            f"{reward.__name__} the packages or the seconds that the solutions need, in reward_options."
        )
        findings.append(Finding("reference_fails", message, is_error=len(failing) >= FAULTY_SHARE * len(solved)))
    if trivial:
        message = (
            f"An empty solution passes the tests in {len(trivial)} of {len(rows)} sampled rows, such as "
            f"{trivial[0]['question'][:80]!r}. Give those rows tests that only a right solution passes."
        )
        findings.append(Finding("empty_passes", message, is_error=True))
    return findings


def check_references(rewards: list[Reward], problems: list[Problem], seed: int) -> list[Finding]:
    """Try each reward that needs tests on a sample of the rows. It must pay at least 1 for passing them all."""
    findings = []
    for reward in rewards:
        if "tests" not in (reward.needs or ()):
            continue
        shuffled = random.Random(seed).sample(problems, len(problems))
        unscorable = sum(not (has_gold(row) or tests_of(row)) for row in problems)
        if unscorable:
            cause = f"{unscorable:,} of {len(problems):,} rows have no tests, so {reward.__name__} cannot score them."
            findings.append(Finding("unscored", f"{cause} Remove them, unless another reward is for them."))
        try:
            findings += _findings(reward, list(islice(filter(tests_of, shuffled), ROWS)))
        except RewardError as error:
            findings.append(Finding("reward_fault", str(error), is_error=True))
    return findings
