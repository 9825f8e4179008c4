"""The frozen models that some recipes need beside the one they train: a teacher, a reference, a reward model."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from grpokit.config.keys import SharedConfig
from grpokit.config.start import resolve_model
from grpokit.data.tokens import PromptCodec
from grpokit.errors import InputError
from grpokit.models.source import load_pretrained, read_model_config, read_tokenizer
from grpokit.storage.weights import find_adapter

KEYS = ("teacher_model_name", "reward_model_name")


def _described(config: SharedConfig, key: str) -> SharedConfig:
    """A config whose model is the one that `key` names."""
    name, adapter = resolve_model(config.option(key), key)
    return config.model_copy(update={"model_name": name, "init_adapter": adapter})


def frozen_model_configs(config: SharedConfig) -> list[Any]:
    """Their model configs. It refuses one that cannot serve, with no weights loaded."""
    found = {key: read_model_config(_described(config, key), key) for key in KEYS if config.option(key)}
    if (key := "teacher_model_name") in found:
        own, theirs = read_tokenizer(config).get_vocab(), read_tokenizer(_described(config, key), key).get_vocab()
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


def load_frozen(config: SharedConfig, key: str, device: Any, dtype: Any, cls: Any = None) -> Any:
    """The model that `key` names, whole on every rank."""
    described = _described(config, key)
    model = load_pretrained(described, cls, key, dtype=dtype, device_map={"": device})
    if described.init_adapter:
        model = PeftModel.from_pretrained(model, find_adapter(described.init_adapter, key)).get_base_model()
    return model.eval().requires_grad_(False)


class RewardModel:
    """A reward function: a classifier's score for the conversation, in that model's own chat template."""

    def __init__(self, config: SharedConfig, device: Any, dtype: Any) -> None:
        key = "reward_model_name"
        self._codec = PromptCodec(read_tokenizer(_described(config, key), key), config)
        self._model = load_frozen(config, key, device, dtype, AutoModelForSequenceClassification)
        context = getattr(self._model.config, "max_position_embeddings", None) or 1 << 20
        self._limit = min(context, self._codec.tokenizer.model_max_length)

    def _encode(self, conversation: list[Any]) -> list[int]:
        tokenizer = self._codec.tokenizer
        if tokenizer.chat_template:
            ids = self._codec.encode([conversation], whole=True)[0]
        else:  # as an encoder is trained: the question and the reply, as a pair
            ids = tokenizer(conversation[-2]["content"], conversation[-1]["content"])["input_ids"]
        return ids[:1] + ids[1:][1 - self._limit :]  # where it is too long, the reply matters most

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        whole = [self._encode(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        # One at a time, because classifiers differ in how they find the last token among padding.
        return [self._model(torch.tensor([ids], device=self._model.device)).logits.item() for ids in whole]


_in_use: WeakValueDictionary[str, RewardModel] = WeakValueDictionary()


def reward_model(config: SharedConfig, device: Any, dtype: Any) -> RewardModel:
    """Training and its held-out scores share one."""
    name = config.option("reward_model_name")
    _in_use[name] = model = _in_use.get(name) or RewardModel(config, device, dtype)
    return model
