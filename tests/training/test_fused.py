import json
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpokit.training.fused import fused_layers
from tests.tiny import make_model, read_lines


def adapted(architecture, **options):
    model = make_model(architecture)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data.uniform_(-1.5, 1.5)
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options)).train()


def gradient_and_kept_bytes(model, context):
    torch.manual_seed(0)
    ids, kept = torch.randint(384, (4, 50)), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with context, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(ids, labels=ids).loss
    grads = torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return torch.cat([grad.flatten() for grad in grads]), sum(kept.values())


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((architecture, {}) for architecture in ("llama", "mistral", "qwen2", "qwen3", "gemma3")),
        ("llama", {"lora_dropout": 0.2}),
        ("llama", {"target_modules": ["down_proj"]}),
        ("llama", {"modules_to_save": ["input_layernorm"]}),
    ],
)
def test_gradients_equal_the_models_own(architecture, options):
    model = adapted(architecture, **options)
    model.get_base_model().model.norm.weight.data[0] = 0
    expected, _ = gradient_and_kept_bytes(model, nullcontext())
    gradient, _ = gradient_and_kept_bytes(model, fused_layers(model))
    assert (gradient - expected).norm() <= 1e-5 * expected.norm()
    assert not any("forward" in vars(module) for module in model.modules())


def test_less_is_kept_for_the_backward_pass():
    model = adapted("llama")
    plain, fused = (gradient_and_kept_bytes(model, context)[1] for context in (nullcontext(), fused_layers(model)))
    tokens, layers, width, mlp_width = 200, 2, 64, 128
    assert plain - fused >= 4 * tokens * layers * (2 * mlp_width + width)


def test_autocast_gets_the_models_own_layers():
    model = adapted("llama")
    with torch.autocast("cpu", cache_enabled=False):
        plain, fused = (gradient_and_kept_bytes(model, context)[0] for context in (nullcontext(), fused_layers(model)))
    assert torch.equal(plain, fused)


def test_backward_products_in_bfloat16_round_the_gradient_and_leave_the_forward_pass_exact():
    model, ids = adapted("qwen2"), torch.arange(40)[None]
    exact, rounded = (gradient_and_kept_bytes(model, fused_layers(model, rounds))[0] for rounds in (False, True))
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.02
    with fused_layers(model):
        logits = model(ids).logits
    with fused_layers(model, bfloat16_backward=True):
        assert model(ids).logits.equal(logits)


@pytest.mark.parametrize(
    ("dtype", "cpu", "expected"),
    [
        ("auto", {"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, True),
        ("auto", {"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, False),
        ("auto", {"cpu_name": "AMD EPYC", "avx512_bf16": True, "amx_bf16": False}, True),
        ("auto", {"cpu_name": "Apple M2"}, False),
        ("float32", {"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, False),
    ],
)
def test_auto_takes_them_where_they_are_faster(train, monkeypatch, dtype, cpu, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    run = train(dtype=dtype)
    assert json.loads((run / "run.json").read_text())["chosen"]["bfloat16_backward"] == expected
    assert max(row["sampling/sampling_logp_difference/max"] for row in read_lines(run / "metrics.jsonl")) < 1e-4
