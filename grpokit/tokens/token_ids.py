"""Token ids with a meaning of our own, and the prefix that sequences of ids share.

An image's tokens have ids of their own, which say which image it is, and which of its tokens.
A model's own ids are the same for every image. With ours, two sequences start alike only if their images are alike,
so whatever shares a prefix or keeps a cache needs to know nothing of images.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

_FIRST, _PLACES = 1 << 61, 1 << 20  # and 40 bits between them for the image's mark
T = TypeVar("T", int, Tensor)


def image_token(mark: int, place: int) -> int:
    return _FIRST + mark * _PLACES + place


def is_image(token: T) -> T:
    return token >= _FIRST


def image_hash(token: T) -> T:
    return (token - _FIRST) // _PLACES


def place_of(token: T) -> T:
    return token % _PLACES


def image_hashes_in(token_ids: Iterable[int]) -> list[int]:
    """Return the mark of each image among some tokens, in order."""
    return [image_hash(token) for token in token_ids if is_image(token) and not place_of(token)]


IGNORED = -100  # the label of a token that is seen, and not learnt


def common_length(sequences: Sequence[Any]) -> int:
    """Return the number of leading items that all the sequences share."""
    first, last = min(sequences), max(sequences)
    return next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
