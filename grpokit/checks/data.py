"""Check the problems: duplicates, leaks into the held-out set, and prompt lengths."""

import inspect
import json
from collections.abc import Callable
from statistics import median
from typing import Any

from grpokit.checks.finding import Finding
from grpokit.config.keys import SharedConfig
from grpokit.data.code_tests import LAYOUTS, tests_of
from grpokit.data.mixing import without_added
from grpokit.data.problems import Problem, has_gold
from grpokit.data.splits import question_key
from grpokit.data.tokens import PromptCodec
from grpokit.data.toolbox import load_toolbox
from grpokit.errors import InputError
from grpokit.evaluation.held_out import choose_measure
from grpokit.rollout.actor import started_environment
from grpokit.scoring.loading import environment_reward, load_metric, refuse_environments_ahead
from grpokit.scoring.rewards import Reward, require_columns
from grpokit.scoring.sandbox import require_sandbox_for


def _problem_key(config: SharedConfig) -> Callable[[Problem], str]:
    """A game may have one question, and differ in the columns that `reset` names. If it names none, all count."""
    if not ((toolbox := load_toolbox(config)) and toolbox.environment):
        return question_key
    reset = getattr(toolbox.environment, "reset", None)  # a factory has none
    named = inspect.signature(reset).parameters.keys() if reset else ()

    def key(problem: Problem) -> str:
        given = {name: value for name, value in without_added(problem).items() if value is not None}
        names = (given.keys() & named or given.keys()) - {"prompt", "question"}
        return question_key(problem) + json.dumps([given[name] for name in sorted(names)], default=str)

    return key


def check_splits(
    config: SharedConfig, train: list[Problem], held_out: list[Problem]
) -> tuple[dict[str, Any], list[Finding]]:
    questions = set(map(key := _problem_key(config), train))
    leaked = [problem["question"] for problem in held_out if key(problem) in questions]
    facts = {
        "train": len(train),
        "held_out": len(held_out),
        "duplicates": len(train) - len(questions),
        "overlap": len(leaked),
    }
    findings = []
    if not held_out:
        cure = "Set eval_data_path or eval_fraction."
        findings.append(Finding("warning", f"There is no held-out data, so the run will end with no verdict. {cure}"))
    if leaked:
        findings.append(
            Finding(
                "error",
                f"{len(leaked):,} of {len(held_out):,} held-out problems overlap with the training data, such as "
                f"{leaked[0][:80]!r}, so the score would flatter the model. Remove them from one side.",
            )
        )
    if facts["duplicates"]:
        findings.append(
            Finding("warning", f"{facts['duplicates']:,} training rows are duplicates of an earlier question.")
        )
    return facts, findings


def check_rewards(config: SharedConfig, rewards: list[Reward], train: list[Problem], held_out: list[Problem]) -> None:
    """Refuse rewards, tools and environments that cannot work on these rows, or on this machine."""
    require_columns(rewards, train, "the training data")
    if config.recipe_keys.max_staleness:
        refuse_environments_ahead(rewards)
    if config.names_reward("code_tests_reward_func") and not any(map(tests_of, train)):
        raise InputError(f"code_tests_reward_func needs tests, and the training data has none. {LAYOUTS}.")
    if toolbox := load_toolbox(config):
        for function in toolbox.callables:
            require_sandbox_for(function)
        if not (rewards or environment_reward(config)):
            raise InputError("The environment has no get_reward, so nothing gives a reward. Set reward_funcs.")
        for problem in [*train[:1], *held_out[:1]]:
            started_environment(toolbox, config.recipe_keys, problem)
    if choose_measure(held_out, config) == "score":
        require_columns([metric] if (metric := load_metric(config)) else rewards, held_out, "the held-out data")
    if "correctness_reward_func" in config.recipe_keys.reward_funcs and rewards and not any(map(has_gold, train)):
        raise InputError(
            "correctness_reward_func compares single values, and every gold answer here is a list or an object. "
            "Name a reward of your own in reward_funcs."
        )


def check_template(config: SharedConfig, codec: PromptCodec, problem: Problem) -> list[Finding]:
    if problem.get("answer") and codec.opens_think(problem["prompt"]) and config.reasoning_tag != "think":
        cause = f"The chat template opens <think> itself, so no completion can start with <{config.reasoning_tag}>."
        return [Finding("error", f"{cause} Set reasoning_tag: think.")]
    return []


def check_lengths(lengths: list[int], limit: int, whole: bool = False) -> tuple[dict[str, Any], list[Finding]]:
    too_long = sum(length > limit for length in lengths)
    facts = {
        "shortest": min(lengths),
        "median": round(median(lengths)),
        "longest": max(lengths),
        "limit": limit,
        "too_long": too_long,
    }
    kind, key = ("conversations", "max_seq_length") if whole else ("prompts", "max_prompt_length")
    message = f"{too_long:,} {kind} are longer than {limit} tokens and would be left out. Raise {key}."
    return facts, [Finding("error" if too_long > len(lengths) / 2 else "warning", message)] if too_long else []
