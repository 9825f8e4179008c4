"""The quick checks that training runs before any weights load."""

from typing import Any

from grpokit.checks.audit import audit_rewards
from grpokit.checks.data import check_splits, check_template
from grpokit.config.keys import SharedConfig
from grpokit.console import warn
from grpokit.data.dataset import to_problems
from grpokit.data.problems import Problem
from grpokit.data.tokens import PromptCodec
from grpokit.models.source import read_model_config, read_tokenizer
from grpokit.runs.folder import RunFolder, fingerprint
from grpokit.training.rewards import Reward


def preflight(
    config: SharedConfig, dataset: Any, held_out: list[Problem], rewards: list[Reward], weights: list[float] | None
) -> None:
    """Refuse a run that would destroy another. Warn of whatever `grpokit check` finds in the data and the rewards."""
    problems = to_problems(dataset)
    RunFolder(config.output_dir).claim(config, fingerprint([*problems, *held_out]))
    read_model_config(config)
    tokenizer = read_tokenizer(config)
    for finding in [
        *check_splits(problems, held_out)[1],
        *check_template(config, PromptCodec(tokenizer, config), problems[0]),
        *audit_rewards(config, problems, rewards, weights, tokenizer).findings,
    ]:
        warn(finding.message)
