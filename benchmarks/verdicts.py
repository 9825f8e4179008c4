"""How often the verdict on a metric is `better`, in simulation: with no true change, and with one.

With --tricks, both models are equal, and the held-out set or the second model could mislead the verdict.
With --labels, the answers are labels of unequal frequency.
"""

import argparse
from collections.abc import Callable, Sequence
from itertools import count, product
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


TRICKS = ("abstains where it is weak", "ten copies of each problem", "three columns of four values")


def scores_file(values: Any) -> dict[str, Any]:
    rows = [{"id": f"{n:04}", "value": value, "weight": 1, "length": 9} for n, value in enumerate(values.tolist())]
    return {"format_version": 2, "measure": "score", "metric": "metric", "problems": rows}


def simulate(shape: str, size: int, gain: float, trials: int) -> tuple[float, float]:
    """Return the share of `better`, and of intervals that hold the true change. `gain` is in standard deviations."""
    rng, score = np.random.default_rng(0), SHAPES[shape]
    everyone = norm.ppf(np.linspace(0, 1, 200_001)[1:-1])
    truth, better, covered = score(everyone + gain).mean() - score(everyone).mean(), 0, 0
    for _ in range(trials):
        before, after = rng.multivariate_normal([0, gain], [[1, CORRELATION], [CORRELATION, 1]], size).T
        found = compare(scores_file(score(before)), scores_file(score(after)))
        better += found["verdict"] == "better"
        covered += found["interval"][0] <= truth <= found["interval"][1]
    return better / trials, covered / trials


def verdict_shares(trick: str, shape: str, size: int, trials: int) -> dict[str, float]:
    """Return the share of each verdict on two equal models."""
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(trials):
        copies = 10 if "copies" in trick else 1
        standings = rng.multivariate_normal([0, 0], [[1, CORRELATION], [CORRELATION, 1]], size // copies).T
        files = [scores_file(SHAPES[shape](side)) for side in standings]
        columns = rng.integers(4, size=(size, 3)).tolist()
        for scores in files:
            scores["problems"] *= copies
            for row, values in zip(scores["problems"], columns, strict=True):
                row["columns"] = dict(zip("abc", values, strict=True)) if "columns" in trick else {}
        for row, standing in zip(files[1]["problems"], standings[1], strict=False):
            row["value"] = None if "abstains" in trick and standing < 0 else row["value"]
        verdicts.append(compare(files[0], files[1])["verdict"])
    return {name: verdicts.count(name) / trials for name in ("better", "mixed", "worse")}


def label_files(golds: Sequence[object], *said: Sequence[object]) -> list[dict[str, Any]]:
    """Return an evaluation file for each list of the labels that a model gives."""

    def result(number: int, gold: object, label: object) -> dict[str, Any]:
        grades = dict.fromkeys(["correct", "lenient_correct"], bool(gold == label)) | {"formatted": True}
        return {
            "question": f"Q{number}",
            "answer": str(gold),
            "answer_kind": "label",
            "prediction": str(label),
        } | grades

    problems = (list(map(result, count(), golds, labels)) for labels in said)
    return [{"format_version": 2, "measure": "accuracy", "problems": each} for each in problems]


def labelled_verdicts(shares: list[float], gain: float | None, trials: int, size: int = 300) -> dict[str, float]:
    """Return the share of each verdict, where the labels have these shares.

    With no `gain`, both models guess, and the second has moved some way towards the commonest label. With one, the
    first is as often right as that label, and the second is right more often by so much.
    """
    rng, verdicts, labels = np.random.default_rng(0), [], len(shares)
    for _ in range(trials):
        golds, guesses = rng.choice(labels, size, p=shares), rng.integers(labels, size=(2, size))
        if gain is None:
            said = [guesses[0], np.where(rng.random(size) < rng.uniform(0.2, 1), 0, guesses[1])]
        else:
            standings = rng.multivariate_normal([0, 0], [[1, CORRELATION], [CORRELATION, 1]], size).T
            wrong = (golds + rng.integers(1, labels, size)) % labels
            rights = [each < norm.ppf(shares[0] + lead) for each, lead in zip(standings, (0, gain), strict=True)]
            said = [np.where(right, golds, wrong) for right in rights]
        verdicts.append(compare(*label_files(golds.tolist(), *(each.tolist() for each in said)))["verdict"])  # type: ignore[arg-type]
    return {name: verdicts.count(name) / trials for name in ("better", "no_better_than_guessing")}


def print_labels(trials: int) -> None:
    print("| shares of the labels | better, for a drift to the commonest | better, for a gain of ten points |")
    for shares in ([0.55, 0.45], [0.6, 0.3, 0.1], [0.8, 0.2], [0.85, 0.15], [0.3, *[0.1] * 7]):
        false, found = (labelled_verdicts(shares, gain, trials)["better"] for gain in (None, 0.1))
        print(f"| {shares} | {false:.1%} | {found:.0%} |", flush=True)


def print_tricks(trials: int) -> None:
    print("| equal models | scores | problems | better | mixed | worse |")
    for trick, shape, size in product(TRICKS, SHAPES, (60, 300)):
        shares = " | ".join(f"{share:.1%}" for share in verdict_shares(trick, shape, size, trials).values())
        print(f"| {trick} | {shape} | {size} | {shares} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--gain", type=float, default=0.3)
    parser.add_argument("--tricks", action="store_true")
    parser.add_argument("--labels", action="store_true")
    options = parser.parse_args()
    if options.labels:
        return print_labels(options.trials)
    if options.tricks:
        return print_tricks(options.trials)
    print("| scores | problems | better, with no change | better, with the gain | the interval holds the gain |")
    for shape in SHAPES:
        for size in SIZES:
            (false, _), found = (simulate(shape, size, gain, options.trials) for gain in (0, options.gain))
            print(f"| {shape} | {size:,} | {false:.1%} | {found[0]:.0%} | {found[1]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
