"""The quick checks that training runs before any weights load."""

from typing import Any

from grpokit.config.keys import SharedConfig
from grpokit.console import warn
from grpokit.data.problems import Problem
from grpokit.runs.folder import RunFolder, fingerprint


def preflight(config: SharedConfig, dataset: Any, held_out: list[Problem], rewards: Any, weights: Any) -> None:
    """Refuse a run that would destroy another, and warn of what would spoil this one."""
    RunFolder(config.output_dir).claim(config, fingerprint([*dataset, *held_out]))
    if not held_out:
        warn("There is no held-out data, so the run will end with no verdict. Set eval_data_path or eval_fraction.")
