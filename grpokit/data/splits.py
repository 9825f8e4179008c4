"""Read the rows of whichever kind a recipe takes, and set the held-out ones aside."""

import random
from itertools import islice
from typing import Any

from grpokit.config.keys import SharedConfig
from grpokit.data.conversations import read_conversations
from grpokit.data.documents import Documents
from grpokit.data.problems import Problem, read_problems
from grpokit.data.reading import Source
from grpokit.data.turns import images_of
from grpokit.errors import InputError


def read_rows(source: Source, config: SharedConfig, held_out: bool = False) -> Any:
    """A list, or `Documents` for text."""
    if config.data_kind == "text":
        return Documents(source, config, held_out)
    return (read_problems if config.data_kind == "problems" else read_conversations)(source, config, held_out)


def question_key(problem: Problem) -> str:
    """Equal for two problems that ask the same, whatever their case and spacing."""
    return " ".join([*problem["question"].casefold().split(), *images_of(problem["prompt"])])


def hold_out(rows: Any, config: SharedConfig) -> tuple[Any, list[Problem]]:
    """Return the rows to train on, and the held-out ones that the config names."""
    limit = config.recipe_keys.max_eval_documents
    if config.eval_data_path:
        return rows, list(islice(read_rows(config.eval_data_path, config, held_out=True), limit))
    if not config.eval_fraction:
        return rows, []
    if isinstance(rows, Documents):
        return rows.side(held_out=False), list(islice(rows.side(held_out=True), limit))
    # By question, so that two copies of one never end up on both sides.
    questions = list(dict.fromkeys(map(question_key, rows)))
    count = max(1, round(config.eval_fraction * len(questions)))
    if count >= len(questions):
        cure = "Lower it." if questions[1:] else "It holds out whole questions, and there is one. Use eval_data_path."
        raise InputError(f"eval_fraction {config.eval_fraction} leaves no problem to train on. {cure}")
    chosen = set(random.Random(config.seed).sample(questions, count))
    return [row for row in rows if question_key(row) not in chosen], [r for r in rows if question_key(r) in chosen]


def read_held_out(config: SharedConfig) -> list[Problem]:
    """The held-out rows alone. The training data is read only where they are a share of it."""
    if not (config.eval_data_path or config.eval_fraction):
        raise InputError("The config has no held-out problems. Set eval_data_path or eval_fraction.")
    return hold_out(read_rows(config.train_data_path, config) if config.eval_fraction else [], config)[1]
