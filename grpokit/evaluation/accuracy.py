"""Grade held-out answers. The grader is the library's, so editing a reward never moves accuracy."""

from dataclasses import replace
from functools import partial
from operator import itemgetter
from statistics import fmean

from grpokit.answers.format import AnswerFormat
from grpokit.answers.grader import KIND, is_correct, marked_answers, same_value, stated_answer, takes_working
from grpokit.answers.kinds.text import SENTENCE_WORDS
from grpokit.answers.phrases import count_words
from grpokit.config.key_groups import ScoringKeys
from grpokit.data.problems import Problem
from grpokit.data.prompts import mentions
from grpokit.evaluation.estimates import pass_at, share_interval
from grpokit.evaluation.problem_results import Result, breakdowns, per_problem
from grpokit.evaluation.score_file import Scores
from grpokit.rollout.episodes import collect_with_progress
from grpokit.rollout.groups import Group, Rollout
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.scorer import grade_groups, known_labels

_SHARES = {
    "accuracy": "correct",
    "lenient_accuracy": "lenient_correct",
    "format_rate": "formatted",
}


def majority_is_correct(texts: list[str], gold: object, layout: AnswerFormat) -> bool:
    """Vote among the answers, by value. Of equal votes the earliest wins, so a tie does not favour the truth."""
    votes: dict[str, list[str]] = {}
    for text in texts:
        answers = layout.answers(text)
        is_bare = 0 < len(text.split()) <= 2
        if not answers and is_bare:  # with no tag, only a completion that is nothing but a value counts
            answers = [text.strip()]
        if answers:
            known = next((answer for answer in votes if same_value(answers[-1], answer)), answers[-1])
            votes.setdefault(known, []).append(text)
    if not votes:
        return False
    majority = max(votes.values(), key=len)
    return is_correct(majority[0], gold, layout.answer_tag, layout.reasoning_tag)


def _reading(rollout: Rollout, problem: Problem, layout: AnswerFormat, labels: set[str]) -> Result:
    """Return the answer that a reply gives, whether one could be read from it at all, and how much working it shows."""
    prediction = stated_answer(rollout.text, layout, problem, labels)
    is_marked = bool(marked_answers(rollout.text, layout, problem))
    is_short = 0 < count_words(prediction) <= SENTENCE_WORDS + count_words(str(problem["answer"]))
    is_read = rollout.lenient_correct or is_marked or (is_short and not rollout.cut_off)
    reading: Result = {"prediction": prediction, "is_read": is_read}
    if takes_working(problem):
        reading["working"] = count_words(layout.working(rollout.text))
    return reading


def answer_results(sampler: Sampler, greedy: list[Group], config: ScoringKeys) -> list[Result]:
    """Grade the greedy answers, and `eval_samples` sampled ones. Every rank calls this, and gets all the results."""
    layout = config.answer_format
    sampling = replace(sampler.sampling, holds_to_labels=True)
    problems = [group.problem for group in greedy]
    sampled = collect_with_progress("Sampling", sampler, problems, config.eval_samples, sampling)
    sampled = grade_groups(sampled, config)
    labels = known_labels(greedy, config)
    results = []
    for group, samples in zip(grade_groups(greedy, config), sampled, strict=True):
        problem = group.problem
        (rollout,) = group.rollouts
        result = {"question": problem["question"], "answer": problem["answer"], "value": rollout.correct}
        result |= {name: getattr(rollout, name) for name in _SHARES.values()}
        result["tags_asked"] = mentions(rollout.prompt or problem["prompt"], layout.answer_mark)
        result |= {KIND: problem.get(KIND), **_reading(rollout, problem, layout, labels)}
        if samples.rollouts:
            texts = [sample.text for sample in samples.rollouts]
            result["samples_correct"] = sum(sample.correct for sample in samples.rollouts)
            result["majority_correct"] = majority_is_correct(texts, problem["answer"], layout)
        results.append(result)
    return results


def _share(results: list[Result]) -> Scores:
    right = per_problem(results, itemgetter("correct"))
    return {"n": len(right), "accuracy": fmean(right), "interval": share_interval(right)}


def _pass_at(k: int, samples: int, result: Result) -> float:
    return pass_at(k, result["samples_correct"], samples)


def summarise_answers(results: list[Result], samples: int = 0, columns: list[str] | None = None) -> Scores:
    """Return accuracy, the format rate and, with samples, pass@k and the majority vote, each with its interval."""
    shares = {name: per_problem(results, itemgetter(key)) for name, key in _SHARES.items()}
    if samples:
        powers_of_two = (2**power for power in range(samples.bit_length()))
        for k in sorted({samples, *powers_of_two}):
            shares[f"pass@{k}"] = per_problem(results, partial(_pass_at, k, samples))
        shares["majority_accuracy"] = per_problem(results, itemgetter("majority_correct"))
    means = {name: fmean(values) for name, values in shares.items()}
    intervals = {name: share_interval(values) for name, values in shares.items()}
    scores: Scores = {"measure": "accuracy", "samples": samples, **means, "intervals": intervals}
    return scores | breakdowns(results, columns, _share)
