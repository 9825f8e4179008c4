"""Gather everything that can be told of a run without its weights. Both `grpokit check` and training call this."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from grpokit.checks.audit import audit_rewards
from grpokit.checks.data_checks import check_format, check_lengths, check_rewards, check_splits
from grpokit.checks.finding import Finding, waive
from grpokit.checks.references import check_references
from grpokit.checks.rehearsal import rehearse
from grpokit.checks.resources import check_resources, model_size
from grpokit.config.shared_config import SharedConfig
from grpokit.config.variables import stored_keys
from grpokit.console import is_main_rank, world_size
from grpokit.data.mixing import SOURCE, weighted_indices
from grpokit.data.problems import Problem
from grpokit.data.retain import retain_rows
from grpokit.data.validation_rows import rows_set_aside
from grpokit.evaluation.held_out import choose_measure
from grpokit.models.frozen import frozen_model_configs
from grpokit.models.plan import Plan
from grpokit.models.source import read_model_config, read_tokenizer
from grpokit.scoring.rewards import Reward
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.dropped_fields import whole_rows
from grpokit.tokens.lengths import length_limit, row_lengths
from grpokit.training.schedule import planned_epochs
from grpokit.versions import installed_versions


def _batch(config: SharedConfig, usable_rows: int) -> tuple[dict[str, int], list[Finding]]:
    """Return the size of a step and the number of steps, with an error if the data cannot fill one step."""
    prompts = config.rows_per_step
    generation_batch_size = config.trl_options.get("generation_batch_size")
    if generation_batch_size:
        prompts = max(1, generation_batch_size // config.group_size)
    usable_rows = max(usable_rows - rows_set_aside(usable_rows, config), min(usable_rows, prompts))
    per_round = config.steps_per_round
    drops_last_batch = config.recipe == "grpo"  # the other recipes also train on a last, smaller batch
    rounds = usable_rows // prompts if drops_last_batch else math.ceil(usable_rows / (prompts * per_round))
    per_epoch = rounds * per_round * config.num_iterations
    steps = config.max_steps if config.max_steps > 0 else math.ceil(per_epoch * planned_epochs(config, per_epoch))
    completions = prompts * config.group_size
    facts = {"ranks": world_size(), "completions_per_step": completions, "prompts_per_step": prompts, "steps": steps}
    message = f"One step takes {prompts} prompts, and only {usable_rows} can be used. Add problems, or lower the batch."
    return facts, [] if per_epoch else [Finding("small_data", message, is_error=True)]


def survey(
    config: SharedConfig,
    plan: Plan,
    rewards: list[Reward],
    weights: Sequence[float] | None,
    train: list[Problem],
    held_out: list[Problem],
) -> tuple[dict[str, Any], list[Finding]]:
    """Return the facts by subject, and the findings."""
    check_rewards(config, rewards, train, held_out)
    retain_rows(config)  # a fault in that file shows now
    model_config = read_model_config(config)
    codec = PromptCodec(read_tokenizer(config), config)
    size = model_size(config, model_config, frozen_model_configs(config))

    whole_rows(codec, [*train, *held_out], config)
    data, findings = check_splits(config, train, held_out)
    whole = config.data_kind not in ("problems", "prompts")
    limit = length_limit(config, model_config, whole)
    lengths = row_lengths(codec, train, whole)
    is_held_out_whole = choose_measure(held_out, config) == "likelihood"
    lengths = lengths + row_lengths(codec, held_out, is_held_out_whole)
    if config.data_kind == "text":  # it is split to fit
        lengths = [min(length, limit) for length in lengths]
    tokens, found_in_lengths = check_lengths(lengths, limit, whole)
    epoch = weighted_indices([row.get(SOURCE) for row in train], config)
    batch, found_in_batch = _batch(config, sum(lengths[index] <= limit for index in epoch))
    longest_prompt = min(limit, tokens["longest"])
    resources, found_in_resources = check_resources(config, plan, model_config, size, batch, longest_prompt)
    audit = audit_rewards(config, train, rewards, weights, codec.tokenizer)
    findings += found_in_lengths + found_in_batch + found_in_resources + check_format(config, codec, rewards, train)
    findings += audit.findings + rehearse(config, rewards, train, held_out, codec)
    if is_main_rank():
        findings += check_references(rewards, [*train, *held_out], config.seed)

    prompt = train[0]["prompt"]
    reply = whole and (train[0].get("completion") or train[0].get("chosen"))
    facts = {
        "config": stored_keys(config),
        "batch": batch,
        "versions": installed_versions(),
        "auto": asdict(plan),
        "model": size,
        "data": data,
        "prompt": codec.render([*prompt, *reply], whole=True) if reply else codec.render(prompt),
        "prompt_tokens": tokens,
        "resources": resources,
        "audit": audit.table,
    }
    return facts, waive(findings, list(config.ignore_checks))
