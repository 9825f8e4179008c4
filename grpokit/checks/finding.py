"""What a check found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["error", "warning"]  # an error would spoil the run
    message: str  # the cause and the cure
