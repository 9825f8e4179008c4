"""Rows from several sources: the source of each, and how often it is trained on."""

import random
from collections import defaultdict
from collections.abc import Sequence

from grpokit.config.key_groups import DataKeys
from grpokit.config.sources_and_rewards import sources_of
from grpokit.data.records import Fields
from grpokit.errors import InputError

SOURCE = "data_source"
ADDED = "added_columns"  # those that repeat a row's question or answer, or name its source


def with_added(row: Fields, columns: Fields) -> Fields:
    """Add columns for the rewards, and list them, so that fingerprints and breakdowns can leave them out."""
    new = {name: value for name, value in columns.items() if name not in row}
    return row | new | {ADDED: [*row.get(ADDED, ()), *new]} if new else row


def with_source(row: Fields, name: str | None) -> Fields:
    """Add the name of the row's source, unless it has a `data_source` of its own."""
    return with_added(row, {SOURCE: name}) if name else row


def without_added(row: Fields) -> Fields:
    added = {ADDED, *(row.get(ADDED) or ())}
    return {name: value for name, value in row.items() if name not in added}


def source_weights(value: object) -> dict[str | None, float]:
    return {source.name: source.weight for source in sources_of(value) if source.weight != 1}


def weighted_indices(sources: Sequence[str | None], config: DataKeys) -> list[int]:
    """Return the rows of one epoch. A weight of 2.5 takes each row of its source twice, and a seeded half again."""
    weights, by_source = source_weights(config.train_data_path), defaultdict(list)
    for place, source in enumerate(sources):
        by_source[source].append(place)
    for name in weights.keys() - by_source.keys():
        raise InputError(
            f"train_data_path: no row has {SOURCE} {name}, so its weight would do nothing. "
            f"Give the source the name that its rows have in {SOURCE}, or remove the weight."
        )
    taken = []
    for source, places in by_source.items():
        times, share = divmod(weights.get(source, 1), 1)
        extra = round(share * len(places))
        if not (times or extra):
            raise InputError(f"train_data_path: a weight of {share:g} takes none of the rows of {source}. Raise it.")
        taken += places * int(times) + random.Random(config.seed).sample(places, extra)
    return sorted(taken)
