"""Frozen layers in bfloat16. On a CPU without it, torch works out the same products slowly."""

import json

import pytest
import torch

from grpokit.cpu.bfloat16 import cast_frozen_layers_to_bfloat16, packed_product, product
from grpokit.models import plan
from tests.tiny import assert_same_weights, read_lines, save_model
from tests.training.stock_gradients import lora_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_a_packed_weight_gives_the_same_product(dtype, rows):
    x, weight = torch.randn(rows, 72), torch.randn(100, 72).to(dtype)
    with torch.inference_mode():
        torch.testing.assert_close(packed_product(weight)(x), product(x, weight), rtol=0.01, atol=1e-4)


def test_only_the_frozen_matrices_are_halved():
    cast_frozen_layers_to_bfloat16(model := lora_model("qwen2"))
    halved = {name for name, value in model.named_parameters() if value.dtype == torch.bfloat16}
    assert halved == {
        name for name, x in model.named_parameters() if x.ndim == 2 and not x.requires_grad and "embed" not in name
    }


@pytest.mark.parametrize(
    ("dtype", "speedup", "expected"),
    [("auto", 3.0, True), ("auto", 1.1, False), ("auto", 0.0, False), ("float32", 3.0, False)],
)
def test_auto_takes_them_where_they_are_faster_and_logs_the_gap(train, monkeypatch, dtype, speedup, expected):
    monkeypatch.setattr(plan, "bfloat16_speedup", lambda: speedup)
    run = train(dtype=dtype)
    chosen = json.loads((run / "run.json").read_text())["chosen"]
    assert (chosen["halves_frozen_layers"], chosen["rollout_engine"]) == (expected, "native")
    gap = max(row["sampling/sampling_logp_difference/mean"] for row in read_lines(run / "metrics.jsonl"))
    assert gap < (0.03 if expected else 1e-5)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "mixtral"])
def test_a_run_resumes_bit_for_bit_and_starts_at_no_kl(train, monkeypatch, tmp_path, architecture):
    monkeypatch.setattr(plan, "bfloat16_speedup", lambda: 3.0)
    config = {"model_name": save_model(tmp_path / "m", architecture, tie_word_embeddings=True), "dtype": "auto"}
    config |= {"lr_scheduler_type": "constant", "beta": 0.1}
    assert read_lines(train(**config, max_steps=1) / "metrics.jsonl")[0]["kl"] < 1e-4
    unbroken = train(**config, output_dir=tmp_path / "unbroken")
    monkeypatch.setattr(plan, "bfloat16_speedup", lambda: 1.0)  # a timing on a busy machine changes no run's type
    assert_same_weights(train(**config), unbroken)
