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
        is_easy = metrics.get("accuracy") == 1
        cure = (
            "Use harder problems." if is_easy else f"Use easier problems, or raise num_generations. {COLD_START_CURE}"
        )
        findings.append(Finding("no_signal", f"No group has a signal: its completions all earn the same. {cure}"))
    if (share := metrics.get("completions/clipped_ratio", 0)) > 0.3:
        findings.append(Finding("cut_off", f"{share:.0%} of the completions are cut off. Raise max_completion_length."))
    return findings


def trial(
    recipe: Any, config: SharedConfig, dataset: Dataset, groups: int, batch: dict[str, int]
) -> tuple[dict[str, Any], list[Finding]]:
    """Sample a few groups with `recipe`, a `ModelTrainer` class. `batch` holds the real run's batch arithmetic."""
    groups = groups if config.data_kind == "text" else min(groups, len(dataset))
    per_pass = math.gcd(config.per_device_train_batch_size, groups * config.group_size)
    with tempfile.TemporaryDirectory() as folder:
        one_step = {
            "per_device_train_batch_size": per_pass,
            "gradient_accumulation_steps": groups * config.group_size // per_pass,
            "trl_options": {
                k: v
                for k, v in config.trl_options.items()
                if k not in ("generation_batch_size", "steps_per_generation")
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
        one_step |= {"auto_steps": True} if config.warm_start else {}  # so that the warm start is whole
        trainer = recipe(config.model_copy(update=one_step))
        trainer.train(*trainer.load_model(), dataset)
        (metrics,) = RunFolder(folder).read_lines("metrics.jsonl")
    rollout = metrics.get("time/rollout", 0)
    step_seconds = (
        (metrics["step_time"] - rollout + rollout / config.num_iterations)
        * batch["prompts_per_step"]
        / batch["ranks"]
        / groups
    )
    facts = {
        "groups": groups,
        **{key: metrics.get(key) for key in ("signal_rate", "format_rate", "accuracy", "loss")},
        "cut_off_rate": metrics.get("completions/clipped_ratio"),
        "estimated_minutes": round(step_seconds * batch["steps"] / 60, 1),
    }
    return facts, _findings(metrics)
