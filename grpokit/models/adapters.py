"""Describe and load LoRA adapters, in PEFT's standard format."""

import json
from pathlib import Path
from typing import Any

from grpokit.config.keys import DEFAULT_TARGET_MODULES, SharedConfig
from grpokit.console import note
from grpokit.errors import InputError, first_line, suggest
from grpokit.storage.weights import WEIGHTS, find_adapter
from grpokit.types import Model

LINEAR = ("Linear", "Linear4bit", "Linear8bitLt", "Conv1D")
# What else decides an adapter's shape and arithmetic.
_INHERITED = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "layers_to_transform", "modules_to_save")


def _target_modules(model: Model, wanted: list[str]) -> list[str]:
    head = model.get_output_embeddings()
    paths = [path for path, module in model.named_modules() if module is not head and type(module).__name__ in LINEAR]
    names = sorted({path.rpartition(".")[2] for path in paths})
    missing = [name for name in wanted if not any(f".{path}".endswith(f".{name}") for path in paths)]
    if wanted == ["all-linear"]:
        return names
    if missing and wanted == DEFAULT_TARGET_MODULES:
        note(
            f"lora_target_modules: this model names its projections differently, so these are used: {', '.join(names)}."
        )
        return names
    if missing:
        raise InputError(
            f"lora_target_modules: {missing[0]} is not a layer that can take an adapter.{suggest(missing[0], names)} "
            f"Choose among: {', '.join(names)}."
        )
    return wanted


def frozen_parts(model: Model, config: SharedConfig) -> list[Model]:
    """Of a model that takes images."""
    if not config.recipe_keys.vision:
        return []
    encoder, decoder = model.get_encoder("image"), model.get_decoder()
    if model in (encoder, decoder):
        raise InputError("vision: this model does not say which part reads images and which text. Name another.")
    language = [decoder, model.get_output_embeddings()] if config.recipe_keys.freeze_language else []
    return [encoder, *language] if config.recipe_keys.freeze_vision else language


def _vision_targets(model: Model, config: SharedConfig) -> list[str]:
    """`lora_target_modules` in the language model, and every linear layer outside it, less the frozen parts."""
    left_out = {
        module for part in [*frozen_parts(model, config), model.get_output_embeddings()] for module in part.modules()
    }
    language = set(model.get_decoder().modules())
    wanted = tuple(f".{name}" for name in _target_modules(model.get_decoder(), config.lora_target_modules))
    targets = [
        path
        for path, module in model.named_modules()
        if type(module).__name__ in LINEAR and module not in left_out
        if module not in language or path.endswith(wanted)
    ]
    if not targets:
        raise InputError("freeze_vision and freeze_language leave this model nothing to train. Turn one off.")
    return targets


def saved_options(adapter: str) -> dict[str, Any]:
    """Those of `lora_options` that a saved adapter decides. AdaLoRA's loads as a plain one of its starting rank."""
    file = find_adapter(adapter) / "adapter_config.json"
    try:
        saved = json.loads(file.read_text(encoding="utf-8"))
        options = {key: saved[key] for key in ("lora_alpha", "target_modules")} | {
            "r": saved.get("init_r") or saved["r"]
        }
    except (ValueError, KeyError) as error:
        raise InputError(
            f"{file} does not describe a LoRA adapter ({first_line(error)}). Name one that does."
        ) from None
    return options | {key: saved[key] for key in _INHERITED if saved.get(key)}


def lora_options(model: Model, config: SharedConfig) -> dict[str, Any]:
    """The arguments that PEFT's `LoraConfig` and Unsloth's `get_peft_model` have in common."""
    options: dict[str, Any] = {"lora_dropout": config.lora_dropout, "bias": "none"}
    if config.init_adapter:
        saved = saved_options(config.init_adapter)
        note(f"Rank {saved['r']}, alpha {saved['lora_alpha']} and the target modules come from {config.init_adapter}.")
        return options | saved
    vision = config.recipe_keys.vision
    targets = _vision_targets(model, config) if vision else _target_modules(model, config.lora_target_modules)
    return options | {"r": config.lora_rank, "lora_alpha": config.lora_alpha, "target_modules": targets}


def load_adapter_weights(model: Model, folder: Path) -> None:
    """Load weights into the model's adapter, all of them or none."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = load_file(folder / WEIGHTS)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{folder / WEIGHTS} is damaged ({first_line(error)}). Use a whole copy.") from None
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    for name in [name for name in weights if name.endswith(".lora_E") and name not in expected]:  # AdaLoRA's
        layer, scales = name.removesuffix("E"), weights.pop(name)
        weights[f"{layer}A.weight"], weights[f"{layer}B.weight"] = (
            weights.pop(f"{layer}A") * scales,
            weights.pop(f"{layer}B"),
        )
    for name in expected.keys() | weights.keys():
        if name not in weights or name not in expected or weights[name].shape != expected[name].shape:
            raise InputError(f"{folder} is an adapter for another model ({name} differs). Set model_name to its base.")
    set_peft_model_state_dict(model, weights)
