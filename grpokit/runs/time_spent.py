"""The phases of a run, and the seconds that each has taken."""

from grpokit.storage.migrations import Stored

HELD_OUT_SCORES = "held-out scores"
VALIDATION_SCORES = "validation scores"
FIRST_SIGNAL = "the warm start"
STEPS = "the rest of the steps"
OTHER = "everything else"
_IN_A_STEP = {"rollouts": "time/rollout", "rewards": "time/reward", "updates": "time/update"}


def time_spent(record: Stored, metrics: list[Stored]) -> dict[str, float]:
    """Return the seconds of each phase, from run.json and metrics.jsonl.

    A run of an early release recorded only the time of its steps.
    """
    steps = [row["step"] - earlier["step"] for earlier, row in zip([{"step": 0}, *metrics], metrics, strict=False)]

    def total(key: str) -> float:
        """Sum a metric, which is logged as a mean over the steps since the line before."""
        return sum((row.get(key) or 0) * count for row, count in zip(metrics, steps, strict=True))

    phases = dict(record.get("seconds") or {STEPS: total("step_time")})
    parts = {name: total(key) for name, key in _IN_A_STEP.items()}
    parts[STEPS] = max(0, phases.pop(STEPS, 0) - sum(parts.values()))
    parts[OTHER] = phases.pop(OTHER, 0)
    return {name: seconds for name, seconds in (phases | parts).items() if seconds}
