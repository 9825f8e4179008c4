"""Size a GRPO step from the data, where the config says nothing of the batch."""

import math

from grpokit.config.keys import C
from grpokit.config.recipe_keys import AutoKeys
from grpokit.console import world_size
from grpokit.user_code import auto_rules

_BATCH_KEYS = {
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
}


def with_step_size(config: C, rows: int) -> C:
    """Return a copy whose accumulation gives a step as many groups as the rules ask for."""
    if isinstance(config, AutoKeys) and not _BATCH_KEYS & {*config.model_fields_set, *config.trl_options}:
        per_pass = config.per_device_train_batch_size * world_size()
        unit = config.group_size // math.gcd(config.group_size, per_pass)  # passes that make whole groups
        passes = math.ceil(auto_rules().groups_per_step(rows) * config.group_size / per_pass / unit) * unit
        return config.with_keys(gradient_accumulation_steps=max(passes, config.gradient_accumulation_steps))
    return config
