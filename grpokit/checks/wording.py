"""Put the facts of `grpokit check` into plain words."""

import textwrap
from typing import Any

import yaml
from tabulate import tabulate

from grpokit.checks.finding import Finding

_SENTENCES = {
    "batch": "{steps:,} steps of {prompts_per_step} prompts and {completions_per_step} completions, {ranks} rank(s).",
    "auto": "device {device}, backend {backend}, dtype {dtype}, rollout_engine {rollout_engine}, optim {optim}.",
    "model": "{parameters:,} parameters, and {trainable_parameters:,} to train.",
    "data": "{train:,} to train on ({duplicates:,} duplicates), {held_out:,} held out ({overlap:,} in both).",
    "prompt_tokens": "{shortest} to {longest}, median {median}; {too_long:,} rows are over the limit of {limit}.",
    "resources": "about {memory_gb} GB of memory ({memory_free_gb} free), {disk_gb} GB of disk ({disk_free_gb} free).",
}
_SAMPLE = {
    "signal_rate": "{:.0%} have a learning signal.",
    "format_rate": "{:.0%} of the completions have the format.",
    "accuracy": "{:.0%} are right.",
    "cut_off_rate": "{:.0%} are cut off.",
    "estimated_minutes": "Training would take about {} minutes.",
}


def _table(audit: dict[str, dict[str, float | None]]) -> str:
    names = [name.removesuffix("_reward_func") for name in next(iter(audit.values()), {})]
    return tabulate([[kind, *row.values()] for kind, row in audit.items()], names, "plain", ".2f", missingval="-")


def describe(facts: dict[str, Any], findings: list[Finding]) -> str:
    blocks = {
        "The config, as resolved": yaml.safe_dump(facts["config"], sort_keys=False, allow_unicode=True),
        "The first prompt, as the model sees it": facts["prompt"],
        "Reward audit (mean reward for each kind of completion)": _table(facts["audit"]),
    }
    lines = [f"{title}:\n{textwrap.indent(text.rstrip(), '  ')}\n" for title, text in blocks.items() if text]
    lines.append("Versions: " + ", ".join(f"{name} {version}" for name, version in facts["versions"].items()) + ".")
    lines += [
        f"{key.replace('_', ' ').capitalize()}: {text.format(**facts[key])}"
        for key, text in _SENTENCES.items()
        if key in facts
    ]
    if facts.get("warm_start"):
        lines.append(f"Warm start: {facts['warm_start']}")
    if sample := facts.get("sample"):
        found = (text.format(sample[key]) for key, text in _SAMPLE.items() if sample[key] is not None)
        lines.append(f"Sample: one step on {sample['groups']} prompts. {' '.join(found)}")
    lines += [*facts["auto"]["notes"], "", *(f"{finding.level}: {finding}" for finding in findings)]
    errors = sum(finding.is_error for finding in findings)
    return "\n".join(
        [*lines, f"{errors} problem(s) would spoil this run." if errors else "Nothing found would spoil this run."]
    )
