"""Resolve the keys that a config leaves unset. This is the one place where the data decides any of them.

A key gets its value from the first of these that has one: the command line, the YAML file, the run that this one
continues (`config/earlier_runs.py`), the data (here), and its default. The rate and the number of epochs also need
the model, so `training/schedule.py` gives them to TRL's config. auto_rules.py has the rules for all of these.
A default that follows from other keys alone, such as `save_path`, is filled in by `config/shared_config.py`.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

from grpokit.config.recipe_keys import AutoKeys
from grpokit.config.shared_config import C
from grpokit.data.dataset import split_and_settle, to_problems
from grpokit.data.problems import Problem
from grpokit.types import Dataset
from grpokit.user_code import auto_rules

_BATCH_KEYS = {
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
}


def _with_step_size(config: C, rows: int) -> C:
    """Return a copy whose accumulation gives a step as many groups as the rules ask for."""
    if isinstance(config, AutoKeys) and not _BATCH_KEYS & {*config.model_fields_set, *config.trl_options}:
        completions = auto_rules().groups_per_step(rows) * config.group_size
        micro_batches = config.accumulation_for(completions, config.group_size)
        return config.with_keys(gradient_accumulation_steps=max(micro_batches, config.gradient_accumulation_steps))
    return config


class Resolved(NamedTuple, Generic[C]):
    """A run's final config, with the data that it was resolved for."""

    config: C
    train_set: Dataset
    held_out: list[Problem]


def resolve(config: C, dataset: Dataset, import_libraries: Callable[[C], object]) -> Resolved[C]:
    """Set the held-out rows aside, and return the config with its labels, its vision, its batch and its lengths.

    `import_libraries` is called before the tokenizer loads, because Unsloth must be imported before transformers.
    """
    train_set, held_out, config = split_and_settle(dataset, config)
    if config.data_kind == "problems":
        config = _with_step_size(config, len(train_set))
    import_libraries(config)
    from grpokit.tokens.lengths import with_room_for

    config = with_room_for([*to_problems(train_set), *held_out], config)
    return Resolved(config, train_set, held_out)
