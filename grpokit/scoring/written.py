"""Score replies that we wrote, as if the model had sampled them."""

from transformers import TrainerState

from grpokit.data.problems import Problem
from grpokit.rollout.groups import Group, Prompt, Rollout, Sequence, Turn
from grpokit.scoring.scorer import Scorer
from grpokit.types import Tokenizer


def reply_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the tokens that the model would sample to write this text and stop."""
    return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id or 0]


def scored_replies(tokenizer: Tokenizer, scorer: Scorer, rows: list[Problem], replies: list[list[str]]) -> list[Group]:
    """Return a scored group of these replies for each row. Every rank calls this."""

    def rollout(text: str) -> Rollout:
        return Rollout([Sequence(Prompt([]), [Turn(reply_ids(tokenizer, text))])], text, cut_off=False)

    groups = [Group(row, list(map(rollout, texts))) for row, texts in zip(rows, replies, strict=True)]
    return Scorer(scorer.rewards, scorer.weights).score(groups, TrainerState(max_steps=1, epoch=0.0))
