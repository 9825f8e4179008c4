"""The keys that only some recipes have, as far as the library reads them. conf_train.py defines and explains each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RecipeKeys:
    """A key that a recipe lacks has the value here, which turns its feature off."""

    # Rewards
    reward_funcs: Sequence[str | Callable[..., Any]] = ()
    reward_weights: Sequence[float] | None = None
    reward_options: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    reward_model_name: str | None = None
    min_reward: float | None = None

    # Rollouts
    num_generations: int = 1
    num_iterations: int = 1
    steps_per_round: int = 1
    on_policy_share: float = 0.0
    dynamic_sampling: bool = False
    dynamic_sampling_rounds: int = 0
    skip_prompts: bool = False
    skip_prompts_exploration: float = 1.0
    max_staleness: int = 0

    # Episodes
    tools: Sequence[str | Callable[..., Any]] = ()
    environment: str | Callable[..., Any] | None = None
    max_turns: int | None = None
    tool_timeout: float = 0.0
    max_tool_result_length: int = 0

    # Losses
    beta: float = 0.0
    kl_coef: float = 0.0
    cliprange: float = 0.0
    value_learning_rate: float = 0.0
    assistant_only_loss: bool = True
    packing: bool = True

    # Models
    teacher_model_name: str | None = None
    from_scratch: bool = False
    model_options: Mapping[str, Any] = field(default_factory=dict)
    vision: bool = False
    freeze_vision: bool = False
    freeze_language: bool = False

    # Data
    text_column: Sequence[str] = ()
    eval_measure: str = "auto"
    max_eval_documents: int | None = None

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def turn_limit(self) -> int:
        return self.max_turns or (8 if self.has_episodes else 1)
