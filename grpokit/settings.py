"""Resolve the keys that a config leaves unset. This is the one place where the data decides any of them.

A key gets its value from the first of these that has one: the command line, the YAML file, the run that this one
continues (`config/start.py`), the data (here), and its default. The rate and the number of epochs also need the model,
and `training/schedule.py` gives them to TRL's config. auto_rules.py has the rules for all of these.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

from grpokit.config.batch import with_step_size
from grpokit.config.keys import C
from grpokit.data.dataset import split_and_settle, to_problems
from grpokit.data.problems import Problem
from grpokit.types import Dataset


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
        config = with_step_size(config, len(train_set))
    import_libraries(config)
    from grpokit.data.lengths import with_room_for

    return Resolved(with_room_for([*to_problems(train_set), *held_out], config), train_set, held_out)
