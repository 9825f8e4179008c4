"""Read the rows of whichever kind a recipe takes, and set the held-out ones aside."""

import random
from contextlib import suppress
from dataclasses import asdict
from itertools import compress, islice
from typing import Any

from grpokit.answers.gold import gold_answer
from grpokit.answers.kinds.label import spelling
from grpokit.answers.kinds.sets import members
from grpokit.config.earlier_runs import earlier_split
from grpokit.config.key_groups import DataKeys
from grpokit.config.named_code import wants_gold
from grpokit.config.shared_config import C, SharedConfig
from grpokit.console import note
from grpokit.data.conversations import read_conversations
from grpokit.data.conversion import Source, describe_source
from grpokit.data.documents import Documents
from grpokit.data.kind_detection import describe_kinds, with_kinds
from grpokit.data.label_detection import MAX_LISTED_LABELS, labels_of, should_list
from grpokit.data.near_duplicates import clusters, folded, problem_hash, problem_keys
from grpokit.data.problems import Problem, read_problems, warn_of_sentences
from grpokit.data.roles import ColumnSample, column_roles, describe_roles
from grpokit.data.subsets import limited
from grpokit.data.turns import images_of
from grpokit.errors import InputError
from grpokit.timing import ProgressLines


def read_source(source: Source, config: C, held_out: bool = False) -> tuple[Any, C]:
    """Return a source's rows, and the config with the keys that they settle. Say how their columns are read.

    The rows are a list, or `Documents` for text.
    """
    if config.data_kind == "text":
        return Documents(source, config, held_out), config
    read = read_problems if config.data_kind == "problems" else read_conversations
    sample = ColumnSample()
    try:
        with ProgressLines("Reading the rows"):
            rows = read(source, config, held_out, sample)
    except MemoryError:
        raise InputError(
            f"{describe_source(source)}: memory ran out while reading the rows. Use a smaller file, or for problems to "
            "train on, lower max_rows_read."
        ) from None
    if not held_out and config.row_limit and sample.rows_seen > config.row_limit:
        note(f"max_rows_read: taking a sample of {len(rows):,} of the {sample.rows_seen:,} rows. null takes all.")
    if any(row.get("images") or images_of(row["prompt"]) for row in rows):
        config = config.with_vision()
    roles = column_roles(sample, config)
    system_text = config.system_text
    labels, config = _find_labels(rows, config, held_out)
    if config.system_text != system_text:  # the labels have changed the system prompt
        rows = read(source, config, held_out, ColumnSample())
    rows = with_kinds(rows, config, labels)
    if held_out:
        _refuse_unknown_labels(rows, config, describe_source(source))
    else:
        config = config.with_keys(_layouts=list(map(asdict, sample.layouts)))
        note(" ".join(filter(None, [describe_roles(roles), describe_kinds(rows)])))
    if config.data_kind == "problems":
        warn_of_sentences(rows, config)
    return rows, config


def read_rows(source: Source, config: SharedConfig, held_out: bool = False) -> Any:
    """Return a source's rows alone."""
    return read_source(source, config, held_out)[0]


def _find_labels(rows: list[Problem], config: C, held_out: bool) -> tuple[list[str], C]:
    """Return the labels of the training rows, and the config with `labels` and `list_labels` set if they were not.

    `rows` are the rows that have just been read, and `held_out` says whether they are the held-out ones.
    """
    is_unset = config.labels == "auto"
    if config.label_names or config.answer_kind not in ("auto", "label", "set") or not wants_gold(config):
        return config.label_names, (config.with_keys(labels=[]) if is_unset else config)
    if held_out and is_unset:
        with suppress(InputError):  # a config that only evaluates needs no training data
            rows = read_problems(config.train_data_path, config)
            held_out = False
    if config.eval_fraction and not held_out:
        rows = [row for row, is_held in zip(rows, held_out_flags(rows, config), strict=True) if not is_held]
    kind = "set" if config.has_sets else config.answer_kind
    labels = labels_of(rows, kind) if rows else []
    if is_unset:
        config = config.with_keys(labels=[] if held_out else labels)
    if is_unset and config.labels:
        if config.list_labels is None:
            is_listed = bool(config.system_prompt and not config.keep_prompts and should_list(rows, labels))
            config = config.with_keys(list_labels=is_listed)
        shown = ", ".join(labels[:MAX_LISTED_LABELS]) + (" and more" if labels[MAX_LISTED_LABELS:] else "")
        listing = ", which the system prompt lists" if config.list_labels else ""
        note(f"labels: auto finds {len(labels):,}{listing}: {shown}.")
    return labels, config


def _refuse_unknown_labels(rows: list[Problem], config: DataKeys, name: str) -> None:
    """Refuse held-out rows whose labels are hidden, or are named otherwise than those of the training rows."""
    golds = {gold_answer(row.get("answer")) for row in rows}
    if golds == {"-1"} and len(rows) > 1 and "-1" not in config.label_names:
        raise InputError(
            f"{name}: every gold answer is -1, as in a test set that hides its labels. Use rows that have them."
        )
    given = {spelling(label) for gold in golds for label in (members(gold) if config.has_sets else [gold])}
    if config.label_names and any(golds) and not given & set(map(spelling, config.label_names)):
        raise InputError(
            f"{name}: none of its labels, such as {max(golds)[:40]!r}, is one of the training rows', such as "
            f"{config.label_names[0]!r}. Name the labels alike in both files."
        )


def _draws(rows: list[Problem], config: DataKeys) -> list[float]:
    """Return a number from 0 to 1 for each row. It follows from the seed and the row, and is equal within a cluster."""
    keys = problem_keys(rows, config)
    if config.eval_split == "grouped":
        numbers = clusters(rows, config)
        least: dict[int, str] = {}
        for number, key in zip(numbers, keys, strict=True):
            least[number] = min(key, least.get(number, key))
        keys = [least[number] for number in numbers]
    draws = {key: random.Random(f"{config.seed} {key}").random() for key in keys}  # seeding hashes the text
    return [draws[key] for key in keys]


def _after_earlier_runs(rows: list[Problem], draws: list[float], config: SharedConfig) -> list[float]:
    """Move the rows that an earlier run trained on to the training side, and those that it held out to the other."""
    trained, held_out = earlier_split(config)
    if not trained:
        return draws
    hashes = list(map(problem_hash, rows))
    seen = {draw for draw, row_hash in zip(draws, hashes, strict=True) if row_hash in trained}
    kept_out = {draw for draw, row_hash in zip(draws, hashes, strict=True) if row_hash in held_out} - seen
    if seen == set(draws):  # nothing is left to hold out, which the checks report as an overlap
        return draws
    moved = dict.fromkeys(seen, 1.0) | dict.fromkeys(kept_out, 0.0)
    return [moved.get(draw, draw) for draw in draws]


def held_out_flags(rows: list[Problem], config: SharedConfig) -> list[bool]:
    """Say for each row whether `eval_fraction` holds it out. Copies of a problem stay on one side."""
    if config.eval_split == "shuffle":
        keys = [" ".join([folded(row["question"]), *images_of(row["prompt"])]).strip() for row in rows]
        distinct = list(dict.fromkeys(keys))
        count = max(1, round(config.eval_fraction * len(distinct)))
        chosen = set(random.Random(config.seed).sample(distinct, count))
        return [key in chosen for key in keys]
    draws = _after_earlier_runs(rows, _draws(rows, config), config)
    lowest, highest = min(draws), max(draws)  # each side gets one problem at least
    return [draw == lowest or draw < min(config.eval_fraction, highest) for draw in draws]


def _sides(rows: Any, config: C) -> tuple[Any, list[Problem], C]:
    limit = config.max_eval_documents if config.data_kind == "text" else None
    if config.eval_data_path:
        held_out, config = read_source(config.eval_data_path, config, held_out=True)
        return rows, list(islice(held_out, limit)), config
    if not config.eval_fraction:
        return rows, [], config
    if isinstance(rows, Documents):
        return rows.side(held_out=False), list(islice(rows.side(held_out=True), limit)), config
    flags = held_out_flags(rows, config)
    if all(flags):
        raise InputError(
            f"eval_fraction {config.eval_fraction} leaves no problem to train on, because copies of a problem stay on "
            "one side. Add problems, lower it, or use eval_data_path."
        )
    train = [row for row, is_held in zip(rows, flags, strict=True) if not is_held]
    return train, list(compress(rows, flags)), config


def hold_out(rows: Any, config: C) -> tuple[Any, list[Problem], C]:
    """Return the rows to train on and the held-out ones, each within its limit, and the config that they settle."""
    train, held_out, config = _sides(rows, config)
    return limited(train, "max_train_rows", config), limited(held_out, "max_eval_rows", config), config


def read_held_out(config: C) -> tuple[list[Problem], C]:
    """Return the held-out rows, and the config that they settle. Training data is read only if they are part of it."""
    if not (config.eval_data_path or config.eval_fraction):
        raise InputError("The config has no held-out problems. Set eval_data_path or eval_fraction.")
    rows, config = read_source(config.train_data_path, config) if config.eval_fraction else ([], config)
    _, held_out, config = _sides(rows, config)
    return limited(held_out, "max_eval_rows", config), config
