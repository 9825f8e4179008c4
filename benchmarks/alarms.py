"""How often each alarm sounds on noise alone: on the logged steps of real runs, shuffled so that nothing has a trend.

python -m benchmarks.alarms RUN [RUN ...]
"""

import argparse
import random
from collections import Counter

from tabulate import tabulate

from grpokit.runs.alarms import RULES, Alarms
from grpokit.storage.folder import RunFolder


def false_alarms(run: RunFolder, steps: int, trials: int) -> dict[str, float]:
    """Return the share of made-up runs in which each alarm sounds. Their steps are drawn from this run's."""
    logged = [{k: v for k, v in row.items() if not k.startswith("eval_")} for row in run.read_lines("metrics.jsonl")]
    rng, counts = random.Random(0), Counter[str]()
    for _ in range(trials):
        drawn = (row | {"step": step} for step, row in enumerate(rng.choices(logged, k=steps), 1))
        counts.update(Alarms(drawn).raised.keys())
    return {name: counts[name] / trials for name in RULES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=RunFolder)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--trials", type=int, default=500)
    options = parser.parse_args()
    found = {str(run.path): false_alarms(run, options.steps, options.trials) for run in options.runs}
    print(
        tabulate([[name, *(f"{each[name]:.1%}" for each in found.values())] for name in RULES], list(found), "github")
    )


if __name__ == "__main__":
    main()
