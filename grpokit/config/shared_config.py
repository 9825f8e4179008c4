"""The whole config that all recipes share, and the rules that span its groups of keys."""

import math
from typing import Any, Self, TypeVar

from pydantic import model_validator

from grpokit.answers.format import AnswerFormat
from grpokit.config.conflicts import first_conflict
from grpokit.config.key_groups import SharedKeys
from grpokit.console import note, world_size
from grpokit.errors import InputError
from grpokit.secrets import Place

PATH_KEYS_READ = """init_adapter model_name teacher_model_name reward_model_name train_data_path eval_data_path
retain_data_path""".split()
LEAST_ROWS_READ = 50_000
LEAST_PROMPT_ROOM = 512  # where no limit is set; it leaves room for what an environment adds to a prompt


class SharedConfig(SharedKeys):
    """The base class of every recipe's config. It checks the keys against each other, and fills in the lengths."""

    _written: dict[Place, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _lift_trl_options(cls, values: dict[str, Any]) -> dict[str, object]:
        """Have a TRL option that is also a key of ours set that key, so that the two cannot disagree."""
        if not isinstance(values.get("trl_options"), dict):
            return values
        values = dict(values)
        options = dict(values["trl_options"])
        if not isinstance(options.get("generation_kwargs") or {}, dict):
            raise ValueError("trl_options: generation_kwargs must be a mapping")
        generation = options["generation_kwargs"] = dict(options.get("generation_kwargs") or {})
        for source in (options, generation):
            for key in [key for key in source if key in cls.model_fields]:
                value = source.pop(key)
                if key in values:
                    raise ValueError(f"{key} is set both as a key and in trl_options. Remove it from trl_options")
                values[key] = value
        if not generation:
            del options["generation_kwargs"]
        return values | {"trl_options": options}

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        has_limit = self.max_prompt_length or (self.max_seq_length and "max_seq_length" in self.model_fields_set)
        self._is_sized_by_data = not has_limit and self.data_kind != "text"
        if message := first_conflict(self):
            raise ValueError(message)
        has_completion_limit = "max_completion_length" in self.model_fields_set
        if self.max_seq_length and not self.samples_in_training and not has_completion_limit:
            self.max_completion_length = min(self.max_completion_length, self.max_seq_length // 2)
        if self.max_prompt_length is None:
            spare = (self.max_seq_length or 0) - self.max_completion_length
            self.max_prompt_length = max(spare, 1) if self.max_seq_length else LEAST_PROMPT_ROOM
        total = self.max_prompt_length + self.max_completion_length
        self.max_seq_length = self.max_seq_length or self.max_prompt_length + self.max_episode_length
        if total > self.max_seq_length:
            raise ValueError(
                f"max_prompt_length ({self.max_prompt_length}) plus max_completion_length "
                f"({self.max_completion_length}) is more than max_seq_length ({self.max_seq_length}). "
                f"Raise max_seq_length to {total} or more"
            )
        if self.system_prompt == AnswerFormat().instruction:
            self.system_prompt = self.answer_format.instruction
        self.save_path = self.save_path or str(self.default_save_path)
        if self.max_rows_read == "auto":
            vars(self)["max_rows_read"] = self._rows_in_reach()
        return self

    def _rows_in_reach(self) -> int | None:
        """Return how many rows are enough for this run, or None if it is to go through all of them."""
        has_length = self.max_steps > 0 or self.max_minutes or self.max_train_rows
        ends_by_itself = self.auto_steps is not False and "num_train_epochs" not in self.model_fields_set
        if not (self.can_sample_source and (has_length or ends_by_itself)):
            return None
        # A step may grow to four times its size, once the rows are counted.
        needed = self.max_train_rows or 4 * self.max_steps * self.rows_per_step
        return max(LEAST_ROWS_READ, math.ceil(needed / (1 - self.eval_fraction) * 1.1))

    @property
    def written_variables(self) -> dict[Place, str]:
        """What was written in each place that reads an environment variable."""
        return self._written

    def with_vision(self) -> Self:
        """Return the config for rows that have images: with `vision` on, if that was unset."""
        if self.vision is not None:
            return self
        config = self.with_keys(vision=True)
        if message := first_conflict(config):
            raise InputError(f"{message}.")
        return config

    def accumulation_for(self, completions: int, group_size: int) -> int:
        """Return the fewest micro-batches on each rank that hold so many completions, in whole groups."""
        micro_batch_size = self.per_device_train_batch_size * world_size()
        unit = group_size // math.gcd(group_size, micro_batch_size)
        return math.ceil(completions / micro_batch_size / unit) * unit

    def with_whole_groups(self, group_size: int) -> Self:
        """Return a copy whose accumulation is raised, if need be, so that every step holds whole groups."""
        micro_batch_size = self.per_device_train_batch_size * world_size()
        steps = self.accumulation_for(micro_batch_size * self.gradient_accumulation_steps, group_size)
        has_generation_size = {"generation_batch_size", "steps_per_generation"} & set(self.trl_options)
        if steps == self.gradient_accumulation_steps or has_generation_size:
            return self
        note(
            f"gradient_accumulation_steps: raised from {self.gradient_accumulation_steps} to {steps}, "
            f"so that a step's {micro_batch_size * steps} completions make whole groups of {group_size}."
        )
        return self.model_copy(update={"gradient_accumulation_steps": steps})


C = TypeVar("C", bound=SharedConfig)
