"""The checks that only `grpokit check` makes: of the grader, the versions, the run folder and the warm start."""

import random

from grpokit.checks.finding import Finding
from grpokit.checks.grader_check import check_grader
from grpokit.config.shared_config import SharedConfig
from grpokit.data.problems import Problem
from grpokit.errors import InputError
from grpokit.models.source import read_tokenizer
from grpokit.runs.continuation import continues_run
from grpokit.scoring.scorer import Scorer
from grpokit.storage.folder import RunFolder
from grpokit.tokens.chat_template import PromptCodec
from grpokit.training.stages.replies import NoWarmStartError, from_calculations, from_rows, gold_for_warm_start
from grpokit.versions import mismatches


def advise(config: SharedConfig, problems: list[Problem]) -> list[Finding]:
    findings = check_grader(config, problems)
    if differing := mismatches():
        findings.append(Finding("versions", f"Untested versions: {', '.join(differing)}."))
    try:
        continues_run(RunFolder(config.output_dir), config, {})
    except InputError as error:
        findings.append(Finding("output_dir", f"Training would not start: {error}"))
    return findings


def foreseen_warm_start(config: SharedConfig, scorer: Scorer, train: list[Problem]) -> str | None:
    """Say what a warm start would teach, as far as that can be told without the model."""
    if not config.warm_start:
        return None
    tokenizer = PromptCodec(read_tokenizer(config), config).tokenizer
    rows = random.Random(config.seed).sample(train, len(train))
    try:
        gold = gold_for_warm_start(tokenizer, scorer, rows, config)
        replies = from_rows(gold, (rows, []), config) or from_calculations(gold, (rows, []), config)
    except NoWarmStartError as reason:
        return f"There would be none, because {reason}."
    condition = "If the model is seldom right, it" if gold.is_worked_out(rows) else "The model"
    taught = replies.description if replies else "its own right replies that show working, and never a bare answer."
    return f"{condition} would first learn {taught}"
