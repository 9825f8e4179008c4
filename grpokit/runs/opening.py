"""Open a stored run, and read its config. It loads no torch."""

from pathlib import Path

from grpokit.config.earlier_runs import run_holding
from grpokit.config.reading import read_run_config
from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.storage.folder import RunFolder
from grpokit.user_code import import_script


def without_tools(config: SharedConfig) -> SharedConfig:
    """Return the config without its tools, for a command that runs none."""
    if not config.has_episodes:
        return config
    note("This command leaves out the config's tools, environment and agent.")
    return config.model_copy(update={"tools": [], "environment": None, "agent": None, "max_turns": None})


def open_run(
    path: Path, trusted: bool, runs_tools: bool = False, overrides: dict[str, object] | None = None
) -> tuple[RunFolder, SharedConfig]:
    """Open a run and its config. The folder may be someone else's, so only the command line can grant trust."""
    run = run_holding(path) or RunFolder(path)
    run.record()  # this refuses a folder that holds no run
    overrides = (overrides or {}) | {"trust_remote_code": trusted}
    config = read_run_config(import_script("conf_train").Config, run, run.path / "config.yaml", overrides)
    for key in ("model_name", "train_data_path", "eval_data_path", "retain_data_path"):
        value = getattr(config, key)
        if isinstance(value, str):
            config = config.with_keys(**{key: run.locate(value)})
    return run, config if runs_tools else without_tools(config)
