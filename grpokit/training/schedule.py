"""Set a GRPO run's learning rate, momentum and number of steps, where the config leaves them to auto_rules.py."""

import math
from typing import Any

from grpokit.console import note
from grpokit.types import Model, TrlConfig
from grpokit.user_code import auto_rules


def first_rate(model: Model, groups: int = 8) -> float:
    """Return the learning rate that auto_rules.py gives this model and its adapter, for steps of `groups` groups."""
    adapter = getattr(model, "peft_config", {}).get("default")
    hidden_size = model.config.get_text_config().hidden_size
    return auto_rules().first_rate(hidden_size, adapter and adapter.lora_alpha, groups)


def planned_epochs(config: Any, steps_per_epoch: int) -> float:
    """Return how often a run goes through its rows at most. With `auto_steps`, a small set is repeated."""
    least = auto_rules().least_epochs(steps_per_epoch) if steps_per_epoch and config.auto_steps else 0
    return max(least, config.num_train_epochs)


def set_schedule(args: TrlConfig, config: Any, model: Model, batches_per_epoch: int) -> None:
    steps_per_epoch = math.ceil(batches_per_epoch / args.gradient_accumulation_steps)
    if args.max_steps < 0:
        epochs = planned_epochs(config, steps_per_epoch)
        if epochs > args.num_train_epochs:
            args.num_train_epochs = epochs
            note(f"auto_steps: an epoch has only {steps_per_epoch} steps, so the run takes up to {epochs} epochs.")
    if config.learning_rate == "auto":
        steps = args.max_steps if args.max_steps > 0 else math.ceil(steps_per_epoch * args.num_train_epochs)
        args.learning_rate = max(first_rate(model, config.rows_per_step), config.min_learning_rate)
        args.adam_beta1 = auto_rules().momentum(steps) if config.adam_beta1 is None else config.adam_beta1
        note(f"learning_rate: auto is {args.learning_rate:.2g}, with adam_beta1 {args.adam_beta1:.2g}.")
