"""The settings of the GRPO recipe.

The keys that all recipes share (model, prompts, rollouts, optimiser, schedule, files) come from
`grpokit.SharedConfig`. `python train_grpo.py --help` lists every key with its default.
"""

import os
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from grpokit import List, SharedConfig, read_command_line, read_config


class Config(SharedConfig):
    recipe: Literal["grpo"] = "grpo"
    """The recipe that this config is for."""

    # Rewards
    reward_funcs: List[str] = Field(
        [
            "xmlcount_reward_func",
            "soft_format_reward_func",
            "strict_format_reward_func",
            "int_reward_func",
            "correctness_reward_func",
        ],
        min_length=1,
    )
    """Names of functions in rewards/, or path/to/file.py:function."""
    reward_weights: List[float] | None = None
    """One weight for each reward. Unset: all 1."""
    reward_options: dict[str, dict[str, Any]] = {}
    """A reward's name, and its parameters."""

    # Advantages
    num_generations: int = Field(8, ge=2)
    """Completions per prompt: the size of a group."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the spread of the group, by that of the batch, or not at all."""

    # Prompts that teach nothing
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal with groups for other prompts."""
    dynamic_sampling_rounds: int = Field(3, ge=1)
    """How many further rollouts a step may spend on that."""
    skip_prompts: bool = False
    """Before the rollout, replace prompts whose recent groups had no signal."""
    skip_prompts_exploration: float = Field(0.5, gt=0, le=1)
    """After n such groups in a row, a prompt is still tried with this probability to the power n."""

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
    num_iterations: int = Field(1, ge=1)
    """Updates per rollout."""
    mask_truncated_completions: bool = False
    """Learn nothing from completions that were cut off."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _scale_as_bool(cls, value: Any) -> str:
        name = str(value).lower()
        return {"true": "group", "yes": "group", "false": "none", "no": "none"}.get(name, name)

    @model_validator(mode="after")
    def _check_grpo(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            raise ValueError(
                f"reward_weights has {len(self.reward_weights)} values for {len(self.reward_funcs)} rewards. "
                "Give one for each name in reward_funcs"
            )
        if self.epsilon_high is None:
            self.epsilon_high = 5.0 if self.loss_type == "cispo" else self.epsilon
        return self


def load_config(path: str | os.PathLike[str] | None = None, **overrides: Any) -> Config:
    """Read a YAML file, with overrides on top. With no arguments, read the command line."""
    if path is None and not overrides:
        return read_command_line(Config)
    return read_config(Config, path, overrides)
