"""A sequence classifier as a reward."""

from weakref import WeakValueDictionary

import torch
from transformers import AutoModelForSequenceClassification

from grpokit.config.base_keys import BaseKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.data.prompts import Messages
from grpokit.models.frozen import config_for, load_frozen
from grpokit.models.source import read_tokenizer
from grpokit.scoring.rewards import Reward
from grpokit.tokens.chat_template import PromptCodec
from grpokit.types import Model, Tokenizer

KEY = "reward_model_name"


class RewardModel:
    """A reward function: a classifier's score for the conversation, in that model's own chat template."""

    def __init__(self, model: Model, tokenizer: Tokenizer, config: BaseKeys) -> None:
        self._model = model
        self._codec = PromptCodec(tokenizer, config)
        context = getattr(model.config, "max_position_embeddings", None) or 1 << 20
        self._limit = min(context, self._codec.tokenizer.model_max_length)

    def _encode(self, conversation: Messages | str) -> list[int]:
        tokenizer = self._codec.tokenizer
        if isinstance(conversation, str):
            ids = tokenizer(conversation, add_special_tokens=False)["input_ids"]
        elif tokenizer.chat_template:
            ids = self._codec.encode([conversation], whole=True)[0]
        else:  # an encoder is trained on the question and the reply as a pair
            ids = tokenizer(conversation[-2]["content"], conversation[-1]["content"])["input_ids"]
        # A conversation that is too long keeps its first token and its end, because the reply matters most.
        return ids[:1] + ids[1:][1 - self._limit :]

    @torch.no_grad()
    def __call__(self, prompts: list[Messages], completions: list[Messages]) -> list[float]:
        whole = [self._encode(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        # One at a time, because classifiers differ in how they find the last token among padding.
        return [self._model(torch.tensor([ids], device=self._model.device)).logits[0, 0].item() for ids in whole]


_in_use: WeakValueDictionary[str, Reward] = WeakValueDictionary()


def reward_model(config: SharedConfig, device: torch.device, dtype: torch.dtype) -> Reward:
    """Load the reward model that the config names. Training and its held-out scores share it."""
    name = str(config.reward_model_name)
    reward = _in_use.get(name)
    if not reward:
        model = load_frozen(config, name, KEY, device, dtype, AutoModelForSequenceClassification)
        function = RewardModel(model, read_tokenizer(config_for(config, name, KEY), KEY), config)
        reward = Reward("reward_model", function)
        _in_use[name] = reward
    return reward
