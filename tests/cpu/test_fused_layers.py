from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpokit.cpu.bfloat16 import cast_frozen_layers_to_bfloat16
from grpokit.cpu.fused_layers import fused_layers
from grpokit.forward.packing import PackedRow
from tests.tiny import make_model


def adapted(architecture, **options):
    model = make_model(architecture)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data.uniform_(-1.5, 1.5)
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options)).train()


def gradient_and_kept_bytes(model, context, packed=False):
    torch.manual_seed(0)
    ids, kept = torch.randint(384, (4, 50)), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with context, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        if packed:
            logits = PackedRow(ids.tolist(), model.device).run(model, use_cache=False).logits
            loss = logits.logsumexp(-1).mean()
        else:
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
@pytest.mark.parametrize("packed", [False, True])
def test_gradients_equal_the_models_own(architecture, options, packed):
    model = adapted(architecture, **options)
    model.get_base_model().model.norm.weight.data[0] = 0
    expected, _ = gradient_and_kept_bytes(model, nullcontext(), packed)
    gradient, _ = gradient_and_kept_bytes(model, fused_layers(model), packed)
    assert (gradient - expected).norm() <= 1e-5 * expected.norm()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_in_bfloat16_they_are_as_near_to_float32_as_the_models_own_layers(architecture):
    model = adapted(architecture).bfloat16().float()
    exact, _ = gradient_and_kept_bytes(model, nullcontext(), packed=True)
    cast_frozen_layers_to_bfloat16(model)
    plain, fused = (gradient_and_kept_bytes(model, each, True)[0] for each in (nullcontext(), fused_layers(model)))
    assert (fused - exact).norm() <= min(1.5 * (plain - exact).norm(), 0.03 * exact.norm())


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


def test_a_llama_ignores_a_stray_window_in_its_config_as_transformers_does():
    model = adapted("llama")
    model.config.sliding_window = 4
    plain, fused = (gradient_and_kept_bytes(model, each, True)[0] for each in (nullcontext(), fused_layers(model)))
    assert (fused - plain).norm() <= 1e-5 * plain.norm()
