"""The groups of keys that only some recipes have, and that the library reads. conf_train.py gives them to each."""

from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from grpokit.config.sources_and_rewards import Name, RewardSpec
from grpokit.config.value_types import Keys, List


class EpisodeKeys(Keys):
    """The keys that say what answers the model, so that a rollout has several turns."""

    tools: List[RewardSpec] = []
    """Functions that the model may call: names in tools/, or path/to/file.py:function."""
    environment: RewardSpec | None = None
    """A class, named in the same way. Each rollout has an instance. With one, the default reward_funcs are none."""
    agent: RewardSpec | None = None
    """A function that makes one attempt at a problem through OpenAI's API, named in the same way."""
    max_agents: int = Field(32, ge=1, le=1024)
    """How many attempts of the agent each rank runs at once. Their calls are sampled together."""
    max_turns: int | None = Field(None, ge=1)
    """How many times the model may speak in one rollout. Unset: 8 with tools, an environment or an agent."""
    tool_timeout: float = Field(60.0, gt=0)
    """The seconds that one call of a tool, or of an environment's method, may take; or an agent between calls."""
    max_tool_result_length: int = Field(2000, ge=1)
    """The characters of a tool's result, or of an environment's message, that the model sees."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    @property
    def own_judge(self) -> object:
        """The environment or the agent, either of which may give a reward of its own."""
        return self.environment or self.agent

    @property
    def turn_limit(self) -> int:
        return self.max_turns or (8 if self.has_episodes else 1)


class RolloutKeys(EpisodeKeys):
    """The keys of every recipe that samples groups and scores them."""

    reward_funcs: List[RewardSpec] = []
    """Names of functions in rewards/, or path/to/file.py:function."""
    reward_weights: List[float] | None = None
    """One weight for each reward. Unset: all 1."""
    reward_options: dict[str, dict[str, Any]] = {}
    """A reward's name, and its parameters."""
    num_generations: int = Field(1, ge=1)
    """Completions per prompt: the size of a group."""
    num_iterations: int = Field(1, ge=1)
    """Passes over each round of rollouts."""

    @model_validator(mode="before")
    @classmethod
    def _environment_alone(cls, values: dict[str, object]) -> dict[str, object]:
        """Drop the default rewards and system prompt, whose format no environment or agent asks for."""
        is_alone = values.get("agent") or (values.get("environment") and "reward_funcs" not in values)
        return {"reward_funcs": [], "system_prompt": ""} | values if is_alone else values

    @model_validator(mode="after")
    def _check_rollouts(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            raise ValueError(
                f"reward_weights has {len(self.reward_weights)} values for {len(self.reward_funcs)} rewards. "
                "Give one for each name in reward_funcs"
            )
        if (self.max_turns or 1) > 1 and not self.has_episodes:
            raise ValueError("max_turns needs something that answers the model. Set tools, environment or agent")
        defaults = EpisodeKeys.model_construct()
        if self.agent and (
            self.tools or self.environment or self.max_tool_result_length != defaults.max_tool_result_length
        ):
            raise ValueError("an agent runs its own tools. Remove tools, environment and max_tool_result_length")
        if not self.agent and self.max_agents != defaults.max_agents:
            raise ValueError("max_agents is for an agent. Set agent, or remove it")
        return self


class RoundKeys(RolloutKeys):
    """The keys of the recipes that sample a round of completions, and then take some steps on it."""

    reward_model_name: str | None = None
    """A sequence classifier with one output, whose score is added to the reward."""
    steps_per_round: int = Field(1, ge=1)
    """A round samples for this many steps at once, and is split between them."""


class SelectionKeys(Keys):
    """The keys that say which problems are sampled, and when."""

    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal with groups for other prompts."""
    dynamic_sampling_rounds: int = Field(3, ge=1)
    """How many further tries a round may spend on that."""
    skip_prompts: bool = False
    """Before sampling, replace prompts whose recent groups had no signal."""
    skip_prompts_exploration: float = Field(0.5, gt=0, le=1)
    """After n such groups in a row, a prompt is still tried with this probability to the power n."""
    max_staleness: int = Field(0, ge=0, le=1)
    """1: sample the next round before learning from this one, so that rewards work during the rest of the step."""


def _is(given: object, truth: bool) -> bool:
    """Say whether a value that is yet to be validated means `truth`. From the command line it comes as text."""
    with suppress(ValidationError):
        return TypeAdapter(bool).validate_python(given) is truth
    return False


class VisionKeys(Keys):
    """The keys of a recipe that takes images."""

    vision: bool | None = None
    """The model is loaded with its vision tower. Unset: where a row has an `image` or `images`."""
    processor_options: dict[str, Any] = {}
    """Options of the model's processor, such as {do_image_splitting: false} or {max_pixels: 200704}."""
    freeze_vision: bool = True
    """Leave the image encoder as it is. In a recipe that samples, that includes what joins it to the language model."""
    freeze_language: bool = False
    """Leave the language model as it is."""

    @model_validator(mode="before")
    @classmethod
    def _imply_vision(cls, values: dict[str, Any]) -> dict[str, Any]:
        has_image_keys = (
            values.get("processor_options")
            or _is(values.get("freeze_language"), True)
            or _is(values.get("freeze_vision"), False)
        )
        if not has_image_keys:
            return values
        if _is(values.get("vision"), False):
            raise ValueError("processor_options, freeze_vision and freeze_language are for images. Set vision: true")
        return values | {"vision": True}


class TextKeys(Keys):
    """The keys of a recipe that learns from plain text."""

    from_scratch: bool = False
    """Take only model_name's config and tokenizer, and start from random weights."""
    model_options: dict[str, Any] = {}
    """With from_scratch: changes to that config, such as {num_hidden_layers: 4}."""
    text_column: List[str] = Field(["text"], min_length=1)
    """The column that holds a document, or several to join."""
    max_eval_documents: int = Field(256, ge=1)
    """Perplexity is measured on this many held-out documents, at most."""


class AutoKeys(Keys):
    """The keys of a recipe that sets by itself what the user left unset. auto_rules.py has the rules."""

    warm_start: bool | Literal["auto"] = "auto"
    """Begin with supervised steps. auto: on labels, spans and forms, and where too few first rollouts are right."""
    warm_start_steps: int | None = Field(None, ge=1)
    """How many. Unset: until validation stops improving."""
    reasoning_column: Name | None = None
    """The column with each row's working, for the warm start. Unset: one that leads to the rows' answers."""
    require_working: bool | None = None
    """A reply with no working counts below the others. Unset: where it is asked for, and the answer takes it."""
    labels: Literal["auto"] | List[Name] = "auto"
    """The possible answers. Evaluation, chat and serve give no other. auto: the training rows', if they recur."""
    list_labels: bool | None = None
    """The system prompt lists the labels. Unset: where you gave them, or they are few and no prompt names them."""
    auto_steps: bool | None = None
    """Repeat a small data set, and end once validation stops improving. Unset: where no steps or epochs are set."""

    @model_validator(mode="after")
    def _resolve_auto(self: Any) -> Any:
        if self.warm_start is True and self.has_episodes:
            raise ValueError("warm_start does not work with tools, an environment or an agent. Train with SFT first")
        if (self.warm_start_steps or self.reasoning_column) and (self.warm_start is False or self.has_episodes):
            raise ValueError(
                "warm_start_steps and reasoning_column are for a warm start, and there is none. Remove them"
            )
        if self.auto_steps is None:
            vars(self)["auto_steps"] = not self.model_fields_set & {"max_steps", "num_train_epochs"}
        return self


# The value that the library reads for a key which a recipe does not have. Each turns its feature off.
WHERE_ABSENT: dict[str, object] = {
    **{
        key: field.default
        for group in (RoundKeys, SelectionKeys, VisionKeys, TextKeys, AutoKeys)
        for key, field in group.model_fields.items()
    },
    **dict.fromkeys(["vision", "warm_start", "require_working", "auto_steps", "has_episodes"], False),
    **dict.fromkeys(["own_judge", "teacher_model_name", "min_reward"], None),
    **{"labels": [], "turn_limit": 1, "beta": 0.0, "kl_coef": 0.0},
    **{"packing": True, "assistant_only_loss": True, "eval_measure": "auto"},
}
