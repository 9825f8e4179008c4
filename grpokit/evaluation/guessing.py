"""Compare a model with the best constant answer, which needs no model at all."""

from collections import Counter
from typing import Any

from grpokit.answers.format import AnswerFormat, completion_text
from grpokit.answers.gold import gold_answers
from grpokit.answers.grader import stated_answer
from grpokit.answers.kinds.label import spelling
from grpokit.answers.numbers import PLAIN, normalise
from grpokit.evaluation.changes import Change, Pair, Test, distinct
from grpokit.evaluation.estimates import SIGNIFICANCE
from grpokit.evaluation.problem_results import Result


def _canonical(answer: str) -> str:
    """Return one spelling for 1,200 and $1200.0, or for Card_arrival and card arrival."""
    number = normalise(answer[:200]).replace(",", "")
    if PLAIN.fullmatch(number):
        return number.rstrip("0").rstrip(".") if "." in number else number
    return spelling(answer)


def _said(result: Result) -> str:
    """Return a reply's answer. A file of an earlier release holds only the whole reply."""
    if "prediction" in result:
        return result["prediction"]
    reply = completion_text(result.get("completion", ""))
    return stated_answer(reply, AnswerFormat(), result) if "answer" in result else reply


def _commonest(answers: list[list[str]]) -> tuple[str, float]:
    """Return the answer that most of the lists hold, as it is first written, and the share of them that do."""
    written = {_canonical(answer): answer for accepted in reversed(answers) for answer in accepted}
    counts = Counter(answer for accepted in answers for answer in dict.fromkeys(map(_canonical, accepted)))
    answer, count = counts.most_common(1)[0]
    return written[answer], count / len(answers)


def _summary(pairs: list[Pair], guess: str, values: list[float], key: str, test: Test) -> dict[str, Any]:
    """Test the second model's lead over a constant `guess`, which earns these `values`."""
    guessed = [(new | {key: value}, new) for (_, new), value in zip(pairs, values, strict=True)]
    lead = Change.of(guessed, key, test)
    said, share = _commonest([[_said(copies[0][1])] for copies in distinct(pairs)])
    return {
        "constant_answer": guess,
        "constant_score": lead.before,
        "beats_constant": lead.difference > 0 and lead.p_value < 2 * SIGNIFICANCE,  # a one-sided test
        "p_value": lead.p_value / 2 if lead.difference > 0 else 1 - lead.p_value / 2,
        "commonest_answer": said,
        "commonest_share": share,
    }


def against_constant_answer(pairs: list[Pair], test: Test) -> dict[str, Any]:
    """Compare the second model's answers, with tags ignored, with the commonest gold answer."""
    guess, _ = _commonest([gold_answers(copies[0][1]["answer"]) for copies in distinct(pairs)])
    values = [float(_canonical(guess) in map(_canonical, gold_answers(new["answer"]))) for _, new in pairs]
    return _summary(pairs, guess, values, "lenient_correct", test)


def against_constant_reply(pairs: list[Pair], reply: str | None, test: Test) -> dict[str, Any] | None:
    """Compare the second model's scores with those of one reply to every problem, where its file has them.

    A reply that earns the same everywhere is no guess at anything: the metric then does not depend on the problem.
    """
    values = [new.get("constant_value") for _, new in pairs]
    if reply is None or len(set(values)) < 2:
        return None
    return _summary(pairs, reply, [value or 0.0 for value in values], "value", test)
