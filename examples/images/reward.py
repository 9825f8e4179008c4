"""The reward of `make demo-images`."""

from typing import Any


def says_it(completions: list[Any], answer: list[str]) -> list[float]:
    """Pay for a reply that is the right word alone."""
    said = (completion[0]["content"].strip(" .").lower() for completion in completions)
    return [float(word == gold) for word, gold in zip(said, answer, strict=True)]
