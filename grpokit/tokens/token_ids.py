"""Token ids with a meaning of our own, and the prefix that sequences of ids share.

An image's tokens have ids of their own, which say which image it is, and which of its tokens.
A model's own ids are the same for every image. With ours, two sequences start alike only if their images are alike,
so whatever shares a prefix or keeps a cache needs to know nothing of images.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

# The id of an image's token is _FIRST, plus 40 bits of the image's hash, plus 20 bits of the token's index.
_FIRST = 1 << 61
_TOKENS_PER_IMAGE = 1 << 20
T = TypeVar("T", int, Tensor)


def image_token(pixel_hash: int, index: int) -> int:
    return _FIRST + pixel_hash * _TOKENS_PER_IMAGE + index


def is_image(token: T) -> T:
    return token >= _FIRST


def image_hash(token: T) -> T:
    return (token - _FIRST) // _TOKENS_PER_IMAGE


def place_of(token: T) -> T:
    """Return a token's index among the tokens of its image."""
    return token % _TOKENS_PER_IMAGE


def image_hashes_in(token_ids: Iterable[int]) -> list[int]:
    """Return the hash of each image among some tokens, in order."""
    return [image_hash(token) for token in token_ids if is_image(token) and not place_of(token)]


IGNORED = -100  # the label of a token that is seen, and not learnt


def common_length(sequences: Sequence[Any]) -> int:
    """Return the number of leading items that all the sequences share."""
    first, last = min(sequences), max(sequences)
    differences = (index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return next(differences, len(first))
