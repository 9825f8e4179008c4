"""Put the facts of `grpokit check` into plain words."""

import textwrap
from typing import Any

import yaml
from tabulate import tabulate

from grpokit.checks.finding import Finding

# The short description shows at most this much of a prompt or a reply.
WIDTH = 160
PROMPT_LINES = 9
REPLY_LINES = 9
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
    rows = [[kind, *row.values()] for kind, row in audit.items()]
    return tabulate(rows, names, "plain", ".2f", missingval="-")


def _block(title: str, text: str) -> list[str]:
    return ["", f"{title}:", textwrap.indent(text.rstrip(), "  ")] if text else []


def _shortened(text: str, most_lines: int) -> str:
    """Keep the start and the end of a text, and of each of its lines."""
    lines = []
    for line in text.splitlines():
        if len(line) > WIDTH:
            line = f"{line[: WIDTH // 2]} […] {line[-WIDTH // 3 :]}"
        lines.append(line)
    if len(lines) > most_lines:
        kept = most_lines // 2
        lines = [*lines[:kept], "[…]", *lines[-kept:]]
    return "\n".join(lines)


def _plan(facts: dict[str, Any]) -> list[str]:
    """Say what the run will do."""
    lines = [
        f"{key.replace('_', ' ').capitalize()}: {text.format(**facts[key])}"
        for key, text in _SENTENCES.items()
        if key in facts
    ]
    if minutes := facts["config"].get("max_minutes"):
        lines.append(f"Time: at most {minutes:g} minutes, so the run may take fewer steps, and score fewer rows.")
    if facts.get("warm_start"):
        lines.append(f"Warm start: {_shortened(facts['warm_start'], REPLY_LINES)}")
    if sample := facts.get("sample"):
        found = (text.format(sample[key]) for key, text in _SAMPLE.items() if sample[key] is not None)
        lines.append(f"Sample: one step on {sample['groups']} prompts. {' '.join(found)}")
    return lines + facts["auto"]["notes"]


def describe(facts: dict[str, Any], findings: list[Finding], is_full: bool = False) -> str:
    """Say what was found and what the run will do, on one screen. The `is_full` text adds the details."""
    errors = sum(finding.is_error for finding in findings)
    lines = [f"{errors} problem(s) would spoil this run." if errors else "Nothing found would spoil this run."]
    errors_first = sorted(findings, key=lambda finding: not finding.is_error)
    lines += [f"{finding.level}: {finding}" for finding in errors_first]
    lines += _block("What the run will do", "\n".join(_plan(facts)))
    prompt = facts["prompt"] or ""
    lines += _block("The first prompt, as the model sees it", prompt if is_full else _shortened(prompt, PROMPT_LINES))
    if not is_full:
        return "\n".join([*lines, "", "--full adds the whole prompt, the reward audit and the config as resolved."])
    lines += _block("Reward audit (mean reward for each kind of completion)", _table(facts["audit"]))
    lines += _block("The config, as resolved", yaml.safe_dump(facts["config"], sort_keys=False, allow_unicode=True))
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return "\n".join([*lines, "", f"Versions: {versions}."])
