"""Choose the validation rows: training rows that no step learns from, on which the run decides what to keep."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from grpokit.answers.grader import KIND
from grpokit.config.shared_config import SharedConfig
from grpokit.data.near_duplicates import clusters
from grpokit.data.problems import Problem
from grpokit.errors import InputError

SHARE, MIN_ROWS, MAX_ROWS = 0.125, 16, 256
MIN_SPARE_ROWS = 64  # with fewer to train on, none is set aside
MIN_ROWS_A_LABEL = 2  # that stay to be learnt from


def validation_size(rows: int, config: SharedConfig) -> int:
    """Return about how many of so many rows are scored for validation."""
    if config.validation_rows is not None or not config.validates:
        return config.validation_rows or 0
    return min(max(round(SHARE * rows), min(MIN_ROWS, rows // 2)), MAX_ROWS)


def rows_set_aside(rows: int, config: SharedConfig) -> int:
    """Return about how many of so many rows are not trained on. A few rows are validated on and trained on alike."""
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
    members, aside = defaultdict(list), set[int]()
    if rows_set_aside(len(rows), config):
        for index, cluster in zip(reversed(order), clusters([rows[n] for n in reversed(order)], config), strict=True):
            members[cluster].append(index)
    left = Counter(str(row["answer"]) for row in rows if row.get(KIND) == "label")
    for indices in members.values():
        labels = Counter(str(rows[index]["answer"]) for index in indices if rows[index].get(KIND) == "label")
        is_needed = any(left[label] - count < MIN_ROWS_A_LABEL for label, count in labels.items())
        if len(aside) < wanted and len(aside) + len(indices) <= min(2 * wanted, len(rows) - batch) and not is_needed:
            aside.update(indices)
            left -= labels
    chosen = sorted(aside) or order[len(order) - wanted :]
    return list({id(rows[index]): rows[index] for index in chosen}.values()), frozenset(aside)
