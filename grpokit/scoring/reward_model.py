"""A sequence classifier as a reward."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers import AutoModelForSequenceClassification

from grpokit.config.keys import SharedConfig
from grpokit.data.tokens import PromptCodec
from grpokit.models.frozen import config_for, load_frozen
from grpokit.models.source import read_tokenizer


class RewardModel:
    """A reward function: a classifier's score for the conversation, in that model's own chat template."""

    def __init__(self, config: SharedConfig, device: torch.device, dtype: torch.dtype) -> None:
        key = "reward_model_name"
        self._codec = PromptCodec(read_tokenizer(config_for(config, key), key), config)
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


def reward_model(config: SharedConfig, device: torch.device, dtype: torch.dtype) -> RewardModel:
    """Training and its held-out scores share one."""
    name = str(config.recipe_keys.reward_model_name)
    _in_use[name] = model = _in_use.get(name) or RewardModel(config, device, dtype)
    return model
