"""`grpokit check --sample N`: take one real step on N groups, in a folder that is thrown away."""

import math
import tempfile
from typing import Any

from grpokit.checks.finding import Finding
from grpokit.config.keys import SharedConfig
from grpokit.storage.folder import RunFolder
from grpokit.types import Dataset

_CURE = "Add a worked example under `examples`, or start from a supervised adapter with init_adapter."


def _findings(config: SharedConfig, metrics: dict[str, Any]) -> list[Finding]:
    findings = []
    if metrics.get("format_rate") == 0 and "reward" in metrics:
        # With a system prompt of their own, users may be asking for another format.
        level: Any = "error" if config.answer_format.tags[-1] in (config.system_prompt or "") else "warning"
        findings.append(Finding(level, f"The model never produced the format. {_CURE}"))
    if metrics.get("signal_rate") == 0:
        cure = (
            "Use harder problems."
            if metrics.get("accuracy") == 1
            else f"Use easier problems, or raise num_generations. {_CURE}"
        )
        findings.append(Finding("error", f"No group has a learning signal: its completions all earn the same. {cure}"))
    if (cut_off := metrics.get("completions/clipped_ratio", 0)) > 0.3:
        message = f"{cut_off:.0%} of the completions are cut off. Raise max_completion_length."
        findings.append(Finding("error" if cut_off > 0.9 else "warning", message))
    return findings


def trial(
    recipe: Any, config: SharedConfig, dataset: Dataset, groups: int, batch: dict[str, int]
) -> tuple[dict[str, Any], list[Finding]]:
    """`recipe` is the recipe's `ModelTrainer` class, and `batch` the real run's batch arithmetic."""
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
            "report_to": [],
        }
        trainer = recipe(config.model_copy(update=one_step))
        trainer.train(*trainer.load_model(), dataset)
        (metrics,) = RunFolder(folder).read_lines("metrics.jsonl")
    rollout = metrics.get("time/rollout", 0)
    step_seconds = (
        (metrics["step_time"] - rollout + rollout / config.recipe_keys.num_iterations)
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
    return facts, _findings(config, metrics)
