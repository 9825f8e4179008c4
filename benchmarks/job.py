"""Time a whole job, from the command to the last held-out score, with grpokit and then with a peer.

The peer gets the prompts, the supervised replies, the rewards, the rates and the numbers of steps that grpokit chose.
grpokit also validates, measures what ordinary chat lost, and holds the model to itself. That counts against it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import auto_rules
from benchmarks.real_tasks import TASKS
from benchmarks.speed_worker import peer_command
from conf_train import load_config
from grpokit.data.splits import read_held_out, read_rows
from grpokit.runs import time_spent
from grpokit.storage.folder import RunFolder
from grpokit.training.stages.gold_columns import Gold
from grpokit.training.stages.replies import from_calculations, from_rows

TARGETS = {"svamp": 0.15, "banking77": 0.25}  # the accuracy to which the time is taken
KEYS = {"max_eval_rows": 128, "max_completion_length": 256, "warm_start_steps": 80, "max_steps": 10}
STAGES = ("before", "warm_start", "after")


@dataclass
class Timing:
    """One trainer's seconds for a job, and its accuracy at each of the three held-out scores."""

    phases: dict[str, float]
    scores: list[float]
    scored_at: list[float]  # seconds after the command

    def row(self, task: str, trainer: str, ours: "Timing") -> dict[str, str]:
        reached = [at for score, at in zip(self.scores, self.scored_at, strict=True) if score >= TARGETS[task]]
        return {
            "job": task,
            "trainer": trainer,
            "seconds": f"{self.scored_at[-1]:.0f}",
            **{name: f"{seconds:.0f}" for name, seconds in self.phases.items()},
            "accuracy": ", ".join(f"{score:.1%}" for score in self.scores),
            "to the target": f"{reached[0]:.0f}" if reached else "not reached",
            "our lead": f"{self.scored_at[-1] / ours.scored_at[-1]:.1f}",
        }


def time_grpokit(task: str, data: Path, model: str, folder: Path) -> Timing:
    keys: dict[str, Any] = KEYS | {"model_name": model, "output_dir": str(folder / "run")}
    for key, rows in zip(("train_data_path", "eval_data_path"), TASKS[task].rows(data), strict=True):
        keys[key] = str(folder / f"{key}.jsonl")
        Path(keys[key]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "config.yaml").write_text(json.dumps(keys))
    cold = os.environ | {"XDG_CACHE_HOME": str(folder), "HF_HOME": os.environ.get("HF_HOME", "~/.cache/huggingface")}
    started = time.time()
    command = [sys.executable, "-m", "grpokit", "train", "--config", str(folder / "config.yaml")]
    subprocess.run(command, env=cold, stdout=sys.stderr, check=True)

    run = RunFolder(folder / "run")
    seconds = run.record()["seconds"]
    scored_at = [(run.path / f"eval_{stage}.json").stat().st_mtime - started for stage in STAGES]
    phases = {
        "scores": seconds[time_spent.HELD_OUT_SCORES] + seconds[time_spent.VALIDATION_SCORES],
        "warm start": seconds[time_spent.FIRST_SIGNAL],
        "GRPO": seconds[time_spent.STEPS],
    }
    scores = [run.read(f"eval_{stage}.json")["lenient_accuracy"] for stage in STAGES]
    return Timing({"start-up": scored_at[-1] - sum(phases.values()), **phases}, scores, scored_at)


def job_for_peer(folder: Path) -> dict[str, Any]:
    """Return what grpokit's run in this folder chose, in TRL's terms."""
    config, chosen = load_config(folder / "run/config.yaml"), RunFolder(folder / "run").record()["auto"]
    rows, gold = read_rows(config.train_data_path, config), Gold("answer", config.answer_format)
    replies = from_rows(gold, (rows, []), config) or from_calculations(gold, (rows, []), config)
    assert replies
    assert replies.source == chosen["warm_start"]["source"], "the peer would learn other replies"

    def plain(some: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{name: row[name] for name in ("prompt", "answer", "answer_kind")} for row in some]

    same = "num_generations per_device_train_batch_size gradient_accumulation_steps max_completion_length max_steps"
    return {
        "model": config.model_name,
        "train": plain(rows),
        "held_out": plain(read_held_out(config)[0]),
        "taught": [
            {"prompt": rows[index]["prompt"], "completion": [{"role": "assistant", "content": text}]}
            for index, text in replies.taught
        ],
        "rewards": config.reward_funcs,
        "shared": {"output_dir": str(folder / "peer"), "seed": config.seed, "adam_beta2": config.adam_beta2},
        "sft": {
            "max_steps": chosen["warm_start"]["steps"],
            "per_device_train_batch_size": auto_rules.WARM_BATCH,
            "learning_rate": auto_rules.warm_rate(chosen["learning_rate"]),
            "warmup_steps": auto_rules.WARM_UP_STEPS,
            "lr_scheduler_type": "warmup_stable_decay",
            "lr_scheduler_kwargs": {"num_decay_steps": chosen["warm_start"]["steps"] // 3, "decay_type": "linear"},
        },
        "grpo": config.model_dump(include={*same.split(), "lr_scheduler_type", "beta"})
        | {"warmup_steps": config.warmup_ratio}
        | {key: chosen[key] for key in ("learning_rate", "adam_beta1")},
    }


def time_peer(peer: str, options: dict[str, Any], folder: Path) -> Timing:
    job = job_for_peer(folder) | {"trainer": peer, "dtype": options["dtype"], "mode": options["mode"]}
    (folder / "job.json").write_text(json.dumps(job))
    python, environment = peer_command(peer)
    started = time.time()
    command = [str(python), "-m", "benchmarks.job_peer", str(folder / "job.json")]
    result = json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])

    ends = {name: moment - started for name, moment in result["times"].items()}
    seconds = {name: end - start for (name, end), start in zip(ends.items(), [0, *ends.values()], strict=False)}
    scores = [name for name in ends if name.startswith("score")]
    phases = {"start-up": seconds["start-up"], "scores": sum(seconds[name] for name in scores)}
    phases |= {name: seconds[name] for name in ("warm start", "GRPO")}
    return Timing(phases, result["scores"], [ends[name] for name in scores])


def job_rows(task: str, peer: str, options: dict[str, Any]) -> list[dict[str, str]]:
    """Return a row of the table for grpokit, and one for the peer."""
    with tempfile.TemporaryDirectory() as folder:
        ours = time_grpokit(task, Path(options["data"]).parents[1], options["model"], Path(folder))
        return [ours.row(task, "grpokit", ours), time_peer(peer, options, Path(folder)).row(task, peer, ours)]
