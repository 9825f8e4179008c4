"""Prompts, turns, sequences, rollouts and groups: what sampling hands to the rewards, the recipe and evaluation."""

import math
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from grpokit.data.problems import Problem
from grpokit.data.prompts import Messages
from grpokit.tokens.examples import SAMPLER, Example, example_of, with_columns, with_images
from grpokit.tokens.token_ids import IGNORED


@dataclass(frozen=True)
class Prompt:
    """The tokens that a sequence starts from, and the images that some of them stand for."""

    token_ids: list[int]
    images: tuple[str, ...] = ()  # paths or data URLs


@dataclass(frozen=True)
class Turn:
    """A run of tokens that the model sampled, or that were inserted for it to read."""

    token_ids: list[int]
    logprobs: list[float] | None = None  # the sampler's, where it reports them
    sampled: bool = True
    images: tuple[str, ...] = ()


@dataclass
class Sequence:
    """A prompt and the turns that followed it, exactly as the model saw them."""

    prompt: Prompt
    turns: list[Turn] = field(default_factory=list)

    @property
    def token_ids(self) -> list[int]:
        """The tokens after the prompt."""
        return [token for turn in self.turns for token in turn.token_ids]

    @property
    def images(self) -> list[str]:
        return [*self.prompt.images, *(image for turn in self.turns for image in turn.images)]

    def example(self) -> Example:
        """Return an example that trains on the sampled tokens, with the sampler's log-probabilities of them."""
        labels = [token if turn.sampled else IGNORED for turn in self.turns for token in turn.token_ids]
        sampled = [turn.logprobs or [math.nan] * len(turn.token_ids) for turn in self.turns if turn.sampled]
        example = with_images(example_of(self.prompt.token_ids, self.token_ids, labels), self.images)
        return with_columns(example, {SAMPLER: list(chain.from_iterable(sampled))})


@dataclass
class Rollout:
    """One attempt at a problem. Scoring fills in the fields that have a default."""

    sequences: list[Sequence]  # several where a later request does not continue an earlier one
    text: str  # the text of the last reply
    cut_off: bool
    correct: bool = False
    lenient_correct: bool = False  # with tags ignored
    formatted: bool = False
    rewards: list[float] = field(default_factory=list)  # each reward's value, and NaN where it abstains
    counted: list[float] = field(default_factory=list)  # the values that are learnt from; see scoring/abstentions.py
    reward: float = 0.0  # the weighted total of `counted`
    failed: bool = False  # whether the call of a reward failed, through no fault of the rollout's
    extras: dict[str, Any] = field(default_factory=dict)  # what the rewards passed to `log_extra`
    # Only with tools, an environment or an agent:
    prompt: Messages | None = None  # with what the environment added
    messages: Messages | None = None  # all that followed the prompt
    calls: list[tuple[str | None, bool]] = field(default_factory=list)  # each call's tool, and whether it failed
    out_of_turns: bool = False
    environment: Any = None  # the instance, only on the rank that sampled the rollout
    environment_reward: Any = None  # the environment's own reward, or the sum of what an agent returned
    reward_parts: dict[str, float] = field(default_factory=dict)  # the named numbers that an agent returned
    fault: str | None = None  # how an agent failed, as a key of FAULTS. No reward scores such a rollout.
    trace: str = ""  # what to show of that fault

    @property
    def completion(self) -> str | Messages:
        """The reply, or the whole transcript, as the run folder holds it."""
        return self.messages or self.text

    @property
    def prompt_ids(self) -> list[int]:
        return self.sequences[0].prompt.token_ids

    @property
    def turns(self) -> list[Turn]:
        return [turn for sequence in self.sequences for turn in sequence.turns]

    @property
    def token_ids(self) -> list[int]:
        return [token for turn in self.turns for token in turn.token_ids]

    @property
    def sampled_ids(self) -> list[int]:
        return [token for turn in self.turns if turn.sampled for token in turn.token_ids]

    @property
    def length(self) -> int:
        return len(self.sampled_ids)

    @property
    def never_began(self) -> bool:
        """Whether an agent failed before the model had said anything, so that the model cannot be to blame."""
        return bool(self.fault) and not self.length

    @property
    def is_scored(self) -> bool:
        """Whether the rollout has a total reward. One that has none is left out of its group, and is not a 0."""
        return not all(map(math.isnan, self.counted))

    @property
    def is_blamed(self) -> bool:
        """Whether a reward could not score this rollout, although it scored others for the same problem."""
        return any(
            math.isnan(given) != math.isnan(used) for given, used in zip(self.rewards, self.counted, strict=True)
        )

    def examples(self) -> list[Example]:
        return [sequence.example() for sequence in self.sequences]


@dataclass
class Group:
    """One problem's rollouts."""

    problem: Problem
    rollouts: list[Rollout]

    @property
    def scored(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.is_scored]

    @property
    def has_signal(self) -> bool:
        """Whether the total rewards differ by more than a rounding error."""
        totals = [rollout.reward for rollout in self.scored] or [0.0]
        return not math.isclose(min(totals), max(totals), abs_tol=1e-12)


def rollouts_of(groups: list[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]
