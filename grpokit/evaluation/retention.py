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
    first, second = (Counter(words_of(text.casefold())) for text in (one, other))
    return 2 * (first & second).total() / max(1, first.total() + second.total())


def compare_retention(before: list[Reply], after: list[Reply]) -> dict[str, Any] | None:
    """Count the prompts that were answered before, and are no longer. It is None where the two share no prompt.

    A prompt of the user's own has no right words, so its reply must say much the same as before.
    """
    later = {reply["question"]: reply for reply in after}
    pairs = [(old, later[old["question"]]) for old in before if old["question"] in later]
    if not pairs:
        return None
    if has_words := "answered" in pairs[0][0]:
        kept = [(old, new, new["answered"]) for old, new in pairs if old["answered"]]
    else:
        kept = [
            (o, n, overlap(o["completion"], n["completion"]) >= MIN_OVERLAP)
            for o, n in pairs
            if words_of(o["completion"])
        ]
    lost = [new for _, new, is_kept in kept if not is_kept]
    gained = sum(new["answered"] and not old["answered"] for old, new in pairs) if has_words else 0
    if has_words:
        is_clear = len(lost) > gained and exact_p_value(gained, len(lost)) < 2 * SIGNIFICANCE
    else:
        is_clear = bool(lost) and share_interval([not is_kept for *_, is_kept in kept])[0] > USUAL_LOSS
    counts = {"n": len(pairs), "before": len(kept), "lost": len(lost), "gained": gained}
    return counts | {"is_clear_loss": is_clear, "is_own": not has_words, "examples": lost[:3]}
