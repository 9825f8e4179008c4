"""Choose the validation rows: training rows that no step learns from, on which the run decides what to keep."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from grpokit.answers.grader import KIND
from grpokit.config.shared_config import SharedConfig
from grpokit.data.near_duplicates import clusters
from grpokit.data.problems import Problem
from grpokit.errors import InputError

SHARE = 0.125
MIN_ROWS = 16
MAX_ROWS = 256
MIN_SPARE_ROWS = 64  # with fewer to train on, none is set aside
MIN_ROWS_A_LABEL = 2  # rows of each label that must stay in training


def validation_size(rows: int, config: SharedConfig) -> int:
    """Return about how many rows are scored for validation, out of `rows` training rows."""
    if config.validation_rows is not None or not config.validates:
        return config.validation_rows or 0
    least = min(MIN_ROWS, rows // 2)
    return min(max(round(SHARE * rows), least), MAX_ROWS)


def rows_set_aside(rows: int, config: SharedConfig) -> int:
    """Return about how many of `rows` rows are not trained on. A small data set validates on rows that it trains on."""
    return validation_size(rows, config) if rows >= MIN_SPARE_ROWS or config.validation_rows else 0


def validation_slice(
    rows: list[Problem], order: Sequence[int], batch: int, config: SharedConfig
) -> tuple[list[Problem], frozenset[int]]:
    """Return the validation rows, and the indices of the rows that training must leave out.

    They are the last in the first epoch's `order`, so a run that ends before them takes the rows that TRL would.
    Near copies go with them.
    """
    wanted = validation_size(len(rows), config)
    if config.validation_rows and len(rows) - wanted < batch:
        raise InputError(f"validation_rows leaves fewer than a step's {batch} of the {len(rows):,} rows. Lower it.")
    members = defaultdict(list)
    if rows_set_aside(len(rows), config):
        last_first = [rows[index] for index in reversed(order)]
        for index, cluster in zip(reversed(order), clusters(last_first, config), strict=True):
            members[cluster].append(index)
    aside: set[int] = set()
    most = min(2 * wanted, len(rows) - batch)
    left = Counter(str(row["answer"]) for row in rows if row.get(KIND) == "label")
    for indices in members.values():
        labels = Counter(str(rows[index]["answer"]) for index in indices if rows[index].get(KIND) == "label")
        is_needed = any(left[label] - count < MIN_ROWS_A_LABEL for label, count in labels.items())
        if len(aside) < wanted and len(aside) + len(indices) <= most and not is_needed:
            aside.update(indices)
            left -= labels
    chosen = sorted(aside) or order[len(order) - wanted :]
    distinct = {id(rows[index]): rows[index] for index in chosen}  # a weighted source repeats its rows
    return list(distinct.values()), frozenset(aside)
