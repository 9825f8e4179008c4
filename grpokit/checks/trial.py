"""`grpokit check --sample N`: take one real step on N groups, in a folder that is thrown away."""

import math
import tempfile
from typing import Any

from grpokit.checks.finding import Finding
from grpokit.config.shared_config import SharedConfig
from grpokit.runs.alarms import COLD_START_CURE
from grpokit.storage.folder import RunFolder
from grpokit.types import Dataset, Metrics


def _findings(metrics: Metrics) -> list[Finding]:
    """Return what a trial's metrics suggest. A few groups may show any of these by chance, so none is an error."""
    findings = []
    if metrics.get("format_rate") == 0 and "reward" in metrics:
        findings.append(Finding("no_format", f"The model never produced the format. {COLD_START_CURE}"))
    if metrics.get("signal_rate") == 0:
        if metrics.get("accuracy") == 1:
            cure = "Use harder problems."
        else:
            cure = f"Use easier problems, or raise num_generations. {COLD_START_CURE}"
        findings.append(Finding("no_signal", f"No group has a signal: its completions all earn the same. {cure}"))
    share = metrics.get("completions/clipped_ratio", 0)
    if share > 0.3:
        findings.append(Finding("cut_off", f"{share:.0%} of the completions are cut off. Raise max_completion_length."))
    return findings


def trial(
    recipe: Any, config: SharedConfig, dataset: Dataset, groups: int, batch: dict[str, int]
) -> tuple[dict[str, Any], list[Finding]]:
    """Sample a few groups with `recipe`, a `ModelTrainer` class. `batch` holds the real run's batch arithmetic."""
    if config.data_kind != "text":
        groups = min(groups, len(dataset))
    micro_batch_size = math.gcd(config.per_device_train_batch_size, groups * config.group_size)
    with tempfile.TemporaryDirectory() as folder:
        one_step = {
            "per_device_train_batch_size": micro_batch_size,
            "gradient_accumulation_steps": groups * config.group_size // micro_batch_size,
            "trl_options": {
                key: value
                for key, value in config.trl_options.items()
                if key not in ("generation_batch_size", "steps_per_generation")
            },
            "max_steps": 1,
            "steps_per_round": 1,
            "logging_steps": 1,
            "output_dir": folder,
            "save_path": f"{folder}/adapter",
            "eval_data_path": None,
            "eval_fraction": 0.0,
            "eval_steps": None,
            "load_best_model_at_end": False,
            "early_stopping_patience": None,
            "report_to": [],
            "ignore_checks": ["all"],  # the caller has reported them
        }
        if config.warm_start:
            one_step["auto_steps"] = True  # so that max_steps does not shorten the warm start
        trainer = recipe(config.model_copy(update=one_step))
        trainer.train(*trainer.load_model(), dataset)
        (metrics,) = RunFolder(folder).read_lines("metrics.jsonl")
    rollout_seconds = metrics.get("time/rollout", 0)
    # One rollout serves num_iterations steps, so a step bears only that share of its time.
    trial_seconds = metrics["step_time"] - rollout_seconds + rollout_seconds / config.num_iterations
    step_seconds = trial_seconds * batch["prompts_per_step"] / batch["ranks"] / groups
    facts = {
        "groups": groups,
        **{key: metrics.get(key) for key in ("signal_rate", "format_rate", "accuracy", "loss")},
        "cut_off_rate": metrics.get("completions/clipped_ratio"),
        "estimated_minutes": round(step_seconds * batch["steps"] / 60, 1),
    }
    return facts, _findings(metrics)
