"""Score a model on held-out problems. The judge is the library's, so editing a reward never moves it."""

from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from grpokit.answers.format import AnswerFormat
from grpokit.answers.judge import is_correct, is_leniently_correct
from grpokit.data.problems import Problem
from grpokit.rollout.sampler import Sampler

FORMAT_VERSION = 1


def evaluate(sampler: Sampler, problems: list[Problem], layout: AnswerFormat) -> dict[str, Any]:
    """Answer each problem greedily, each rank taking its share, and return the contents of an evaluation file."""
    with PartialState().split_between_processes(problems) as share:
        prompt_ids = sampler.codec.encode([problem["prompt"] for problem in share])
        completions = sampler.engine.generate(prompt_ids, sampler.sampling.greedy()) if share else []
    results = []
    for problem, ids, completion in zip(share, prompt_ids, completions, strict=True):
        text = sampler.text(ids, completion.token_ids)
        results.append(
            {
                "question": problem["question"],
                "answer": problem["answer"],
                "completion": text,
                "correct": is_correct(text, problem["answer"], layout.answer_tag),
                "lenient_correct": is_leniently_correct(text, problem["answer"], layout.answer_tag),
                "formatted": layout.matches(text),
                "cut_off": sampler.is_cut_off(completion.token_ids),
                "length": len(completion.token_ids),
                "columns": {
                    key: value for key, value in problem.items() if key not in ("prompt", "question", "answer")
                },
            }
        )
    results = gather_object(results)

    def mean(key: str) -> float:
        return fmean(result[key] for result in results)

    return {
        "format_version": FORMAT_VERSION,
        "n": len(results),
        "accuracy": mean("correct"),
        "lenient_accuracy": mean("lenient_correct"),
        "format_rate": mean("formatted"),
        "cut_off_rate": mean("cut_off"),
        "mean_length": mean("length"),
        "problems": results,
    }


def describe(scores: dict[str, Any]) -> str:
    return (
        f"accuracy {scores['accuracy']:.1%} ({scores['lenient_accuracy']:.1%} with tags ignored), "
        f"format rate {scores['format_rate']:.1%}, on {scores['n']:,} problems"
    )
