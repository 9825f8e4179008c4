"""The keys that all recipes share, in groups. A part of the library takes only the group that it needs."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator

from grpokit.answers.format import AnswerFormat
from grpokit.answers.kinds import Kind
from grpokit.config.base_keys import BaseKeys
from grpokit.config.recipe_keys import AutoKeys
from grpokit.config.sources_and_rewards import DataPath, Name, RewardSpec
from grpokit.config.value_types import CheckName, Count, Fraction, Keys, List, NonNegative, Positive, Tag, as_list
from grpokit.console import world_size

DEFAULT_TARGET_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
AGENT_PROMPT_ROOM = 4096  # tokens, for the instructions and tools that an agent adds to a row


class WorkedExample(Keys):
    """A worked example for the prompt."""

    question: Name
    reasoning: str = ""
    answer: Name


class LengthKeys(BaseKeys):
    """The keys that limit a sequence's length."""

    max_prompt_length: Count | None = None
    """Longer prompts are left out, with a warning. Unset: what max_seq_length leaves, or room for every prompt."""
    max_completion_length: Count = 256
    """Completions are cut off at this many tokens. In GRPO, unset is 1024, or 4096 for a thinking model."""
    max_seq_length: Count | None = None
    """The limit on prompt plus completion. Unset: the sum of their limits."""
    _is_sized_by_data: bool = False

    @property
    def is_sized_by_data(self) -> bool:
        return self._is_sized_by_data

    @property
    def max_episode_length(self) -> int:
        """The most tokens that follow the prompt, reckoning two characters a token in the results of tools."""
        tool_results = (self.turn_limit - 1) * self.max_tool_result_length // 2
        agent_prompt = AGENT_PROMPT_ROOM if self.agent else 0
        return self.turn_limit * self.max_completion_length + tool_results + agent_prompt

    def with_room(self, prompt: int, sequence: int = 0, is_final: bool = False) -> Self:
        """Return a copy with room for so many tokens, unless the user set a limit or an earlier call was final."""
        if not (self._is_sized_by_data and self.max_prompt_length and self.max_seq_length):
            return self
        prompt = max(self.max_prompt_length, prompt)
        sequence = max(self.max_seq_length, sequence, prompt + self.max_episode_length)
        return self.with_keys(max_prompt_length=prompt, max_seq_length=sequence, _is_sized_by_data=not is_final)


class ModelKeys(BaseKeys):
    """The keys that say which weights are loaded, and which of them are trained."""

    model_name: Name
    """A hub name, a local folder, or the folder of a finished run to go on from."""
    init_adapter: Name | None = None
    """An adapter or a run folder to start from."""
    backend: Literal["auto", "unsloth", "transformers"] = "auto"
    """auto: Unsloth where it is installed."""
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """auto: the fastest type that the hardware really supports."""
    load_in_4bit: bool = False
    """Quantise the frozen base model to NF4."""
    load_in_8bit: bool = False
    """Quantise it to 8 bits instead."""
    full_finetuning: bool = False
    """Train all the weights, in float32, with no adapter."""
    lora_rank: Count = 16
    """The rank of the adapter."""
    lora_alpha: Count = 16
    """The adapter's output is scaled by lora_alpha / lora_rank."""
    lora_dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    lora_target_modules: List[Name] = Field(DEFAULT_TARGET_MODULES, min_length=1)
    """The layers that get an adapter."""
    use_adalora: bool = False
    """Start every layer at twice lora_rank, and prune the least useful directions until that is the mean."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. Unset: on for a GPU."""
    trust_remote_code: bool = False
    """Allow a model's own Python code, and pickled weights."""
    _revisions: dict[str, str] = PrivateAttr(default_factory=dict)  # by the hub model's name

    @property
    def revision(self) -> str | None:
        """The hub commit of model_name that an earlier run was trained on, where this config follows one."""
        return self._revisions.get(self.model_name)

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_alias(cls, value: object) -> str:
        name = str(value).lower().removeprefix("torch.")
        return {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}.get(name, name)


class PromptKeys(BaseKeys):
    """The keys that say how the model is asked, and how it should answer."""

    system_prompt: str | None = AnswerFormat().instruction
    """The default asks for the two tags below. null: no system prompt."""
    examples: list[WorkedExample] = []
    """Worked examples (question, answer, and any reasoning), shown before every question."""
    keep_prompts: bool = False
    """Use a row whose `prompt` is a list of messages exactly as it is, with no system prompt or examples added."""
    reasoning_tag: Tag = "reasoning"
    """The tag around the reasoning, such as think."""
    answer_tag: Tag = "answer"
    """The tag around the answer. boxed: \\boxed{...}."""

    @property
    def answer_format(self) -> AnswerFormat:
        return AnswerFormat(self.reasoning_tag, self.answer_tag)

    @property
    def label_names(self) -> list[str]:
        """The labels that exist, where the answers are a closed set."""
        return [] if self.labels == "auto" else self.labels

    @property
    def has_sets(self) -> bool:
        return "set" in (getattr(self, "answer_lists", None), getattr(self, "answer_kind", None))

    @property
    def system_text(self) -> str:
        """The system prompt as the model sees it, with any labels."""
        amount = "a list of some of" if self.has_sets else "one of"
        is_listed = self.label_names and self.list_labels is not False
        told = f"The answer is {amount}: {', '.join(self.label_names)}." if is_listed else ""
        return "\n".join(filter(None, [self.system_prompt, told]))


class DataKeys(PromptKeys, LengthKeys):
    """The keys that say where the rows come from, and how they are read."""

    train_data_path: DataPath
    """A file, a folder or a data set on the hub; or a list of them, each as a name or as {path, name, weight}."""
    eval_data_path: DataPath | None = None
    """Held-out problems, scored before and after training."""
    eval_fraction: Fraction = 0.0
    """Hold out this share of the training data instead."""
    eval_split: Literal["grouped", "hash", "shuffle"] = "grouped"
    """grouped: by a hash, with near copies on one side. hash: each problem by itself. shuffle: the share is exact."""
    max_rows_read: Count | Literal["auto"] | None = "auto"
    """Of a larger source of problems, read a seeded sample. auto: 50,000, or more if the run needs them. null: all."""
    max_train_rows: Count | None = None
    """Train on a seeded sample of so many rows, which keeps every label."""
    max_eval_rows: Count | None = None
    """Score a seeded sample of so many held-out rows, which keeps every label."""
    retain_data_path: DataPath | None = None
    """Prompts on which the model should stay as it was. Unset: a small bundled set of ordinary ones."""
    encoding: Name | None = None
    """The encoding of data files that are not UTF-8 and have no byte order mark, such as cp1252."""
    question_column: List[Name] | None = None
    """The question's column, or several to join. Unset: recognised by name."""
    question_template: Name | None = None
    """Build the question from a row's columns instead, as in: Make {target} from {nums}."""
    answer_column: Name | None = None
    """The gold answer's column, if there is one. Unset: recognised by name."""
    choice_answer: Literal["auto", "index", "index_from_1", "text"] = "auto"
    """What a whole number means as the answer to a row with choices. auto: decided for the whole file."""
    answer_kind: Literal["auto", Kind] = "auto"
    """How an answer is compared with the gold one. auto: found from each gold answer, and the rest of its column."""
    answer_lists: Literal["auto", "set", "whole", "any", "by_type"] = "auto"
    """A list is a set, or whole and in order, or any item is right. by_type: numbers are whole, and texts any."""
    ignore_fields: List[Name] = []
    """The columns, and the fields of a conversation's messages, that may be left out of the prompt; or all."""
    decimal_mark: Literal[".", ","] | None = None
    """How gold answers in a table write decimals. Needed only where a number could be read both ways."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be read, and count them, instead of stopping."""
    dataset_config: Name | None = None
    """The subset of a hub data set."""
    dataset_train_split: Name = "train"
    """The split of a hub data set to train on."""
    dataset_test_split: Name = "test"
    """The split of a hub data set to hold out."""
    eval_metric: RewardSpec | None = None
    """A reward whose held-out mean the verdict is about. Unset: accuracy, or without gold answers the total reward."""
    eval_columns: List[Name] | None = None
    """The columns to break accuracy down by. Unset: those with few values."""
    _layouts: list[dict[str, Any]] = []

    @property
    def row_limit(self) -> int | None:
        """The most training rows that are read."""
        return self.max_rows_read if isinstance(self.max_rows_read, int) else None

    @property
    def can_sample_source(self) -> bool:
        """Whether a sample of the training rows keeps the weights of the sources, and each row's side of the split."""
        return (
            self.data_kind == "problems" and self.eval_split != "shuffle" and not isinstance(self.train_data_path, list)
        )

    @property
    def layouts(self) -> list[dict[str, Any]]:
        """The columns that the reader took for the question and the answer, in each shape of training row."""
        return self._layouts

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("Name an encoding that Python knows, such as cp1252, cp1251, gbk or shift_jis") from None
        return name


class ScoringKeys(DataKeys):
    """The keys that say how rewards are called, and how held-out problems are scored."""

    reward_timeout: Positive | None = 1800
    """The seconds that one call of a reward may take. null: no limit."""
    eval_samples: int = Field(0, ge=0, le=1024)
    """Sampled completions for each held-out problem, for pass@k and the majority vote."""


def _server_root(address: str) -> str:
    return address.rstrip("/").removesuffix("/v1")


class SamplingKeys(LengthKeys):
    """The keys that say which engine draws completions, and how."""

    rollout_engine: Literal["auto", "vllm", "native", "hf"] = "auto"
    """auto: vLLM on a GPU that has it, else our own engine, else the model's generate."""
    use_vllm: bool | None = None
    """false rules vLLM out of auto; true demands it."""
    vllm_server_base_url: Annotated[str, Field(pattern=r"^https?://"), AfterValidator(_server_root)] | None = None
    """Sample on a separate vLLM server, such as http://127.0.0.1:8000."""
    gpu_memory_utilization: float = Field(0.5, gt=0, le=1)
    """The share of GPU memory that vLLM takes."""
    temperature: float = Field(1.0, gt=0, lt=10)
    """The sampling temperature. Evaluation is greedy."""
    top_k: int = Field(0, ge=-1)
    """Sample among this many likeliest tokens. 0: all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    min_p: Fraction = 0.0
    """Never sample a token below this share of the likeliest one's probability."""
    suppress_tokens: List[Annotated[int, Field(ge=0)]] = []
    """Token ids that are never generated."""


class UpdateKeys(BaseKeys):
    """The keys of the optimiser, of a step's size and number, and of several processes."""

    learning_rate: Positive | Literal["auto"] = 2e-5
    """The peak rate."""
    min_learning_rate: NonNegative = 0.0
    """After the warm-up, the schedule decays to this floor."""
    lr_scheduler_type: Name = "cosine"
    """One of transformers' schedules, such as constant_with_warmup or linear."""
    warmup_ratio: float = Field(0.1, ge=0, lt=1)
    """The share of the steps over which the rate rises."""
    optim: Name = "adamw_torch_fused"
    """One of transformers' optimisers, such as paged_adamw_8bit or lion."""
    adam_beta1: Fraction | None = 0.9
    """Adam's decay for the mean of the gradient."""
    adam_beta2: Fraction = 0.99
    """Adam's decay for its square."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are clipped to this norm. 0: never."""
    per_device_train_batch_size: Count = 8
    """Completions, examples or pairs per forward pass."""
    gradient_accumulation_steps: Count = 2
    """Forward passes per optimiser step. In GRPO, with no batch size set, as many as make 8 groups."""
    max_tokens_per_pass: Count | None = None
    """The token budget of a packed pass. Unset: what per_device_train_batch_size allows, at most 768 on a CPU."""
    num_train_epochs: Positive = 1.0
    """Passes over the data, where max_steps is not set."""
    max_steps: int = Field(-1, ge=-1)
    """Optimiser steps. -1: as num_train_epochs says."""
    sharding: Literal["ddp", "fsdp2", "zero1", "zero2", "zero3"] = "ddp"
    """ddp keeps everything on every rank. The others split the optimiser, or more, between the ranks."""
    offload: bool = False
    """Keep what is sharded in main memory instead of on the GPU."""

    @property
    def stated_rate(self) -> float:
        """The peak learning rate as a number. For auto, it is a stand-in until the model is known."""
        return max(1e-4, self.min_learning_rate) if self.learning_rate == "auto" else self.learning_rate


class RunKeys(BaseKeys):
    """The keys that say what a run writes, and when it stops."""

    output_dir: Name = "outputs/run"
    """The run folder."""
    save_path: Name | None = None
    """Where the adapter goes. Unset: adapter/ in the run folder."""
    overwrite: bool = False
    """Replace the run that output_dir holds."""
    ignore_checks: List[Literal[CheckName, "all"]] = []
    """The names of findings of grpokit check that may not stop the run, or all."""
    accept_changed_rewards: bool = False
    """Continue a run although the code of its rewards has changed."""
    max_minutes: Positive | None = None
    """A budget for the whole run. Its stages, its schedule and its scores are fitted into it."""
    logging_steps: Count = 1
    """Steps between lines of metrics.jsonl."""
    save_steps: Count = 50
    """Steps between checkpoints."""
    save_total_limit: Count | None = 2
    """How many of the newest checkpoints to keep, beside the best. null: all."""
    validation_rows: int | None = Field(None, ge=0)
    """Training rows that decide when to stop and what to keep. Unset: an eighth, up to 256. 0: none."""
    eval_steps: Count | None = None
    """Steps between validation scores. Unset: so many that those take about a tenth of the time."""
    early_stopping_patience: Count | None = None
    """Stop after this many validation scores with no new best."""
    load_best_model_at_end: bool = False
    """End with the weights that scored best on the validation rows, even if the last ones are not clearly worse."""
    stop_on_alarm: bool = False
    """Stop at the first alarm, such as a collapse of length."""
    report_to: List[Name] = []
    """Trackers, such as tensorboard or wandb."""
    _is_finishing: bool = False

    @property
    def is_finishing(self) -> bool:
        """Whether the run in output_dir is to end where it was stopped, as `grpokit finish` has it."""
        return self._is_finishing

    @field_validator("report_to", mode="before")
    @classmethod
    def _no_tracker(cls, value: object) -> object:
        names = as_list(value or [])
        return [name for name in names if str(name).lower() not in ("none", "no", "off", "false")]

    @property
    def asks_for_validation(self) -> bool:
        return bool(self.eval_steps or self.early_stopping_patience or self.load_best_model_at_end)

    @property
    def validates(self) -> bool:
        """Whether there are validation rows. GRPO has them by default, and another recipe where a key needs them."""
        if self.validation_rows is not None:
            return self.validation_rows > 0
        return self.asks_for_validation or isinstance(self, AutoKeys)

    @property
    def default_save_path(self) -> Path:
        return Path(self.output_dir) / "adapter"


class SharedKeys(RunKeys, UpdateKeys, SamplingKeys, ScoringKeys, ModelKeys):
    """The keys that all recipes share, with the values that follow from several of their groups."""

    @property
    def group_size(self) -> int:
        """How many of a step's completions come from one row."""
        return self.num_generations if self.samples_in_training else 1

    @property
    def needs_transformers(self) -> str | None:
        """The first key that is set and that we do not run on Unsloth, or None."""
        if self.sharding != "ddp":
            return "sharding"
        keys = "full_finetuning load_in_8bit use_adalora vllm_server_base_url teacher_model_name reward_model_name"
        return next((key for key in keys.split() if getattr(self, key)), None)

    @property
    def rows_per_step(self) -> int:
        """The number of rows of the data that a step takes, over all ranks."""
        completions = self.per_device_train_batch_size * self.gradient_accumulation_steps * world_size()
        return max(1, completions // self.group_size)
