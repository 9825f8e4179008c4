"""On the same completions, our update equals stock TRL's."""

import json
import math
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from conf_train import load_config
from grpokit.models import head as head_module
from grpokit.rollout.engine import Completion, inference
from grpokit.training import backward, base
from tests.tiny import ROOT, make_tokenizer
from tests.training.stock_gradients import DATASET, Recorder, fixed_completions, lora_model, reward
from train_grpo import ModelTrainer

STOCK_TRL = Path(sys.prefix) / "peers" / "trl-1.14.2"  # `make test` puts it there
COMMON = {
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "max_completion_length": 12,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "logging_steps": 1,
    "gradient_checkpointing": False,
    "seed": 3,
}
OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05}
CASES = {
    **{loss: {"loss_type": loss} for loss in ("dapo", "grpo", "dr_grpo")},
    **{f"{loss} twice": {"loss_type": loss, **OFF_POLICY} for loss in ("dapo", "grpo", "dr_grpo", "sapo", "vespo")},
    "luspo": {"loss_type": "luspo", "importance_sampling_level": "sequence", **OFF_POLICY, "learning_rate": 0.005},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.05, **OFF_POLICY},
    "bnpo": {"loss_type": "bnpo", "per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, **OFF_POLICY},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", **OFF_POLICY, "epsilon": 0.01},
    "kl": {"beta": 0.5},
    "kl twice": {"beta": 0.5, "loss_type": "grpo", **OFF_POLICY},
    "asymmetric, two-sided": {"epsilon_high": 0.1, "delta": 1.15, **OFF_POLICY},
    "one row a pass": {"loss_type": "grpo", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    "a rollout for two steps": {"loss_type": "grpo", "steps_per_generation": 8},
    "two rollouts a step": {"steps_per_generation": 2},
    "whole steps with no signal": {"gradient_accumulation_steps": 1, "max_steps": 8},
    "masked and unscaled": {"mask_truncated_completions": True, "scale_rewards": "none", "temperature": 0.7},
    "checkpointing": {"gradient_checkpointing": True},
    "entropy bonus": {"entropy_coef": 0.1},
    "sliding window": {"architecture": "gemma3"},
    "plain path": {"architecture": "gemma2", "loss_type": "grpo"},
}


@pytest.fixture(autouse=True)
def stock_shuffle(monkeypatch):
    """We seed each step anew. Without that, a rollout is shuffled into the same batches as TRL's."""
    monkeypatch.setattr(base, "set_seed", lambda seed: None)


@dataclass
class FixedEngine:
    """With a `gap` for each length of completion, it reports log-probabilities that far below the model's."""

    model: object
    gap: object

    def generate(self, prompts, sampling):
        pairs = zip(prompts, fixed_completions(prompts), strict=True)
        return [Completion(ids, self.gap and self.logprobs(prompt, ids, sampling)) for prompt, ids in pairs]

    def logprobs(self, prompt, ids, sampling):
        with inference(self.model):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / sampling.temperature
        return (logits.log_softmax(-1)[range(len(ids)), ids] - self.gap(len(ids))).tolist()


def no_gap(length):
    return 0


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    if not STOCK_TRL.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{STOCK_TRL} is missing: run `make test`")
    folder = tmp_path_factory.mktemp("stock")
    cases = json.dumps({name: COMMON | options for name, options in CASES.items()})
    command = [sys.executable, "-m", "tests.training.stock_gradients", cases, folder]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(STOCK_TRL)})
    results = torch.load(folder / "stock.pt")
    assert results["version"] == "1.14.2"
    return results


def run_ours(folder, options, gap=None, recipe_class=ModelTrainer, rewards=(reward,), **keys):
    options = COMMON | options
    recorder, model = Recorder(), lora_model(options.pop("architecture", "llama"), options.pop("lora_dropout", 0.0))
    keys = {"model_name": "-", "train_data_path": "-", "backend": "transformers", "dtype": "float32"} | keys
    recipe = recipe_class(load_config(output_dir=folder, trl_options=options, warmup_ratio=0, **keys))
    recipe.load_rewards = lambda: list(rewards)
    trainer = recipe.make_trainer(model, make_tokenizer(), DATASET)
    trainer.add_callback(recorder)
    trainer.sampler.engine = FixedEngine(model, gap)
    trainer.train()
    return recorder, trainer


@pytest.mark.parametrize(("budget", "gap"), [(40, no_gap), (4096, None)])
@pytest.mark.parametrize("case", CASES)
def test_gradients_and_losses_match_stock_trl(case, budget, gap, stock, tmp_path, monkeypatch):
    monkeypatch.setattr(head_module, "CPU_TILE_LOGITS", 100 * budget)  # several tiles, or one
    ours, trainer = run_ours(tmp_path, CASES[case], gap, max_tokens_per_pass=budget)
    assert (trainer.token_budget is None) == (case in ("entropy bonus", "plain path"))
    assert any(gradient.norm() > 0 for gradient in ours.gradients)
    for gradient, expected in zip(ours.gradients, stock[case]["gradients"], strict=True):
        assert (gradient - expected).norm() <= 1e-4 * expected.norm()
    assert ours.losses == pytest.approx(stock[case]["losses"], abs=1e-5)


@pytest.mark.parametrize(("budget", "releases"), [(10, 2), (4096, 0)])
def test_memory_is_released_only_where_a_prompt_stretches_the_passes(budget, releases, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(backward, "releasing_freed_memory", lambda: nullcontext(calls.append(None)))
    run_ours(tmp_path, {}, max_tokens_per_pass=budget)
    assert len(calls) == releases


def test_groups_with_no_signal_are_skipped_unless_there_is_a_kl_term(tmp_path):
    def skipped(options):
        history = run_ours(tmp_path, options)[1].state.log_history
        return sum(entry.get("skipped_ratio", 0) for entry in history) / 2

    assert skipped({}) >= 0.25
    assert skipped({"beta": 0.1}) == 0


@pytest.mark.parametrize("options", [{}, {"top_entropy_quantile": 0.5}], ids=str)
@pytest.mark.parametrize(("gap", "weight"), [(0.5, math.exp(0.5)), (2.0, 3.0)])
def test_a_sampler_gap_is_recorded_and_corrected_with_a_truncated_weight(gap, weight, options, tmp_path):
    ours, trainer = run_ours(tmp_path, options | {"max_steps": 1}, lambda length: gap)
    expected = weight * run_ours(tmp_path, options | {"max_steps": 1})[0].gradients[0]
    assert (ours.gradients[0] - expected).norm() <= 1e-4 * expected.norm()
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] == pytest.approx(gap, abs=1e-4)


def test_vespo_reshapes_the_gap_of_the_whole_completion(stock, tmp_path):
    ones = {f"vespo_{name}_{sign}": 1.0 for name in ("k", "lambda") for sign in ("pos", "neg")}
    ours, _ = run_ours(tmp_path, {"loss_type": "vespo", "max_steps": 1, **ones}, lambda length: math.log(2) / length)
    expected = 2 * math.exp(1 - 2) * stock["dapo"]["gradients"][0]  # w^k e^(lambda (1 - w)), with w = 2
    assert (ours.gradients[0] - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize(
    "options", [{"lora_dropout": 0.3}, {"architecture": "mixtral", "router_aux_loss_coef": 0.5}], ids=str
)
def test_an_exact_sampler_changes_no_gradient(options, tmp_path):
    ours, expected = (run_ours(tmp_path, options | {"max_steps": 1}, gap)[0].gradients[0] for gap in (no_gap, None))
    assert (ours - expected).norm() <= 1e-4 * expected.norm()
