"""Have the trained model answer a batch of new rows, exactly as an evaluation does."""

import math
import re

from grpokit.answers.grader import stated_answer
from grpokit.config.shared_config import SharedConfig
from grpokit.data.images import with_thumbnails
from grpokit.data.new_rows import NewRow
from grpokit.data.records import Fields
from grpokit.evaluation.greedy import greedy_batch
from grpokit.models.source import prompt_limit
from grpokit.rollout.environment_worker import close_environments
from grpokit.rollout.groups import Group, Rollout
from grpokit.rollout.sampler import Sampler
from grpokit.timing import ProgressLines


def confidence(sampler: Sampler, rollout: Rollout, label: str) -> float | None:
    """Return the model's probability of the tokens of a label, and of the one that ends it."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text.casefold())

    def holds_label(first: int, last: int) -> bool:
        return letters(label) in letters(sampler.codec.tokenizer.decode(ids[first:last]))

    ids = rollout.turns[-1].token_ids
    logprobs = rollout.turns[-1].logprobs
    if not logprobs:
        return None
    start, end = 0, len(ids)
    if letters(label):  # narrow the span to the label's last mention
        start = next((index for index in reversed(range(len(ids))) if holds_label(index, len(ids))), 0)
        end = next((index for index in range(start + 1, len(ids)) if holds_label(start, index)), len(ids))
    return round(math.exp(sum(logprobs[start : end + 1])), 4)


def _result(sampler: Sampler, group: Group, config: SharedConfig) -> Fields:
    (rollout,) = group.rollouts
    if rollout.fault and not rollout.text:
        return {"fault": "the agent failed before the model had answered."}
    prediction = stated_answer(rollout.text, config.answer_format, group.problem, config.label_names)
    result: Fields = {"prediction": prediction, "completion": with_thumbnails(rollout.completion)}
    if sampler.labels:
        result["confidence"] = confidence(sampler, rollout, prediction)
    return result


def answer_rows(sampler: Sampler, rows: list[NewRow], config: SharedConfig, progress: ProgressLines) -> list[Fields]:
    """Return the columns to add to each row, or its `fault` where it has no answer."""
    results: list[Fields] = [{"fault": row.fault} for row in rows]
    problems = {index: row.problem for index, row in enumerate(rows) if row.problem}
    limit = prompt_limit(config, sampler.model.config)
    lengths = sampler.codec.lengths([problem["prompt"] for problem in problems.values()])
    for index, length in zip(list(problems), lengths, strict=True):
        if length > limit:
            del problems[index]
            results[index]["fault"] = f"{rows[index].place}: it has {length:,} tokens, and the model takes {limit:,}."
    try:
        groups = greedy_batch(sampler, list(problems.values()), progress)
    finally:
        close_environments()
    for index, group in zip(problems, groups, strict=True):
        results[index] = _result(sampler, group, config)
    return results
