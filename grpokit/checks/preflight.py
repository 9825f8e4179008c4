"""Refuse a run before any weights load, for whatever `grpokit check` would refuse it."""

from collections.abc import Sequence
from contextlib import nullcontext

from grpokit.checks.finding import waive
from grpokit.checks.survey import survey
from grpokit.config.shared_config import SharedConfig
from grpokit.console import is_main_rank, warn
from grpokit.data.dataset import to_problems
from grpokit.data.problems import Problem
from grpokit.errors import InputError
from grpokit.models.plan import make_plan
from grpokit.runs.continuation import continues_run, locked, run_facts
from grpokit.scoring.rewards import Reward
from grpokit.storage.folder import RunFolder
from grpokit.storage.migrations import began_with_fewer_checks
from grpokit.timing import ProgressLines
from grpokit.types import Dataset


def preflight(
    config: SharedConfig,
    dataset: Dataset,
    held_out: list[Problem],
    rewards: list[Reward],
    weights: Sequence[float] | None,
) -> dict[str, str]:
    """Refuse a run that would destroy another, or in which the checks find an error. Warn of their other findings.

    Return the message of each error that `ignore_checks` lets pass, by its name.
    """
    problems = to_problems(dataset)
    folder = RunFolder(config.output_dir)
    if is_main_rank():
        with locked(folder) if (folder.path / "run.json").exists() else nullcontext():
            continues = continues_run(folder, config, run_facts(config, problems, held_out, rewards))
    with ProgressLines("Checking the run"):
        _, findings = survey(config, make_plan(config), rewards, weights, problems, held_out)
    if not is_main_rank():  # the first rank decides, and the launcher ends the others with it
        return {}
    if continues and began_with_fewer_checks(folder.record()):
        findings = waive(findings, ["all"])
    errors = [finding for finding in findings if finding.is_error]
    if errors:
        names = ", ".join(dict.fromkeys(finding.name for finding in errors))
        raise InputError("\n".join([*map(str, errors), f"To train all the same, set ignore_checks: [{names}]."]))
    for finding in findings:
        warn(str(finding))
    return {finding.name: finding.message for finding in findings if finding.is_waived}
