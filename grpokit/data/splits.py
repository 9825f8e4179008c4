"""Read the rows of whichever kind a recipe takes, and set the held-out ones aside."""

import inspect
import json
import random
from collections.abc import Callable
from contextlib import suppress
from itertools import compress, islice
from typing import Any

from grpokit.config.code import is_needed
from grpokit.config.groups import DataKeys, PromptKeys
from grpokit.config.keys import SharedConfig
from grpokit.console import note
from grpokit.data.conversations import read_conversations
from grpokit.data.documents import Documents
from grpokit.data.images import marks_of
from grpokit.data.labels import labels_of, untold_labels
from grpokit.data.mixing import without_added
from grpokit.data.problems import Problem, read_problems
from grpokit.data.prompts import preamble
from grpokit.data.reading import Source
from grpokit.data.toolbox import load_toolbox
from grpokit.data.turns import IMAGE, images_of
from grpokit.errors import InputError


def read_rows(source: Source, config: SharedConfig, held_out: bool = False) -> Any:
    """Return the rows of a source as a list, or as `Documents` for text."""
    if config.data_kind == "text":
        return Documents(source, config, held_out)
    read = read_problems if config.data_kind == "problems" else read_conversations
    rows = read(source, config, held_out)
    if config.option("labels") == "auto" and _settle_labels(rows, config, held_out):
        return read(source, config, held_out)
    return rows


def _settle_labels(rows: list[Problem], config: Any, held_out: bool) -> list[str]:
    """Set `labels` from the rows that are trained on. `rows` are those that were read first, of either side."""
    config.labels = []
    if config.system_prompt and not config.keep_prompts and labels_of(rows) and is_needed(config, "gold"):
        if held_out:
            rows = []
            with suppress(InputError):  # a config that only evaluates needs no training data
                rows = read_problems(config.train_data_path, config)
        flags = _held_out_flags(rows, config) if rows and config.eval_fraction else [False] * len(rows)
        config.labels = untold_labels([row for row, is_held in zip(rows, flags, strict=True) if not is_held])
    if config.labels:
        note(f"labels: auto tells the model that the answer is one of {', '.join(config.labels)}.")
    return config.labels


def folded(text: str) -> str:
    """Return the text without the differences of case and spacing that copies of a question may have."""
    return " ".join(text.casefold().split())


def context_finder(config: PromptKeys) -> Callable[[Problem], list[str]]:
    """Return a function that lists what makes a problem besides its question.

    That is its own earlier turns, its images, and the columns that an environment's `reset` names. If `reset` names
    none, all columns count. The config's system prompt and examples are no part of a problem.
    """
    ours, toolbox = {turn["content"] for turn in preamble(config)}, load_toolbox(config)
    named = inspect.signature(toolbox.environment.reset).parameters.keys() if toolbox and toolbox.environment else None

    def context(problem: Problem) -> list[str]:
        turns = [] if isinstance(problem["prompt"], str) else problem["prompt"]
        texts = (
            str(turn["content"]).replace(IMAGE, "").strip() if turn.get("images") else str(turn["content"])
            for turn in turns
        )
        own = (text for text in texts if text not in {*ours, problem["question"]})
        found = [*(folded(text.removesuffix(config.system_text)) for text in own), *marks_of(turns)]
        if named is None:
            return found
        given = {name: value for name, value in without_added(problem).items() if value is not None}
        names = (given.keys() & named or given.keys()) - {"prompt", "question", "images"}
        return found + [json.dumps(given[name], default=str, sort_keys=True) for name in sorted(names)]

    return context


def problem_keys(rows: list[Problem], config: PromptKeys) -> list[str]:
    """Return a text for each row, which is equal for two rows that ask the model the same."""
    context = context_finder(config)
    return ["\0".join([folded(row["question"]), *context(row)]) for row in rows]


def _held_out_flags(rows: list[Problem], config: DataKeys) -> list[bool]:
    """Say for each row whether `eval_fraction` holds it out. Copies of a problem stay on one side."""
    if config.eval_split == "shuffle":
        keys = [" ".join([folded(row["question"]), *images_of(row["prompt"])]).strip() for row in rows]
        distinct = list(dict.fromkeys(keys))
        chosen = set(random.Random(config.seed).sample(distinct, max(1, round(config.eval_fraction * len(distinct)))))
    else:
        keys = problem_keys(rows, config)
        places = {key: random.Random(f"{config.seed} {key}").random() for key in keys}  # seeding hashes the text
        ends = min(places.values()), max(places.values())  # each side gets one problem at least
        chosen = {key for key, at in places.items() if at == ends[0] or at < min(config.eval_fraction, ends[1])}
    return [key in chosen for key in keys]


def hold_out(rows: Any, config: SharedConfig) -> tuple[Any, list[Problem]]:
    """Return the rows to train on, and the held-out ones that the config names."""
    limit = config.recipe_keys.max_eval_documents if config.data_kind == "text" else None
    if config.eval_data_path:
        return rows, list(islice(read_rows(config.eval_data_path, config, held_out=True), limit))
    if not config.eval_fraction:
        return rows, []
    if isinstance(rows, Documents):
        return rows.side(held_out=False), list(islice(rows.side(held_out=True), limit))
    flags = _held_out_flags(rows, config)
    if all(flags):
        raise InputError(
            f"eval_fraction {config.eval_fraction} leaves no problem to train on, because copies of a problem stay on "
            "one side. Add problems, lower it, or use eval_data_path."
        )
    return [row for row, is_held in zip(rows, flags, strict=True) if not is_held], list(compress(rows, flags))


def read_held_out(config: SharedConfig) -> list[Problem]:
    """Read only the held-out rows. The training data is read only where they are a share of it."""
    if not (config.eval_data_path or config.eval_fraction):
        raise InputError("The config has no held-out problems. Set eval_data_path or eval_fraction.")
    return hold_out(read_rows(config.train_data_path, config) if config.eval_fraction else [], config)[1]
