"""Find the column whose text earns the rewards, and write a row's reply from it."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING

from grpokit.answers.format import AnswerFormat, boxed_contents
from grpokit.answers.gold import gold_answer
from grpokit.data.mixing import without_added
from grpokit.data.problems import Problem
from grpokit.data.prompts import tells_format
from grpokit.rollout.groups import Group, Prompt, Rollout, Sequence, Turn
from grpokit.scoring.rewards import RewardError
from grpokit.scoring.scorer import Scorer

if TYPE_CHECKING:
    from grpokit.training.base import RecipeTrainer

MAX_COLUMNS = 4  # that are tried, because a reward may be slow or paid for
_GOLD = re.compile(r"(?i)answer|solution|gold|target|reference|expected|output|response|code|sql|query|label|truth")
_SOLUTIONS = ("solution", "reasoning", "rationale", "explanation")


def solution_of(problem: Problem) -> str:
    """Return the row's worked solution without its final answer or calculator notes, or nothing."""
    written = problem.get("data_answer")
    if isinstance(written, str) and "####" in written:
        return re.sub(r"<<[^<>]*>>", "", written.rpartition("####")[0]).strip()
    texts = [value for name, value in problem.items() if name.casefold() in _SOLUTIONS and isinstance(value, str)]
    texts += [written] if isinstance(written, str) and boxed_contents(written) else []
    return next((text.strip() for text in texts if len(text.split()) > 3 and text != problem.get("answer")), "")


@dataclass(frozen=True)
class Gold:
    """A way to write each row's right reply."""

    column: str
    layout: AnswerFormat | None  # None: the bare text
    rewards: tuple[int, ...] = ()  # the places of the rewards that tell a row's own reply from another's

    def text(self, problem: Problem) -> str:
        value = problem.get(self.column)
        if self.column == "answer" and (gold := gold_answer(value)):
            return gold
        return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, default=str)

    def reasoning(self, problem: Problem) -> str:
        return solution_of(problem) if self.layout and self.column == "answer" else ""

    def reply(self, problem: Problem) -> str:
        return self.layout.write(self.reasoning(problem), self.text(problem)) if self.layout else self.text(problem)

    def merit(self, rollout: Rollout, weights: Callable[[int], float]) -> float:
        """Return what a rollout earns for its answer, and not for its format."""
        values = (weights(place) * rollout.rewards[place] for place in self.rewards)
        return sum(value for value in values if not math.isnan(value))


def weight_of(scorer: Scorer) -> Callable[[int], float]:
    return lambda place: scorer.weights[place] if scorer.weights else 1.0


def reply_ids(trainer: "RecipeTrainer", text: str) -> list[int]:
    """Return the tokens that the model would sample to write this text and stop."""
    return [*trainer.sampler.codec.tokenizer.encode(text, add_special_tokens=False), *trainer.sampling.end_tokens[:1]]


def scored_replies(trainer: "RecipeTrainer", rows: list[Problem], replies: list[list[str]]) -> list[Group]:
    """Score the replies to each row as if the model had written them. Every rank calls this."""

    def rollout(text: str) -> Rollout:
        return Rollout([Sequence(Prompt([]), [Turn(reply_ids(trainer, text))])], text, False)

    groups = [Group(row, list(map(rollout, texts))) for row, texts in zip(rows, replies, strict=True)]
    return Scorer(trainer.scorer.rewards, trainer.scorer.weights).score(groups, trainer.state)


def _tried(trainer: "RecipeTrainer", gold: Gold, rows: list[Problem]) -> tuple[float, Gold] | None:
    """Return what these replies earn, if they earn more on their own rows than on others."""
    pairs = [(row, next((each for each in rows if gold.text(each) not in ("", gold.text(row))), None)) for row in rows]
    known = [(row, other) for row, other in pairs if other and gold.text(row)]
    if len(known) < 4:
        return None
    with suppress(RewardError):  # a reward need not understand every column
        replies = [[gold.reply(row), gold.reply(other)] for row, other in known]
        groups, weight = scored_replies(trainer, [row for row, _ in known], replies), weight_of(trainer.scorer)

        def tells_apart(place: int) -> bool:
            gains = [weight(place) * (g.rollouts[0].rewards[place] - g.rollouts[1].rewards[place]) for g in groups]
            gains = [gain for gain in gains if not math.isnan(gain)]
            return len(gains) >= 4 and min(gains) >= 0 and fmean(gain > 0 for gain in gains) >= 0.7

        if places := tuple(filter(tells_apart, range(len(trainer.scorer.rewards)))):
            return fmean(group.rollouts[0].reward for group in groups), replace(gold, rewards=places)
    return None


def find_gold(trainer: "RecipeTrainer", rows: list[Problem]) -> Gold | None:
    """Try the likely columns of a few training rows on the run's own rewards, and return the one that earns most."""
    layout = trainer.run_config.answer_format
    names = dict.fromkeys(name for row in rows for name in ("answer", *without_added(row)) if _GOLD.search(name))
    for form in [layout, None] if tells_format(rows[0]["prompt"], layout) else [None]:
        found = []
        for name in list(names)[:MAX_COLUMNS]:
            if result := _tried(trainer, Gold(name, form), rows):
                if name == "answer":
                    return result[1]
                found.append(result)
        if found:
            return max(found, key=lambda result: result[0])[1]
    return None
