"""Each recipe on two ranks over gloo."""

import pytest
import torch

from tests import processes
from tests.recipes.keys import VARIANTS, recipe_keys
from tests.tiny import make_model, read_lines, saved_weights

SHARDED = [("dpo", "fsdp2"), ("ppo", "fsdp2"), ("ppo", "zero3"), ("distill", "zero3"), ("pretrain", "zero2")]


@pytest.mark.parametrize(
    ("variant", "sharding"),
    [
        *((variant, "ddp") for variant in VARIANTS),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in SHARDED),
    ],
)
def test_two_ranks_learn_what_one_does(tiny_model, tmp_path, variant, sharding):
    """With plain SGD, the change in the weights is the sum of the gradients."""
    plain = {
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "max_tokens_per_pass": 100,
        "eval_fraction": 0.015,
    }
    config = recipe_keys(variant, tiny_model, tmp_path, **plain)
    alone = config | {"output_dir": tmp_path / "one", "gradient_accumulation_steps": 4}
    processes.finished(processes.train_on_fixed_completions, alone, log=tmp_path / "log")
    processes.finished(
        processes.train_on_fixed_completions, config | {"sharding": sharding}, log=tmp_path / "log", ranks=2
    )
    start = make_model().state_dict()
    one, two = (
        torch.cat(
            [
                (value - start.get(name, 0)).flatten()
                for name, value in sorted(saved_weights(tmp_path / side).items())
                if "lora_A" not in name
            ]
        )
        for side in ("one", "run")
    )
    assert (one - two).norm() < 1e-3 * one.norm()
    losses = [[row["loss"] for row in read_lines(tmp_path / side / "metrics.jsonl")] for side in ("one", "run")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
