"""Take a seeded sample of rows that keeps every label and every source."""

import random

from grpokit.answers.gold import gold_answer
from grpokit.answers.grader import KIND
from grpokit.answers.kinds.label import spelling
from grpokit.answers.kinds.sets import members
from grpokit.config.key_groups import DataKeys
from grpokit.console import note
from grpokit.data.mixing import SOURCE
from grpokit.data.problems import Problem
from grpokit.errors import InputError


def _classes(row: Problem) -> set[tuple[str, str]]:
    """Return the row's source and its labels, which a sample should not lose."""
    gold = gold_answer(row.get("answer"))
    labels: list[str] = []
    if row.get(KIND) == "set":
        labels += members(gold)
    elif row.get(KIND) == "label":
        labels.append(gold)
    return {("source", str(row.get(SOURCE))), *(("label", spelling(label)) for label in labels)}


def _by_priority(rows: list[Problem], seed: int) -> tuple[list[int], list[int]]:
    """Return the indices of a few rows that hold every label and source, and those of the others, both shuffled."""
    seen: set[tuple[str, str]] = set()
    needed: list[int] = []
    others: list[int] = []
    for index in random.Random(seed).sample(range(len(rows)), len(rows)):
        classes = _classes(rows[index])
        if classes <= seen:
            others.append(index)
        else:
            needed.append(index)
        seen |= classes
    return needed, others


def sample_rows(rows: list[Problem], count: int, seed: int) -> list[Problem]:
    """Return `count` of the rows, in their own order. The sample has every label, unless `count` is too small."""
    if count >= len(rows):
        return rows
    needed, others = _by_priority(rows, seed)
    return [rows[index] for index in sorted([*needed, *others][:count])]


def limited(rows: list[Problem], key: str, config: DataKeys) -> list[Problem]:
    """Sample the rows down to the limit that `key` names, which is `max_train_rows` or `max_eval_rows`."""
    count = getattr(config, key)
    if not count or count >= len(rows):
        return rows
    needed, _ = _by_priority(rows, config.seed)
    if count < len(needed):
        raise InputError(f"{key}: {count:,} rows cannot hold every label and source. Raise it to {len(needed):,}.")
    note(f"{key}: taking a sample of {count:,} of the {len(rows):,} rows.")
    return sample_rows(rows, count, config.seed)
