"""Time the demo until it reaches a held-out accuracy: grpokit, each of its sampling options, and stock TRL.

The time is that of the steps. After each step, grpokit's engine scores the model, off the clock.
Stock TRL's steps take minutes on a CPU, so it stops at the lowest target.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

OPTIONS, PEERS = ("dynamic_sampling", "skip_prompts"), ("trl-1.14.2",)
TRAINERS = ("grpokit", *OPTIONS, *PEERS)
_SAME_NAME = """seed learning_rate lr_scheduler_type adam_beta1 adam_beta2 optim max_steps temperature min_p beta
num_generations per_device_train_batch_size gradient_accumulation_steps max_completion_length""".split()


def make_trainer(name: str, seed: int, folder: str) -> tuple[Any, Any]:
    """A trainer with the demo's settings, and the config that holds them."""
    import grpokit
    from conf_train import load_config
    from grpokit.models.plan import make_plan
    from train_grpo import ModelTrainer

    option = {name: True} if name in OPTIONS else {}
    recipe = ModelTrainer(config := load_config("configs/demo.yaml", seed=seed, output_dir=folder, **option))
    common = {"reward_funcs": recipe.load_rewards(), "train_dataset": recipe.load_data(config.train_data_path)}
    if name not in PEERS:
        return recipe.make_trainer(*recipe.load_model(), common["train_dataset"]), config
    from trl import GRPOConfig, GRPOTrainer

    model, tokenizer = grpokit.load_model(config, plan := make_plan(config))
    plain = {"use_cpu": plan.device == "cpu", "bf16": False, "gradient_checkpointing": False, "report_to": []}
    args = GRPOConfig(folder, **{key: getattr(config, key) for key in _SAME_NAME}, **plain)
    return GRPOTrainer(model, args=args, processing_class=tokenizer, **common), config


def train_to_target(name: str, seed: int, target: float, scratch: Path) -> dict[str, list[float]]:
    from transformers import TrainerCallback

    from grpokit.data.splits import read_held_out
    from grpokit.evaluation.scores import evaluate
    from grpokit.models.plan import make_plan
    from grpokit.rollout.sampler import make_sampler

    trainer, config = make_trainer(name, seed, str(scratch / f"{name}-{seed}"))
    sampler = make_sampler(config, make_plan(config), trainer.model, trainer.processing_class)
    seconds, accuracies = [], []

    class Scorer(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            seconds.append(time.perf_counter() - self.started)
            weights = b"".join(
                p.detach().cpu().numpy().tobytes() for p in sampler.model.parameters() if p.requires_grad
            )
            known = scratch / hashlib.sha256(weights).hexdigest()  # an option with no effect gives the same weights
            if not known.exists():
                known.write_text(str(evaluate(sampler, read_held_out(config), config)["accuracy"]))
            accuracies.append(float(known.read_text()))
            control.should_training_stop |= accuracies[-1] >= target

    trainer.add_callback(Scorer())
    trainer.train()
    return {"seconds": seconds, "accuracies": accuracies}


def time_to(target: float, seconds: list[float], accuracies: list[float]) -> str:
    steps = next((step for step, accuracy in enumerate(accuracies, 1) if accuracy >= target), None)
    return f"{sum(seconds[:steps]):.0f}" if steps else f"over {sum(seconds):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", type=float, default=[0.6, 0.65])
    parser.add_argument("--seeds", nargs="+", type=int, default=[3407, 1, 2])
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    targets = sorted(options.targets)
    if options.worker:
        name, seed = options.trainers[0], options.seeds[0]
        print("\n" + json.dumps(train_to_target(name, seed, targets[0 if name in PEERS else -1], options.worker)))
        return
    header = ["trainer", "seed", *(f"seconds to {target:.0%}" for target in targets), "accuracy after each step"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    with tempfile.TemporaryDirectory() as scratch:
        for seed, name in product(options.seeds, options.trainers):
            flags = [f"--seeds={seed}", f"--trainers={name}", f"--worker={scratch}", "--targets", *map(str, targets)]
            env = os.environ | ({"PYTHONPATH": f"{sys.prefix}/peers/{name}"} if name in PEERS else {})
            output = subprocess.check_output([sys.executable, "-m", "benchmarks.learning", *flags], env=env, text=True)
            result = json.loads(output.splitlines()[-1])
            times = " | ".join(time_to(target, **result) for target in targets)
            curve = ", ".join(f"{100 * accuracy:.1f}" for accuracy in result["accuracies"])
            print(f"| {name} | {seed} | {times} | {curve} |", flush=True)


if __name__ == "__main__":
    main()
