"""Everything that `grpokit check` can tell without weights."""

import math
from dataclasses import asdict
from typing import Any

from grpokit.checks.audit import audit_rewards
from grpokit.checks.data import check_lengths, check_splits, check_template
from grpokit.checks.finding import Finding
from grpokit.checks.resources import check_resources, model_size
from grpokit.console import world_size
from grpokit.data.problems import Problem
from grpokit.data.tokens import PromptCodec
from grpokit.errors import InputError
from grpokit.models.plan import make_plan
from grpokit.models.source import prompt_limit, read_model_config, read_tokenizer
from grpokit.runs.claim import claim
from grpokit.runs.folder import RunFolder
from grpokit.training.arguments import grpo_arguments
from grpokit.training.rewards import Reward
from grpokit.versions import installed_versions, mismatches


def _batch(config: Any, usable_problems: int) -> tuple[dict[str, int], list[Finding]]:
    completions = config.per_device_train_batch_size * config.gradient_accumulation_steps * world_size()
    prompts = max(1, completions // config.num_generations)
    per_epoch = usable_problems // prompts * config.num_iterations
    steps = config.max_steps if config.max_steps > 0 else math.ceil(per_epoch * config.num_train_epochs)
    facts = {"ranks": world_size(), "completions_per_step": completions, "prompts_per_step": prompts, "steps": steps}
    message = (
        f"One step takes {prompts} prompts, and only {usable_problems} can be used. Add problems, or lower the batch."
    )
    return facts, [] if per_epoch else [Finding("error", message)]


def survey(
    config: Any, train: list[Problem], held_out: list[Problem], rewards: list[Reward]
) -> tuple[dict[str, Any], list[Finding]]:
    """Return the facts by subject, and the findings."""
    plan = make_plan(config)
    grpo_arguments(config, plan, num_generations=config.num_generations)
    model_config = read_model_config(config)
    codec = PromptCodec(read_tokenizer(config), config)
    size = model_size(config, model_config)

    data, findings = check_splits(train, held_out)
    limit = prompt_limit(config, model_config)
    lengths = codec.lengths([problem["prompt"] for problem in train + held_out])
    tokens, found_in_lengths = check_lengths(lengths, limit)
    batch, found_in_batch = _batch(config, sum(length <= limit for length in lengths[: len(train)]))
    resources, found_in_resources = check_resources(
        config, plan, model_config, size, batch, min(limit, tokens["longest"])
    )
    audit = audit_rewards(config, train, rewards, config.reward_weights, codec.tokenizer)
    findings += (
        found_in_lengths
        + found_in_batch
        + found_in_resources
        + check_template(config, codec, train[0])
        + audit.findings
    )

    shortest_reply = len(
        codec.tokenizer(config.answer_format.write("", train[0]["answer"]), add_special_tokens=False)["input_ids"]
    )
    if config.system_prompt == config.answer_format.instruction and shortest_reply >= config.max_completion_length:
        cause = f"The format alone takes {shortest_reply} tokens, so every completion would be cut off."
        findings.append(Finding("error", f"{cause} Raise max_completion_length."))
    if differing := mismatches():
        findings.append(Finding("warning", f"Untested versions: {', '.join(differing)}."))
    try:
        claim(RunFolder(config.output_dir), config, {})
    except InputError as error:
        findings.append(Finding("warning", f"Training would not start: {error}"))

    facts = {
        "config": config.model_dump(mode="json"),
        "batch": batch,
        "versions": installed_versions(),
        "auto": asdict(plan),
        "model": size,
        "data": data,
        "prompt": codec.render(train[0]["prompt"]),
        "prompt_tokens": tokens,
        "resources": resources,
        "audit": audit.table,
    }
    return facts, findings
