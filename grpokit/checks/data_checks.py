"""Check the problems: duplicates, leaks into the held-out set, and prompt lengths."""

from statistics import median
from typing import Any

from grpokit.answers.gold import gold_answer
from grpokit.checks.finding import Finding
from grpokit.config.earlier_runs import earlier_split
from grpokit.config.key_groups import DataKeys, PromptKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.data.near_duplicates import folded, near_keys, problem_hash
from grpokit.data.problems import Problem, has_gold
from grpokit.data.prompts import asks_for_box, tells_format
from grpokit.data.toolbox import load_toolbox
from grpokit.errors import InputError
from grpokit.evaluation.held_out import choose_measure
from grpokit.rollout.agent_workers.function import load_agent
from grpokit.rollout.environment_worker import close_environments, started_environment
from grpokit.sandbox.bubblewrap import require_sandbox_for
from grpokit.sandbox.code_tests import LAYOUTS, tests_of
from grpokit.scoring.loading import environment_reward, load_metric, refuse_environments_ahead
from grpokit.scoring.rewards import Reward, require_columns
from grpokit.tokens.chat_template import PromptCodec

_ANSWERS = ("answer", "completion", "chosen")


def _duplicate_keys(rows: list[Problem], config: PromptKeys) -> list[tuple[str, str]]:
    """Return a key for each row that pairs its question with its answer or its replies.

    The answer is part of the key because training on a different answer does not help with the held-out one.
    """
    answers = (gold_answer(row.get("answer")) or [row.get(key) for key in _ANSWERS] for row in rows)
    return list(zip(near_keys(rows, config), (folded(str(answer)) for answer in answers), strict=True))


def check_splits(
    config: SharedConfig, train: list[Problem], held_out: list[Problem]
) -> tuple[dict[str, Any], list[Finding]]:
    keys = _duplicate_keys([*train, *held_out], config)
    earlier = earlier_split(config)[0]
    train_keys = set(keys[: len(train)])
    held_out_keys = keys[len(train) :]
    leaked = [row["question"] for row, key in zip(held_out, held_out_keys, strict=True) if key in train_keys]
    facts = {
        "train": len(train),
        "held_out": len(held_out),
        "duplicates": len(train) - len(train_keys),
        "overlap": len(leaked),
    }
    findings = []
    if not held_out:
        cure = "Set eval_data_path or eval_fraction."
        message = f"There is no held-out data, so the run will end with no verdict. {cure}"
        findings.append(Finding("no_held_out", message))
    if leaked:
        message = (
            f"{len(leaked):,} of {len(held_out):,} held-out problems overlap with the training data, such as "
            f"{leaked[0][:80]!r}, so the score would flatter the model. Remove them from one side."
        )
        # Where all rows are alike, an environment must be drawing the problems itself.
        is_drawn = config.environment and len(train_keys) == 1
        findings.append(Finding("overlap", message, is_error=not is_drawn))
    seen = [row["question"] for row in held_out if earlier and problem_hash(row) in earlier]
    if seen and not config.environment:
        message = (
            f"The run that this one begins from trained on {len(seen):,} of the {len(held_out):,} held-out problems, "
            f"such as {seen[0][:80]!r}, so the score would flatter the model. Hold out problems that are new to it."
        )
        findings.append(Finding("overlap", message, is_error=True))
    if count := facts["duplicates"]:
        findings.append(Finding("duplicates", f"{count:,} training rows are duplicates of an earlier question."))
    return facts, findings


def check_rewards(config: SharedConfig, rewards: list[Reward], train: list[Problem], held_out: list[Problem]) -> None:
    """Refuse rewards, tools and environments that cannot work on these rows, or on this machine."""
    require_columns(rewards, train, "the training data")
    if config.max_staleness:
        refuse_environments_ahead(rewards)
    for reward in rewards:
        if "tests" in (reward.needs or ()) and not any(map(tests_of, train)):
            raise InputError(f"{reward.__name__} needs tests, and the training data has none. {LAYOUTS}.")
        if "gold" in (reward.needs or ()) and not any(map(has_gold, train)):
            raise InputError(
                f"{reward.__name__} compares values and lists of numbers, and no gold answer here is one. "
                "Name a reward of your own in reward_funcs."
            )
    if agent := load_agent(config):
        require_sandbox_for(agent.function)
    if toolbox := load_toolbox(config):
        for function in toolbox.callables:
            require_sandbox_for(function)
        if not (rewards or environment_reward(config)):
            raise InputError("The environment has no get_reward, so nothing gives a reward. Set reward_funcs.")
        for problem in [*train[:1], *held_out[:1]]:
            started_environment(toolbox, config.episode_keys, problem)
        close_environments()
    if choose_measure(held_out, config) == "score":
        metric = load_metric(config)
        require_columns([metric] if metric else rewards, held_out, "the held-out data")


def check_format(config: DataKeys, codec: PromptCodec, rewards: list[Reward], train: list[Problem]) -> list[Finding]:
    """Find what keeps a model from writing the format that it is asked for, or that it is paid for."""
    layout = config.answer_format
    prompt = train[0]["prompt"]
    if config.agent:  # it writes its own prompts
        return []
    if asks_for_box(prompt) and "reward_funcs" not in config.model_fields_set and not tells_format(prompt, layout):
        return []  # a boxed answer is paid, and the default format rewards give every completion the same
    if not tells_format(prompt, layout):
        names = [reward.__name__ for reward in rewards if reward.needs == {"format"}]
        message = f"The prompt does not describe the format that {', '.join(names)} pay for. Add it to system_prompt."
        return [Finding("untold_format", message)] if names else []
    findings = []
    if config.samples_in_training and codec.opens_think(prompt) and config.reasoning_tag != "think":
        cause = f"The chat template opens <think> itself, so no completion can start with <{config.reasoning_tag}>."
        findings.append(Finding("think_tag", f"{cause} Set reasoning_tag: think.", is_error=True))
    golds = filter(None, (gold_answer(row.get("answer")) for row in train))
    gold = min(golds, key=len, default=None)
    if gold:
        shortest = len(codec.tokenizer.encode(layout.write("", gold), add_special_tokens=False))
        if shortest >= config.max_completion_length:
            cause = f"The format alone takes {shortest} tokens, so every completion would be cut off."
            is_error = config.samples_in_training and any("format" in (reward.needs or ()) for reward in rewards)
            findings.append(Finding("short_completions", f"{cause} Raise max_completion_length.", is_error))
    return findings


def check_lengths(lengths: list[int], limit: int, whole: bool = False) -> tuple[dict[str, Any], list[Finding]]:
    too_long = sum(length > limit for length in lengths)
    facts = {
        "shortest": min(lengths),
        "median": round(median(lengths)),
        "longest": max(lengths),
        "limit": limit,
        "too_long": too_long,
    }
    if not too_long:
        return facts, []
    kind, key = ("conversations", "max_seq_length") if whole else ("prompts", "max_prompt_length")
    cure = f"Raise {key}, if the model's context allows, or shorten them."
    message = f"{too_long:,} {kind} are longer than {limit} tokens and would be left out. {cure}"
    return facts, [Finding("long_prompts", message, is_error=too_long > len(lengths) / 2)]
