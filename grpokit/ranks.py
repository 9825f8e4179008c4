"""Share work between the ranks."""

import math
from typing import Any

from accelerate import PartialState


def rank_slice(rows: list[Any]) -> list[Any]:
    """As many for each rank, which a vLLM server needs. So cut what is gathered from them to `len(rows)`."""
    ranks = PartialState()
    size = math.ceil(len(rows) / ranks.num_processes)
    return (rows + rows[-1:] * ranks.num_processes)[ranks.process_index * size :][:size]
