"""The frozen models that some recipes need beside the one they train: a teacher, a reference, a reward model."""

import torch

from grpokit.config.earlier_runs import resolve_model
from grpokit.config.shared_config import SharedConfig
from grpokit.errors import InputError
from grpokit.models.adapters import with_saved_adapter
from grpokit.models.source import load_pretrained, read_model_config, read_tokenizer
from grpokit.storage.saved_weights import find_adapter
from grpokit.types import Model, ModelConfig

KEYS = ("teacher_model_name", "reward_model_name")


def config_for(config: SharedConfig, name: str, key: str) -> SharedConfig:
    """Return a config whose model is the one with this name, which may be a run. `key` names it in errors."""
    base, adapter = resolve_model(name, key)
    return config.model_copy(update={"model_name": base, "init_adapter": adapter})


def check_vocabulary(config: SharedConfig, teacher: str, key: str) -> None:
    loaded = read_tokenizer(config), read_tokenizer(config_for(config, teacher, key), key)
    own, theirs = (getattr(processor, "tokenizer", processor).get_vocab() for processor in loaded)
    differing = own.items() ^ theirs.items()
    if differing:
        raise InputError(
            f"{key}: the teacher's vocabulary ({len(theirs):,} tokens) is not the student's ({len(own):,}), as for "
            f"{min(differing)[0]!r}, so their logits cannot be compared. Name a teacher of the student's family, "
            "or have this one write replies for train_sft.py."
        )


def frozen_model_configs(config: SharedConfig) -> list[ModelConfig]:
    """Return the configs of the teacher and the reward model, and refuse one that cannot serve."""
    names = {key: name for key in KEYS if (name := getattr(config, key))}
    found = {key: read_model_config(config_for(config, name, key), key) for key, name in names.items()}
    if config.teacher_model_name:
        check_vocabulary(config, config.teacher_model_name, "teacher_model_name")
    if reward_config := found.get("reward_model_name"):
        is_classifier = reward_config.num_labels == 1 and any(
            "SequenceClassification" in name for name in reward_config.architectures or ()
        )
        if not is_classifier:
            raise InputError("reward_model_name: that is not a sequence classifier with one output. Name one that is.")
    return list(found.values())


def load_frozen(
    config: SharedConfig, name: str, key: str, device: torch.device, dtype: torch.dtype, cls: type | None = None
) -> Model:
    """Load a model that is not trained, whole on every rank."""
    frozen_config = config_for(config, name, key)
    model = load_pretrained(frozen_config, cls, key, dtype=dtype, device_map={"": device})
    if frozen_config.init_adapter:
        model = with_saved_adapter(model, find_adapter(frozen_config.init_adapter, key)).get_base_model()
    return model.eval().requires_grad_(False)
