"""Two ways to choose rollouts, on trial in learning.py. Each stands in for a trainer's `_sample_groups`."""

from typing import Any

from grpokit import Group

SCREEN, LARGER = 3, 16  # rollouts of a prompt: to screen it, and in the larger group


def screening(trainer: Any, number: int) -> list[Group]:
    """SPEED-RL: finish a group only where its first few rollouts disagree."""
    size, waiting = trainer._selector.per_rollout, vars(trainer).setdefault("screened", [])
    trainer._selector.planned(number)  # it seeds the draws
    while len(waiting) < size:  # those that are left over serve the next step
        problems = [trainer._dataset[row] for row in trainer._selector.draw(2 * size)]
        waiting += [group for group in trainer.roll_out(problems, SCREEN) if group.has_signal]
    passed, waiting[:] = waiting[:size], waiting[size:]
    rests = trainer.roll_out([group.problem for group in passed], trainer.num_generations - SCREEN)
    return [Group(first.problem, first.rollouts + rest.rollouts) for first, rest in zip(passed, rests, strict=True)]


def pods(trainer: Any, number: int) -> list[Group]:
    """Learn from the most and the least rewarded rollouts of a larger group."""
    half = trainer.num_generations // 2
    groups = trainer.roll_out([trainer._dataset[row] for row in trainer._selector.planned(number)], LARGER)
    ranked = [sorted(group.rollouts, key=lambda rollout: rollout.reward) for group in groups]
    return [Group(group.problem, each[:half] + each[-half:]) for group, each in zip(groups, ranked, strict=True)]


def install(trainer: Any, name: str) -> None:
    sample, record = trainer.sample, trainer.record
    sampled: list[int] = []

    def counted(*arguments: Any) -> list[Group]:
        groups = sample(*arguments)
        sampled.extend(rollout.length for group in groups for rollout in group.rollouts)
        return groups

    def choose(number: int) -> tuple[list[Group], list[bool]]:
        sampled.clear()
        groups = globals()[name](trainer, number)
        return groups, [True] * len(groups)

    trainer.sample, trainer._sample_groups = counted, choose
    trainer.record = lambda found: record(found | {name: sum(sampled) for name in found.keys() & {"tokens/sampled"}})
