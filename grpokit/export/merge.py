"""Merge an adapter into full-precision weights, and have the result carry its prompt and its end tokens."""

from dataclasses import replace

import torch
from transformers import GenerationConfig

from grpokit.config.shared_config import SharedConfig
from grpokit.models.adapters import with_saved_adapter
from grpokit.models.backends import load_base
from grpokit.models.plan import make_plan
from grpokit.models.source import load_pretrained, read_model_config
from grpokit.runs.trained_model import outside_training
from grpokit.types import Model, ModelConfig


def load_whole(name: str, config: SharedConfig, dtype: torch.dtype = torch.float32) -> Model:
    return load_pretrained(config.model_copy(update={"model_name": name}), dtype=dtype)


def _base_as_trained(config: SharedConfig) -> Model:
    """Return the base in float32, with the rounding of its quantised weights, which the adapter has learnt around."""
    if not (config.load_in_4bit or config.load_in_8bit or is_quantised(read_model_config(config))):
        return load_whole(config.model_name, config)
    plan = replace(make_plan(outside_training(config)), dtype="float32")
    model = load_base(config, plan).dequantize(torch.float32).cpu()
    model._weight_conversions = None  # they describe the quantised files, and saving would try to undo them
    return model


def is_quantised(model_config: ModelConfig) -> bool:
    return bool(getattr(model_config, "quantization_config", None))


def merged_model(base: str | None, config: SharedConfig, end_tokens: tuple[int, ...]) -> Model:
    """Merge in float32, because 4 bits could not hold the update, and 16 can round it away."""
    model = load_whole(base, config) if base else _base_as_trained(config)
    if config.init_adapter:
        model = with_saved_adapter(model, config.init_adapter).merge_and_unload()
    model.config.use_cache = True
    model.generation_config = GenerationConfig(  # none of the base model's defaults applied in training
        eos_token_id=list(end_tokens),
        bos_token_id=model.generation_config.bos_token_id,
        pad_token_id=model.generation_config.pad_token_id,
        suppress_tokens=config.suppress_tokens or None,
        max_new_tokens=config.max_completion_length,
    )
    return model
