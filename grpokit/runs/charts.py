"""Lay out the report's curves, for its template to draw as SVG.

A library makes a larger page: for a curve of 250 points, matplotlib wrote 11 kB and pygal 22 kB, where this takes 3 kB.
"""

import math
from dataclasses import dataclass
from statistics import fmean

from grpokit.types import Metrics

WIDTH, HEIGHT = 260, 110  # of the plot, without its labels
MAX_POINTS = 250  # more are averaged
POINTS_FOR_REACH = 20  # for so many points, smoothing takes one more neighbour on each side
Points = list[tuple[float, float]]


@dataclass
class Chart:
    """The lines and the ticks of one chart, in SVG coordinates."""

    title: str
    lines: dict[int, str]  # a run's index, and its polyline
    x_ticks: list[tuple[float, str]]  # a position, and its label
    y_ticks: list[tuple[float, str]]
    window: int  # how many logged values each point is the mean of


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / MAX_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]


def _smoothed(points: Points, reach: int) -> Points:
    """Replace each value by the mean of those that lie at most `reach` points from it."""
    smoothed = []
    for index, (x, _) in enumerate(points):
        neighbours = points[max(0, index - reach) : index + reach + 1]
        smoothed.append((x, fmean(y for _, y in neighbours)))
    return smoothed


def _ticks(low: float, high: float, smallest: float = 0.0) -> list[float]:
    """Return a few round values that enclose the range."""
    span = high - low if high - low > 1e-4 * abs(high) else (abs(high) or 1.0)
    power = 10 ** math.floor(math.log10(span / 4))
    step = max(smallest, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 4))
    first = math.floor(low / step + 1e-9)
    last = max(first + 1, math.ceil(high / step - 1e-9))
    return [index * step for index in range(first, last + 1)]


def chart(title: str, key: str, runs: list[list[Metrics]], form: str = ".5g", is_noisy: bool = False) -> Chart | None:
    """Chart one metric of each run, or return None where no run logged it. A noisy one is smoothed."""
    found = [[(row["step"], row[key]) for row in rows if isinstance(row.get(key), int | float)] for rows in runs]
    curves = {index: _thinned(points) for index, points in enumerate(found) if points}
    if not curves:
        return None
    first = min(curves)  # the first run that logged the metric decides the smoothing
    reach = len(curves[first]) // POINTS_FOR_REACH if is_noisy else 0
    window = (2 * reach + 1) * math.ceil(len(found[first]) / MAX_POINTS)
    curves = {index: _smoothed(points, reach) for index, points in curves.items()}
    xs, ys = zip(*(point for points in curves.values() for point in points), strict=True)
    steps = _ticks(0, max(xs), 1)
    values = _ticks(min(*ys, 0.99), max(ys), 0.01) if form.endswith("%") else _ticks(min(ys), max(ys))

    def x(step: float) -> float:
        return round(WIDTH * step / steps[-1], 1)

    def y(value: float) -> float:
        return round(HEIGHT * (values[-1] - value) / (values[-1] - values[0]), 1)

    # A lone point is drawn twice, so that its round cap shows.
    lines = {
        run: " ".join(f"{x(step)},{y(value)}" for step, value in points + points[-1:]) for run, points in curves.items()
    }
    x_ticks = [(x(step), f"{step:,.0f}") for step in steps]
    y_ticks = [(y(value), format(value, form)) for value in values]
    return Chart(title, lines, x_ticks, y_ticks, window)
