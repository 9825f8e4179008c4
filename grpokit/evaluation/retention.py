"""Measure what a model has lost on ordinary prompts, which it is asked without the task's instructions."""

from collections import Counter
from typing import Any

from grpokit.answers.format import AnswerFormat
from grpokit.answers.kinds.label import named_in
from grpokit.answers.phrases import words_of
from grpokit.evaluation.estimates import SIGNIFICANCE, exact_p_value, share_interval

MIN_OVERLAP = 0.25  # of two replies' words, above which the second still says what the first did
USUAL_LOSS = 0.1  # the share of replies that fall below that overlap in a model that has lost nothing
Reply = dict[str, Any]  # a question, a completion, and for a bundled question whether it is `answered`


def is_answered(reply: str, words: list[str], layout: AnswerFormat) -> bool:
    """Say whether a reply has one of the right words, and none of a task's markup, which nobody asked for."""
    has_markup = any(tag in reply for tag in layout.tags if "think" not in tag)
    return not has_markup and bool(named_in(reply, words))


def overlap(one: str, other: str) -> float:
    """Return the F1 of two texts' words."""
    first = Counter(words_of(one.casefold()))
    second = Counter(words_of(other.casefold()))
    return 2 * (first & second).total() / max(1, first.total() + second.total())


def compare_retention(before: list[Reply], after: list[Reply]) -> dict[str, Any] | None:
    """Count the prompts that were answered before, and are no longer. It is None where the two share no prompt.

    A prompt of the user's own has no right words, so its reply must say much the same as before.
    """
    later = {reply["question"]: reply for reply in after}
    pairs = [(old, later[old["question"]]) for old in before if old["question"] in later]
    if not pairs:
        return None
    has_words = "answered" in pairs[0][0]
    # Each prompt that was answered before has an outcome: its new reply, and whether that still answers it.
    if has_words:
        outcomes = [(new, new["answered"]) for old, new in pairs if old["answered"]]
    else:
        outcomes = [
            (new, overlap(old["completion"], new["completion"]) >= MIN_OVERLAP)
            for old, new in pairs
            if words_of(old["completion"])
        ]
    lost = [new for new, is_kept in outcomes if not is_kept]
    if has_words:
        gained = sum(new["answered"] and not old["answered"] for old, new in pairs)
        is_clear = len(lost) > gained and exact_p_value(gained, len(lost)) < 2 * SIGNIFICANCE
    else:
        gained = 0
        is_clear = bool(lost) and share_interval([not is_kept for _, is_kept in outcomes])[0] > USUAL_LOSS
    counts = {"n": len(pairs), "before": len(outcomes), "lost": len(lost), "gained": gained}
    return counts | {"is_clear_loss": is_clear, "is_own": not has_words, "examples": lost[:3]}
