"""Estimates and their 95% intervals. Throughout, one problem is one independent observation."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance

from scipy.optimize import brentq
from scipy.special import bdtr, stdtr, stdtrit

SIGNIFICANCE = 0.05
Z = NormalDist().inv_cdf(0.975)
Interval = tuple[float, float]


def share_interval(values: Sequence[float]) -> Interval:
    """Return Wilson's interval for a mean of values from 0 to 1. Values between the ends count as a larger sample."""
    share = fmean(values)
    variance = pvariance(values)
    n = len(values) * (share * (1 - share) / variance if variance else 1)
    centre = share + Z**2 / (2 * n)
    half = Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2))
    scale = 1 + Z**2 / n
    return max(0.0, (centre - half) / scale), min(1.0, (centre + half) / scale)


def mean_interval(values: Sequence[float]) -> Interval:
    half = Z * math.sqrt(pvariance(values) / max(1, len(values) - 1))
    return fmean(values) - half, fmean(values) + half


def ratio_estimate(values: Sequence[float], weights: Sequence[float]) -> tuple[float, Interval, float]:
    """Return the sum of the values over that of the weights, its interval, and the t-test's p-value for its being 0."""
    n = len(values)
    total = sum(weights)
    mean = sum(values) / total
    if n < 2:
        return mean, (mean, mean), 1.0
    squares = sum((value - mean * weight) ** 2 for value, weight in zip(values, weights, strict=True))
    error = math.sqrt(squares * n / (n - 1)) / total
    half = float(stdtrit(n - 1, 0.975)) * error
    p_value = 2 * float(stdtr(n - 1, -abs(mean) / max(error, 1e-6)))
    return mean, (mean - half, mean + half), p_value


def _padded_interval(values: Sequence[float], weights: Sequence[float], padding: list[float]) -> Interval:
    """Return a t-interval with a few made-up extremes added, as Agresti and Coull do for shares.

    A skewed or heavily tied sample often lacks its rare values, and its own spread would then be too small.
    """
    padded_values = [*values, *padding]
    padded_weights = list(weights) + [fmean(weights)] * len(padding)
    weighted = [value * weight for value, weight in zip(padded_values, padded_weights, strict=True)]
    _, interval, _ = ratio_estimate(weighted, padded_weights)
    return interval


def score_estimate(values: Sequence[float], weights: Sequence[float]) -> tuple[float, Interval]:
    """Return the weighted mean of scores of any scale, and its interval."""
    mean = fmean(values, weights)
    if set(values) <= {0, 1} and len(set(weights)) == 1:
        low, high = share_interval(values)
    else:
        low, high = _padded_interval(values, weights, [min(values), max(values)] * 2)
    return mean, (min(low, mean), max(high, mean))


def paired_estimate(changes: Sequence[float], weights: Sequence[float]) -> tuple[Interval, float]:
    """Return the interval of the mean change, and the p-value that each change could as well have had either sign.

    That test assumes no shape of the scores. For scores of 0 and 1 it is McNemar's, with a continuity correction.
    """
    moves = [change * weight for change, weight in zip(changes, weights, strict=True) if change]
    if not moves:
        return (0.0, 0.0), 1.0
    corrected_total = abs(sum(moves)) - min(map(abs, moves))
    largest = max(map(abs, changes))
    p_value = math.erfc(max(0.0, corrected_total) / math.hypot(*moves) / math.sqrt(2))
    return _padded_interval(changes, weights, [-largest, largest]), p_value


def pass_at(k: int, right: int, samples: int) -> float:
    """Return the unbiased estimate of the chance that one of k samples is right (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def exact_p_value(gained: int, lost: int) -> float:
    """Return McNemar's exact p-value. If the models were equally good, each changed problem would be a coin toss."""
    changed = gained + lost
    if not changed:
        return 1.0
    return min(1.0, 2 * float(bdtr(min(gained, lost), changed, 0.5)))


def difference_interval(gained: int, lost: int, n: int) -> Interval:
    """Return Tango's score interval for the difference of two paired shares."""

    def score(difference: float) -> float:
        slope = (2 * n - gained + lost) * difference - gained - lost
        discriminant = slope**2 + 8 * n * lost * difference * (1 - difference)
        lost_share = (math.sqrt(max(0.0, discriminant)) - slope) / (4 * n)
        variance = n * (2 * lost_share + difference * (1 - difference))
        return (gained - lost - n * difference) / math.sqrt(max(variance, 1e-18))

    observed = (gained - lost) / n
    low = -1.0 if lost == n else brentq(lambda difference: score(difference) - Z, -1, observed)
    high = 1.0 if gained == n else brentq(lambda difference: score(difference) + Z, observed, 1)
    return low, high


def detectable_difference(changed: int, n: int) -> float:
    """Estimate the smallest true difference that the test finds four times in five, where so many problems change."""
    needed = Z + NormalDist().inv_cdf(0.8)
    return min(1.0, needed * math.sqrt(max(changed, needed**2)) / n)
