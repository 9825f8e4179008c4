"""The quick checks that training runs before any weights load."""

from collections.abc import Sequence
from contextlib import nullcontext

from grpokit.checks.audit import audit_rewards
from grpokit.checks.data import check_rewards, check_splits, check_template
from grpokit.checks.rehearsal import rehearse
from grpokit.config.keys import SharedConfig
from grpokit.console import is_main_rank, warn
from grpokit.data.dataset import to_problems
from grpokit.data.problems import Problem
from grpokit.data.tokens import PromptCodec
from grpokit.models.frozen import frozen_model_configs
from grpokit.models.source import read_model_config, read_tokenizer
from grpokit.runs.continuation import continues_run, locked, run_facts
from grpokit.scoring.rewards import Reward
from grpokit.storage.folder import RunFolder
from grpokit.types import Dataset


def preflight(
    config: SharedConfig,
    dataset: Dataset,
    held_out: list[Problem],
    rewards: list[Reward],
    weights: Sequence[float] | None,
) -> None:
    """Refuse a run that would destroy another. Warn of whatever `grpokit check` finds in the data and the rewards."""
    problems = to_problems(dataset)
    folder = RunFolder(config.output_dir)
    if is_main_rank():
        with locked(folder) if (folder.path / "run.json").exists() else nullcontext():
            continues_run(folder, config, run_facts(config, problems, held_out, rewards))
    read_model_config(config)
    frozen_model_configs(config)
    check_rewards(config, rewards, problems, held_out)
    codec = PromptCodec(read_tokenizer(config), config)
    for finding in [
        *check_splits(config, problems, held_out)[1],
        *check_template(config, codec, problems[0]),
        *audit_rewards(config, problems, rewards, weights, codec.tokenizer).findings,
        *rehearse(config, rewards, problems, held_out, codec.tokenizer),
    ]:
        warn(finding.message)
