"""The settings of each recipe. `Config` is GRPO's.

The keys that all recipes share (model, prompts, rollouts, optimiser, schedule, files) come from
`grpokit.SharedConfig`, and those that some share, such as `tools`, from the other groups that are imported below.
`python train_grpo.py --help` lists every key with its default, and so does each other recipe.
"""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from grpokit import (
    AutoKeys,
    DataKind,
    List,
    RewardSpec,
    RolloutKeys,
    RoundKeys,
    SelectionKeys,
    SharedConfig,
    TextKeys,
    VisionKeys,
    read_command_line,
    read_config,
)


class _RewardKeys(RolloutKeys, VisionKeys, SharedConfig):
    reward_funcs: List[RewardSpec] = Field(
        [
            "xmlcount_reward_func",
            "soft_format_reward_func",
            "strict_format_reward_func",
            "int_reward_func",
            "correctness_reward_func",
        ]
    )
    """Names of functions in rewards/, or path/to/file.py:function."""

    @model_validator(mode="before")
    @classmethod
    def _gym_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Give a lone task of reasoning-gym's its own scorer and its own held-out problems."""
        source = values.get("train_data_path")
        if not (isinstance(source, str) and source.startswith("gym:")):
            return values
        defaults: dict[str, Any] = {}
        if not values.keys() & {"eval_data_path", "eval_fraction"}:
            defaults["eval_data_path"] = f"{source}{'&' if '?' in source else '?'}size=200"
        if not values.keys() & {"reward_funcs", "environment", "agent"}:
            defaults |= {"reward_funcs": ["gym_reward_func", "xmlcount_reward_func"], "eval_metric": "gym_reward_func"}
        return defaults | values


class Config(AutoKeys, SelectionKeys, _RewardKeys):
    recipe: Literal["grpo"] = "grpo"
    """The recipe that this config is for."""
    learning_rate: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    """The peak rate. auto: chosen from the model, the adapter and the batch."""
    adam_beta1: float | None = Field(None, ge=0, lt=1)
    """Adam's decay for the mean of the gradient. Unset: 0.9, or less in a short run whose learning_rate is auto."""

    # Advantages
    num_generations: int = Field(8, ge=2)
    """Completions per prompt: the size of a group."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the spread of the group, by that of the batch, or not at all."""

    # Loss
    loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"] = "dapo"
    """Which of TRL's losses to use."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL penalty against the policy that the run started from."""
    epsilon: float = Field(0.2, gt=0)
    """The probability ratio is clipped below at 1 - epsilon."""
    epsilon_high: float | None = Field(None, gt=0)
    """And above at 1 + epsilon_high. Unset: epsilon. For cispo it is the cap itself, and unset is 5."""
    delta: float | None = Field(None, gt=1)
    """Two-sided clipping: the ratio's cap for negative advantages too."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """sequence, with the grpo loss, is GSPO."""
    mask_truncated_completions: bool = False
    """Learn nothing from completions that were cut off."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _scale_as_bool(cls, value: Any) -> str:
        name = str(value).lower()
        return {"true": "group", "yes": "group", "false": "none", "no": "none"}.get(name, name)

    @model_validator(mode="after")
    def _check_episodes(self) -> Self:
        if not (self.reward_funcs or self.own_judge):
            raise ValueError("reward_funcs is empty, so nothing gives a reward. Name at least one")
        return self

    @model_validator(mode="after")
    def _upper_clip(self) -> Self:
        if self.epsilon_high is None:
            self.epsilon_high = 5.0 if self.loss_type == "cispo" else self.epsilon
        return self


class _RoundKeys(RoundKeys, _RewardKeys):
    """For the recipes that sample a round of completions, and then take some steps on it."""

    reward_funcs: List[RewardSpec] = ["correctness_reward_func"]
    """Names of functions in rewards/, or path/to/file.py:function. With a reward model, the default is none."""
    num_generations: int = Field(8, ge=1)
    """Completions per prompt."""

    @model_validator(mode="before")
    @classmethod
    def _reward_model_alone(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"reward_funcs": []} | values if values.get("reward_model_name") else values

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if self.samples_in_training and not (self.reward_funcs or self.reward_model_name or self.own_judge):
            raise ValueError("nothing gives a reward. Set reward_funcs, reward_model_name, environment or agent")
        return self

    @property
    def data_kind(self) -> DataKind:
        return "problems" if self.reward_funcs or self.has_episodes else "prompts"


class _ExampleKeys(SharedConfig):
    """For the recipes that read whole conversations."""

    max_seq_length: int | None = Field(4096, ge=2)
    """Longer conversations are left out, with a warning. Unset: this, or more where the data needs it."""
    packing: bool = True
    """Run a batch as one row, with no padding and shared prefixes once. Examples never see each other."""
    eval_measure: Literal["auto", "perplexity"] = "auto"
    """auto: accuracy where every held-out row has a gold answer, and else the perplexity of the replies."""


class SftConfig(VisionKeys, _ExampleKeys):
    recipe: Literal["sft"] = "sft"
    """The recipe that this config is for."""
    learning_rate: float = Field(2e-4, gt=0)
    """The peak rate. Full fine-tuning wants a tenth of this."""
    assistant_only_loss: bool = True
    """Learn the replies only. false: every token."""
    token_weights: dict[str, float] = {}
    """A text, and the weight of its tokens in the loss wherever it appears. Other tokens weigh 1."""

    @model_validator(mode="after")
    def _check_sft(self) -> Self:
        if "" in self.token_weights or any(weight < 0 for weight in self.token_weights.values()):
            raise ValueError("token_weights has an empty text or a negative weight. Remove it")
        return self

    @property
    def data_kind(self) -> DataKind:
        return "conversations"


class RejectionConfig(_RoundKeys):
    recipe: Literal["rejection"] = "rejection"
    """The recipe that this config is for."""
    learning_rate: float = Field(1e-4, gt=0)
    """The peak rate."""
    min_reward: float = 2.0
    """A completion is accepted from this reward on. correctness_reward_func pays 2."""
    max_kept_per_prompt: int = Field(2, ge=1)
    """Of the accepted completions that differ, keep this many, so that easy problems do not drown hard ones."""


class DpoConfig(_RoundKeys):
    recipe: Literal["dpo"] = "dpo"
    """The recipe that this config is for."""
    max_seq_length: int | None = Field(4096, ge=2)
    """Pairs in which a prompt and a reply are longer are left out. Unset: this, or more where the data needs it."""
    pair_source: Literal["file", "rollouts"] = "file"
    """file: rows with `chosen` and `rejected`. rollouts: each problem's best and worst completion."""
    num_generations: int = Field(8, ge=2)
    """With rollouts: completions per prompt, to choose a pair from."""
    loss_type: Literal["sigmoid", "ipo"] = "sigmoid"
    """sigmoid is DPO's own loss."""
    beta: float = Field(0.1, gt=0)
    """Higher keeps the model nearer to the one that the run started from."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The chance that a pair is labelled the wrong way round (conservative DPO)."""
    nll_weight: float = Field(0.0, ge=0)
    """The weight of an added term: the chosen replies' negative log-likelihood for each token."""

    @model_validator(mode="after")
    def _check_dpo(self) -> Self:
        if self.label_smoothing and self.loss_type == "ipo":
            raise ValueError("label_smoothing is for loss_type: sigmoid, and would do nothing for ipo. Remove it")
        if self.agent:
            raise ValueError("DPO compares two replies to one prompt, and an agent may write several. Use GRPO")
        if (self.reward_model_name or self.has_episodes) and self.pair_source == "file":
            raise ValueError("reward_model_name, tools and environment are for rollouts. Set pair_source: rollouts")
        return self

    @property
    def data_kind(self) -> DataKind:
        return "pairs" if self.pair_source == "file" else super().data_kind


class PpoConfig(_RoundKeys):
    recipe: Literal["ppo"] = "ppo"
    """The recipe that this config is for."""
    num_generations: int = Field(1, ge=1)
    """Completions per prompt. More share their prompt's work."""

    # Rewards
    normalize_rewards: bool = False
    """Shift and scale each round's rewards to mean 0 and spread 1."""
    missing_eos_penalty: float = Field(0.0, ge=0)
    """Taken from the reward of a completion that was cut off."""
    kl_coef: float = Field(0.05, ge=0)
    """The weight of the KL penalty against the policy that the run started from."""
    kl_estimator: Literal["k1", "k3"] = "k1"
    """k1 is the log-ratio. k3 has less variance, and is never negative."""

    # Advantages
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount for each token."""
    lam: float = Field(0.95, ge=0, le=1)
    """GAE's lambda: 0 trusts the value head, and 1 only the rewards."""
    whiten_advantages: bool = True
    """Shift and scale each round's advantages to mean 0 and spread 1."""

    # Loss
    cliprange: float = Field(0.2, gt=0)
    """The probability ratio is clipped this far from 1."""
    cliprange_value: float = Field(0.2, gt=0)
    """A value is clipped this far from what it was at the rollout."""
    vf_coef: float = Field(0.1, gt=0)
    """The weight of the value loss."""
    value_learning_rate: float = Field(3e-4, gt=0)
    """The value head's own rate. It is constant, so that the head learns during the warm-up."""

    @model_validator(mode="after")
    def _no_dropout(self) -> Self:
        if self.lora_dropout:
            raise ValueError("PPO would take dropout's noise for a change of policy, and clip it. Set lora_dropout: 0")
        return self


class DistillConfig(VisionKeys, _ExampleKeys):
    recipe: Literal["distill"] = "distill"
    """The recipe that this config is for."""
    teacher_model_name: str = Field(min_length=1)
    """A hub name, a local folder or a finished run. It needs the student's vocabulary."""
    learning_rate: float = Field(1e-4, gt=0)
    """The peak rate."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """forward_kl covers all that the teacher might say; reverse_kl seeks what it most likes; jsd lies between."""
    distill_temperature: float = Field(1.0, gt=0)
    """Both models' logits are divided by this. `temperature` is for sampling."""
    ce_weight: float = Field(0.0, ge=0, le=1)
    """The share of the loss that is cross-entropy on the data's replies. The rest is the divergence."""
    on_policy_share: float = Field(0.0, ge=0, le=1)
    """The share of the rows whose last reply the student writes itself. At 1, rows need no reply."""

    @model_validator(mode="after")
    def _check_distill(self) -> Self:
        if self.ce_weight and self.on_policy_share == 1:
            raise ValueError("ce_weight needs the data's replies, and on_policy_share: 1 uses none. Lower one")
        return self

    @property
    def data_kind(self) -> DataKind:
        return "prompts" if self.on_policy_share == 1 else "conversations"

    @property
    def samples_in_training(self) -> bool:
        return self.on_policy_share > 0


class PretrainConfig(TextKeys, SharedConfig):
    recipe: Literal["pretrain"] = "pretrain"
    """The recipe that this config is for."""
    full_finetuning: bool = True
    """Train all the weights. false: a LoRA adapter."""
    max_seq_length: int | None = Field(1024, ge=2)
    """Longer documents are split. A step holds as many tokens as its batch of sequences this long."""
    max_completion_length: int = Field(64, ge=1)
    """How far grpokit chat continues a text."""
    max_steps: int = Field(1000, ge=1)
    """Optimiser steps. The text is streamed, and read again if it ends before them."""

    @model_validator(mode="after")
    def _check_pretrain(self) -> Self:
        if self.from_scratch and not self.full_finetuning:
            raise ValueError("from_scratch has no weights to put an adapter on. Set full_finetuning: true")
        if self.model_options and not self.from_scratch:
            raise ValueError("model_options would not fit the trained weights. Set from_scratch: true")
        if self.num_train_epochs != 1:
            raise ValueError("num_train_epochs cannot count text that is streamed. Set max_steps instead")
        return self

    @property
    def data_kind(self) -> DataKind:
        return "text"


def load_config(path: str | os.PathLike[str] | None = None, **overrides: Any) -> Any:
    """Read a YAML file, with overrides on top, as its recipe's class. With no arguments, read the command line."""
    if path is None and not overrides:
        return read_command_line(Config)
    return read_config(Config, path, overrides)
