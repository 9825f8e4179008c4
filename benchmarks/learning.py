"""What it costs to reach a held-out accuracy: in tokens sampled, in tokens learnt from, and in seconds.

Each setting trains SmolLM2-135M on mixed_problems.py until it has sampled the same number of tokens. It is scored
off the clock at even shares of that budget, and the cost of the target is interpolated between two scores.
Each run has one thread, whose processor time is counted. A finished run is kept in --folder, and reused.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.mixed_problems import make_problems

TARGETS, BUDGET, SCORES = (0.6, 0.64), 24_000, 4
KEYS: dict[str, Any] = {
    "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "backend": "transformers",
    "dtype": "float32",
    "reward_funcs": ["correctness_reward_func"],
    "max_completion_length": 7,
    "warm_start": False,
    "validation_rows": 0,
    "num_generations": 8,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 8,
    "learning_rate": 8e-5,
    "lr_scheduler_type": "constant",
    "warmup_ratio": 0,
    "max_steps": 1000,
    "save_steps": 1000,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "dynamic_sampling": {"dynamic_sampling": True},
    "two_updates": {"num_iterations": 2},
    "four_updates": {"num_iterations": 4},
    "double_rate": {"learning_rate": 2 * KEYS["learning_rate"]},  # shows whether a gain is only a longer step
}
COSTS = ("steps", "sampled", "learnt", "seconds")


def learning_curve(setting: str, seed: int, folder: Path) -> list[dict[str, Any]]:
    from datasets import Dataset
    from transformers import TrainerCallback

    from conf_train import load_config
    from grpokit.evaluation.held_out import score_rows
    from train_grpo import ModelTrainer

    rows, held_out = make_problems()
    config = load_config(**KEYS | SETTINGS[setting], train_data_path=rows, seed=seed, output_dir=str(folder))
    recipe = ModelTrainer(config)
    model, tokenizer = recipe.load_model()
    model.generation_config.eos_token_id = tokenizer.encode("\n")
    trainer = recipe.make_trainer(model, tokenizer, Dataset.from_list(rows))
    spent, curve = dict.fromkeys(COSTS, 0.0), []

    def score() -> None:
        found = score_rows(trainer.sampler, held_out, config)
        curve.append(spent | {"accuracy": found["accuracy"]})
        print(setting, seed, curve[-1], file=sys.stderr)

    class Meter(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.process_time()

        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "loss" in logs:
                tokens = logs.get("tokens/sampled", 0), logs.get("tokens/learnt", 0)  # a second update samples none
                step = (1, *tokens, time.process_time() - self.started)
                spent.update({name: spent[name] + cost for name, cost in zip(COSTS, step, strict=True)})
                if spent["sampled"] >= len(curve) * BUDGET / SCORES:
                    score()
                control.should_training_stop = len(curve) > SCORES

    score()
    trainer.add_callback(Meter())
    trainer.train()
    return curve


def cost_of_target(curve: list[dict[str, float]], cost: str, target: float) -> float:
    """Return what the run spent to reach the target, which is infinite if it never does."""
    for before, after in pairwise(curve):
        if after["accuracy"] >= target:
            share = (target - before["accuracy"]) / (after["accuracy"] - before["accuracy"])
            return before[cost] + share * (after[cost] - before[cost])
    return float("inf")


def with_spread(values: list[float], form: str) -> str:
    middle, low, high = (f"{pick(values):{form}}".replace("inf", "never") for pick in (median, min, max))
    return f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[3407, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path("outputs/learning"))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()

    def curve_of(setting: str, seed: int) -> list[dict[str, float]]:
        file = options.folder / f"{setting}-{seed}" / "curve.json"
        if options.worker:
            file.write_text(json.dumps(learning_curve(setting, seed, file.parent)))
        elif not file.exists():
            flags = ["--worker", f"--settings={setting}", f"--seeds={seed}", f"--folder={options.folder}"]
            command = [sys.executable, "-m", "benchmarks.learning", *flags]
            subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr, check=True)
        return json.loads(file.read_text())

    runs = list(product(options.settings, options.seeds))
    if options.worker:
        curve_of(*runs[0])
        return
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        curves = dict(zip(runs, pool.map(lambda run: curve_of(*run), runs), strict=True))
    print("| setting | target | steps | tokens sampled | tokens learnt from | seconds | accuracy at the end |")
    print("|---" * 7 + "|")
    for target, setting in product(TARGETS, options.settings):
        own = [curves[setting, seed] for seed in options.seeds]
        cells = [with_spread([cost_of_target(curve, cost, target) for curve in own], ",.0f") for cost in COSTS]
        cells.append(with_spread([curve[-1]["accuracy"] for curve in own], ".1%"))
        print(f"| {setting} | {target:.0%} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
