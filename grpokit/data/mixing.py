"""Mix rows from several sources: record each row's source, and weigh how often it is trained on."""

import random
from collections import defaultdict
from collections.abc import Sequence

from grpokit.config.key_groups import DataKeys
from grpokit.config.sources_and_rewards import sources_of
from grpokit.data.records import Fields
from grpokit.errors import InputError

SOURCE = "data_source"
ADDED = "added_columns"  # lists the columns that repeat a row's question or answer, or name its source


def with_added(row: Fields, columns: Fields) -> Fields:
    """Add columns for the rewards, and list them, so that fingerprints and breakdowns can leave them out."""
    new = {name: value for name, value in columns.items() if name not in row}
    if not new:
        return row
    return row | new | {ADDED: [*row.get(ADDED, ()), *new]}


def with_source(row: Fields, name: str | None) -> Fields:
    """Add the name of the row's source, unless it has a `data_source` of its own."""
    return with_added(row, {SOURCE: name}) if name else row


def without_added(row: Fields) -> Fields:
    added = {ADDED, *(row.get(ADDED) or ())}
    return {name: value for name, value in row.items() if name not in added}


def source_weights(value: object) -> dict[str | None, float]:
    return {source.name: source.weight for source in sources_of(value) if source.weight != 1}


def weighted_indices(sources: Sequence[str | None], config: DataKeys) -> list[int]:
    """Return the indices of one epoch's rows.

    A weight of 2.5 takes each row of its source twice, and a seeded half of them a third time.
    """
    weights = source_weights(config.train_data_path)
    by_source = defaultdict(list)
    for index, source in enumerate(sources):
        by_source[source].append(index)
    unmatched = weights.keys() - by_source.keys()
    if unmatched:
        name = next(iter(unmatched))
        raise InputError(
            f"train_data_path: no row has {SOURCE} {name}, so its weight would do nothing. "
            f"Give the source the name that its rows have in {SOURCE}, or remove the weight."
        )
    taken = []
    for source, indices in by_source.items():
        times, share = divmod(weights.get(source, 1), 1)
        extra = round(share * len(indices))
        if not (times or extra):
            raise InputError(f"train_data_path: a weight of {share:g} takes none of the rows of {source}. Raise it.")
        taken += indices * int(times) + random.Random(config.seed).sample(indices, extra)
    return sorted(taken)
