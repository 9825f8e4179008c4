"""The two real steps that `grpokit doctor` takes."""

from pathlib import Path
from typing import Any

from tabulate import tabulate

from grpokit.checks.machine import describe_choices
from grpokit.checks.random_model import odd_tokens, write_random_model
from grpokit.errors import RunError
from grpokit.models.proofs import Proofs
from grpokit.runs.alarms import MAX_SAMPLER_GAP, SAMPLER_GAP
from grpokit.scoring.rewards import Reward
from grpokit.storage.folder import RunFolder


def proofs_table(proofs: Proofs) -> str:
    rows = [
        (name, "passed" if proof.passed else "FAILED", proof.finding, proof.seconds)
        for name, proof in proofs.results.items()
    ]
    return tabulate(rows, ("proof", "result", "found", "seconds"), "github")


def take_steps(recipe: Any) -> str:
    """Train a `ModelTrainer` that has the keys of `trial_keys`, and say how that went."""
    config = recipe.config
    write_random_model(Path(config.model_name))
    recipe.load_rewards = lambda: [Reward("odd_tokens", odd_tokens)]
    recipe.check = lambda dataset: (dataset, [])  # the reward audit would refuse that reward
    recipe.main()
    run = RunFolder(config.output_dir)
    steps = run.read_lines("metrics.jsonl")
    gap = max(step.get(SAMPLER_GAP) or 0 for step in steps)
    if gap > MAX_SAMPLER_GAP:
        raise RunError(f"The sampler and the trainer differ by {gap:.2g} a token. Try another rollout_engine or dtype.")
    if not all(step["grad_norm"] > 0 for step in steps):
        raise RunError("A step had no gradient, although its rewards differed. Try another backend.")
    seconds = " and ".join(f"{step['step_time']:.1f}" for step in steps)
    return f"passed with {describe_choices(run.record()['chosen'])}, in {seconds} s; the sampler's gap was {gap:.2g}"
