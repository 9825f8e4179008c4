"""On the same completions, our update equals stock TRL's."""

import json
import math
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import grpokit
from grpokit.cpu.bfloat16 import cast_frozen_layers_to_bfloat16
from grpokit.forward import chunked_head as head_module
from grpokit.training import step, update
from tests.tiny import ROOT
from tests.training import fixed_runs
from tests.training.fixed_runs import COMMON, assert_close, no_gap, run_ours
from train_grpo import ModelTrainer

STOCK_TRL = Path(sys.prefix) / "peers" / "trl-1.14.2"  # `make test` puts it there
OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05}
ONE_PASS = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
METRIC_CASES = ["kl twice", "gspo", "cispo"]
CASES = {
    **{loss: {"loss_type": loss} for loss in ("dapo", "grpo", "dr_grpo")},
    **{f"{loss} twice": {"loss_type": loss, **OFF_POLICY} for loss in ("dapo", "grpo", "dr_grpo", "sapo", "vespo")},
    "luspo": {"loss_type": "luspo", "importance_sampling_level": "sequence", **OFF_POLICY, "learning_rate": 0.005},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.05, **OFF_POLICY},
    "bnpo": {"loss_type": "bnpo", **ONE_PASS, **OFF_POLICY},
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
    "adaptive entropy": {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 9.0, "max_steps": 3},
    "high-entropy tokens": {"top_entropy_quantile": 0.5, "loss_type": "bnpo"},
    "router": {"architecture": "mixtral", "router_aux_loss_coef": 0.5},
    "off-policy mask": {"off_policy_mask_threshold": 0.01, "loss_type": "dr_grpo", **OFF_POLICY},
    "plain kl, scaled by batch": {"beta": 0.5, "use_bias_correction_kl": False, "scale_rewards": "batch", **OFF_POLICY},
    "two rewards": {"reward_weights": [1.0, 3.0]},
    "normalised apart": {"reward_weights": [1.0, 3.0], "multi_objective_aggregation": "normalize_then_sum"},
    "a step across rollouts and epochs": {"steps_per_generation": 3, "max_steps": 3},
    "sliding window": {"architecture": "gemma3"},
    "plain path": {"architecture": "gemma2", "loss_type": "grpo"},
}


@pytest.fixture(autouse=True)
def stock_shuffle(monkeypatch):
    """We seed each step anew. Without that, a rollout is shuffled into the same batches as TRL's."""
    monkeypatch.setattr(step, "set_seed", lambda seed: None)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    if not STOCK_TRL.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{STOCK_TRL} is missing: run `make test`")
    folder = tmp_path_factory.mktemp("stock")
    one_pass = {f"{name}, one pass": CASES[name] | ONE_PASS for name in METRIC_CASES}
    cases = json.dumps(
        {
            name: COMMON | options
            for name, options in (CASES | one_pass | {"bfloat16": CASES["dapo"] | {"bfloat16": True}}).items()
        }
    )
    command = [sys.executable, "-m", "tests.training.stock_gradients", cases, folder]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(STOCK_TRL)})
    results = torch.load(folder / "stock.pt")
    assert results["version"] == "1.14.2"
    return results


@pytest.mark.parametrize(("budget", "gap"), [(40, no_gap), (4096, None)])
@pytest.mark.parametrize("case", CASES)
def test_gradients_and_losses_match_stock_trl(case, budget, gap, stock, tmp_path, monkeypatch):
    monkeypatch.setattr(head_module, "CPU_TILE_LOGITS", 100 * budget)  # several tiles, or one
    ours, trainer = run_ours(tmp_path, CASES[case], gap, max_tokens_per_pass=budget)
    assert (trainer.token_budget is None) == ("entropy" in case or case in ("router", "plain path"))
    assert any(gradient.norm() > 0 for gradient in ours.gradients)
    for gradient, expected in zip(ours.gradients, stock[case]["gradients"], strict=True):
        assert_close(gradient, expected)
    assert ours.losses == pytest.approx(stock[case]["losses"], abs=1e-5)


class HandingOver(ModelTrainer):
    def advantages(self, rewards, totals):
        return grpokit.trl_advantages(rewards, totals, self.args)

    def loss(self, logprobs, rows):
        return rows.trl_loss(logprobs)


@pytest.mark.parametrize("case", ["dapo twice", "bnpo", "kl twice", "plain kl, scaled by batch", "masked and unscaled"])
def test_a_recipe_that_hands_over_to_trl_has_trls_gradient(case, stock, tmp_path):
    ours, trainer = run_ours(tmp_path, CASES[case], recipe_class=HandingOver)
    for gradient, expected in zip(ours.gradients, stock[case]["gradients"], strict=True):
        assert_close(gradient, expected)
    assert trainer.state.log_history[0]["reward_std"] == pytest.approx(stock[case]["logs"][0]["reward_std"])


@pytest.mark.parametrize("case", METRIC_CASES)
def test_where_no_row_is_skipped_the_metrics_are_trls(case, stock, tmp_path):
    class Unskipped(ModelTrainer):
        def loss(self, logprobs, rows):
            return super().loss(logprobs, rows) + 1e-12 * logprobs.sum(1)

    history = run_ours(tmp_path, CASES[case] | ONE_PASS, recipe_class=Unskipped, max_tokens_per_pass=4096)[
        1
    ].state.log_history
    for ours, theirs in zip(history, stock[f"{case}, one pass"]["logs"], strict=False):
        expected = {name: value for name, value in theirs.items() if name not in ("step_time", "frac_reward_zero_std")}
        assert {name: ours.get(name) for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("mode", "gap", "weight"),
    [("token_mask", 0.5, math.exp(0.5)), ("token_mask", 2, 0), ("sequence_truncate", 2, 3), ("sequence_mask", 2, 0)],
)
def test_trls_other_corrections_apply_to_any_engine(mode, gap, weight, stock, tmp_path):
    ours, _ = run_ours(tmp_path, {"max_steps": 1, "vllm_importance_sampling_mode": mode}, lambda length: gap)
    assert_close(ours.gradients[0], weight * stock["dapo"]["gradients"][0])


@pytest.mark.parametrize(("budget", "releases"), [(10, 2), (4096, 0)])
def test_memory_is_released_only_where_a_prompt_stretches_the_passes(budget, releases, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(update, "releasing_freed_memory", lambda: nullcontext(calls.append(None)))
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
    assert_close(ours.gradients[0], expected)
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] == pytest.approx(gap, abs=1e-4)


def test_vespo_reshapes_the_gap_of_the_whole_completion(stock, tmp_path):
    ones = {f"vespo_{name}_{sign}": 1.0 for name in ("k", "lambda") for sign in ("pos", "neg")}
    ours, _ = run_ours(tmp_path, {"loss_type": "vespo", "max_steps": 1, **ones}, lambda length: math.log(2) / length)
    expected = 2 * math.exp(1 - 2) * stock["dapo"]["gradients"][0]  # w^k e^(lambda (1 - w)), with w = 2
    assert_close(ours.gradients[0], expected)


@pytest.mark.parametrize(
    "options", [{"lora_dropout": 0.3}, {"architecture": "mixtral", "router_aux_loss_coef": 0.5}], ids=str
)
def test_an_exact_sampler_changes_no_gradient(options, tmp_path):
    ours, expected = (run_ours(tmp_path, options | {"max_steps": 1}, gap)[0].gradients[0] for gap in (no_gap, None))
    assert_close(ours, expected)


def test_bfloat16_layers_are_no_further_from_float32_than_stock_trls_bfloat16(stock, tmp_path, monkeypatch):
    cast_frozen_layers_to_bfloat16(model := fixed_runs.lora_model("llama"))
    monkeypatch.setattr(fixed_runs, "lora_model", lambda *_: model)
    (ours, _), exact = run_ours(tmp_path, CASES["dapo"]), stock["dapo"]["gradients"][0]
    assert 0 < (ours.gradients[0] - exact).norm() <= (stock["bfloat16"]["gradients"][0] - exact).norm()
