"""The base of every config: the keys that all parts of a run need, and the rule that a config never changes."""

from copy import copy
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field

from grpokit.config.recipe_keys import WHERE_ABSENT, EpisodeKeys
from grpokit.config.sources_and_rewards import RewardSpec
from grpokit.config.value_types import DataKind, Keys
from grpokit.errors import InputError
from grpokit.storage.migrations import CONFIG_VERSION


class BaseKeys(Keys):
    """The keys that say which recipe a config is for, and that every part of a run may need."""

    config_version: int = Field(CONFIG_VERSION, ge=CONFIG_VERSION, le=CONFIG_VERSION)
    """The version of this file format."""
    recipe: str = ""
    """The recipe that this config is for."""
    seed: int = Field(3407, ge=0, lt=2**31)
    """Seeds the adapter, the data order, the held-out split and sampling."""
    verbose: bool = False
    """Show the libraries' own logs and warnings."""
    trl_options: dict[str, Any] = {}
    """Further options of TRL's config. One that the run would not honour is refused."""
    _untrusted: frozenset[str] = frozenset()
    _is_frozen: bool = False  # it is set after validation, because a validator may fill a key in

    @property
    def untrusted_keys(self) -> frozenset[str]:
        """The keys that came from a run's folder, which may be someone else's. They may not name code to run."""
        return self._untrusted

    @property
    def data_kind(self) -> DataKind:
        return "problems"

    @property
    def samples_in_training(self) -> bool:
        return self.data_kind in ("problems", "prompts")

    @property
    def episode_keys(self) -> EpisodeKeys:
        return EpisodeKeys.model_construct(**{key: getattr(self, key) for key in EpisodeKeys.model_fields})

    def with_keys(self, **keys: object) -> Self:
        """Return a copy with other values, which are not validated. A name that starts with _ is a private one."""
        changed = self.model_copy(update={key: value for key, value in keys.items() if not key.startswith("_")})
        for key in keys.keys() & self.__private_attributes__.keys():
            setattr(changed, key, keys[key])
        return changed

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_frozen and not name.startswith("_"):
            raise InputError(f"{name}: a config cannot be changed. Pass the value to load_config, as {name}=...")
        super().__setattr__(name, value)

    if TYPE_CHECKING:  # The keys that only some recipes have. In any other, they read as `WHERE_ABSENT` says.
        tools: list[RewardSpec]
        environment: RewardSpec | None
        agent: RewardSpec | None
        max_agents: int
        max_turns: int | None
        max_tool_result_length: int
        reward_funcs: list[RewardSpec]
        reward_weights: list[float] | None
        reward_options: dict[str, dict[str, Any]]
        reward_model_name: str | None
        teacher_model_name: str | None
        num_generations: int
        num_iterations: int
        steps_per_round: int
        dynamic_sampling: bool
        dynamic_sampling_rounds: int
        skip_prompts: bool
        skip_prompts_exploration: float
        max_staleness: int
        vision: bool | None
        processor_options: dict[str, Any]
        freeze_vision: bool
        freeze_language: bool
        from_scratch: bool
        model_options: dict[str, Any]
        text_column: list[str]
        max_eval_documents: int
        warm_start: bool | Literal["auto"]
        warm_start_steps: int | None
        reasoning_column: str | None
        require_working: bool | None
        labels: Literal["auto"] | list[str]
        list_labels: bool | None
        auto_steps: bool | None
        min_reward: float | None
        beta: float
        kl_coef: float
        packing: bool
        assistant_only_loss: bool
        eval_measure: str

        @property
        def has_episodes(self) -> bool: ...

        @property
        def own_judge(self) -> object: ...

        @property
        def turn_limit(self) -> int: ...

    else:

        def __getattr__(self, name: str) -> Any:
            return copy(WHERE_ABSENT[name]) if name in WHERE_ABSENT else super().__getattr__(name)
