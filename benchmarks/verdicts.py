"""How often the verdict on a metric is `better`, in simulation: with no true change, and with one."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.stats import norm

from grpokit.evaluation.comparison import compare

# Each turns a problem's standing, which is normal, into a score.
SHAPES: dict[str, Callable[[Any], Any]] = {
    "binary, half right": lambda standing: 1.0 * (standing > 0),
    "binary, 5% right": lambda standing: 1.0 * (standing > norm.ppf(0.95)),
    "skewed, log-normal": lambda standing: np.exp(1.5 * standing),
    "five levels, 85% at the top": lambda standing: np.digitize(standing, norm.ppf([0.02, 0.05, 0.1, 0.15])) / 4,
}
SIZES = (30, 100, 300, 1000)
CORRELATION = 0.7  # of a problem's standing before and after


def scores_file(values: Any) -> dict[str, Any]:
    rows = [{"id": f"{n:04}", "value": value, "weight": 1, "length": 9} for n, value in enumerate(values.tolist())]
    return {"format_version": 1, "measure": "score", "metric": "metric", "rows": rows}


def simulate(shape: str, size: int, gain: float, trials: int) -> tuple[float, float]:
    """The share of `better`, and of intervals that hold the true difference. `gain` is in standard deviations."""
    rng, score = np.random.default_rng(0), SHAPES[shape]
    everyone = norm.ppf(np.linspace(0, 1, 200_001)[1:-1])
    truth, better, covered = score(everyone + gain).mean() - score(everyone).mean(), 0, 0
    for _ in range(trials):
        before, after = rng.multivariate_normal([0, gain], [[1, CORRELATION], [CORRELATION, 1]], size).T
        found = compare(scores_file(score(before)), scores_file(score(after)))
        better += found["verdict"] == "better"
        covered += found["interval"][0] <= truth <= found["interval"][1]
    return better / trials, covered / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--gain", type=float, default=0.3)
    options = parser.parse_args()
    print("| scores | problems | better, with no change | better, with the gain | the interval holds the gain |")
    for shape in SHAPES:
        for size in SIZES:
            (false, _), found = (simulate(shape, size, gain, options.trials) for gain in (0, options.gain))
            print(f"| {shape} | {size:,} | {false:.1%} | {found[0]:.0%} | {found[1]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
