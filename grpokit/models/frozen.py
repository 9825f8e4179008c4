"""The frozen models that some recipes need beside the one they train: a teacher, a reference, a reward model."""

import torch

from grpokit.config.keys import SharedConfig
from grpokit.config.start import resolve_model
from grpokit.errors import InputError
from grpokit.models.adapters import with_saved_adapter
from grpokit.models.source import load_pretrained, read_model_config, read_tokenizer
from grpokit.storage.weights import find_adapter
from grpokit.types import Model, ModelConfig

KEYS = ("teacher_model_name", "reward_model_name")


def config_for(config: SharedConfig, key: str) -> SharedConfig:
    """A config whose model is the one that `key` names."""
    name, adapter = resolve_model(config.option(key), key)
    return config.model_copy(update={"model_name": name, "init_adapter": adapter})


def frozen_model_configs(config: SharedConfig) -> list[ModelConfig]:
    """Their model configs. It refuses one that cannot serve, with no weights loaded."""
    found = {key: read_model_config(config_for(config, key), key) for key in KEYS if config.option(key)}
    if (key := "teacher_model_name") in found:
        own, theirs = read_tokenizer(config).get_vocab(), read_tokenizer(config_for(config, key), key).get_vocab()
        if differing := own.items() ^ theirs.items():
            raise InputError(
                f"{key}: the teacher's vocabulary ({len(theirs):,} tokens) is not the student's ({len(own):,}), as for "
                f"{min(differing)[0]!r}, so their logits cannot be compared. Name a teacher of the student's family, "
                "or have this one write replies for train_sft.py."
            )
    if (shape := found.get("reward_model_name")) and (
        shape.num_labels != 1 or not any("SequenceClassification" in name for name in shape.architectures or ())
    ):
        raise InputError("reward_model_name: that is not a sequence classifier with one output. Name one that is.")
    return list(found.values())


def load_frozen(
    config: SharedConfig, key: str, device: torch.device, dtype: torch.dtype, cls: type | None = None
) -> Model:
    """The model that `key` names, whole on every rank."""
    described = config_for(config, key)
    model = load_pretrained(described, cls, key, dtype=dtype, device_map={"": device})
    if described.init_adapter:
        model = with_saved_adapter(model, find_adapter(described.init_adapter, key)).get_base_model()
    return model.eval().requires_grad_(False)
