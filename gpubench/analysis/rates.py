"""Means and ratios of rates, with confidence intervals. Noise in rates is multiplicative, so logarithms are used."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from gpubench.result import Result

_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, from `count` samples. Samples that do not vary give no interval."""

    value: float
    low: float | None
    high: float | None
    count: int

    @property
    def margin(self) -> float | None:
        """Half the width of a difference's interval: None with one sample a side, and 0 if several agree exactly."""
        if self.high is None:
            return None if self.count == 2 else 0.0
        return self.high - self.value

    def times(self, factor: float) -> "Estimate":
        """Return the estimate in another unit. `factor` must be positive."""
        low, high = (None if end is None else end * factor for end in (self.low, self.high))
        return Estimate(self.value * factor, low, high, self.count)


def rate_of(result: Result) -> float | None:
    """Return a successful run's examples per second (of inference, for `eval`), or None."""
    measured = result.inference if result.mode == "eval" else result.throughput
    if result.status != "ok" or measured is None:
        return None
    return measured.examples_per_second if 0 < measured.examples_per_second < math.inf else None


def rates_of(results: Iterable[Result]) -> list[float]:
    return list(filter(None, map(rate_of, results)))


def examples_trained(run: Result) -> int:
    return (run.steps or 0) * (run.batch.global_ if run.batch else 0)


@functools.lru_cache(maxsize=4096)
def t_quantile(probability: float, degrees: float) -> float:
    """Return a quantile of Student's t. scipy.special imports several times faster than scipy.stats."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, probability))


def mean(values: Sequence[float]) -> float:
    """Return the mean. It is exact for equal values, so that rounding is never taken for a change or for noise."""
    return values[0] if min(values) == max(values) else fmean(values)


def variance(values: Sequence[float]) -> float:
    """Return the sample variance. `statistics.variance` uses fractions, which is too slow for long histories."""
    center = mean(values)
    return math.fsum((value - center) ** 2 for value in values) / (len(values) - 1)


def geometric_mean(rates: Sequence[float]) -> float:
    # Scaled by the first rate, so that the result is exact for equal rates.
    return rates[0] * math.exp(mean([math.log(rate / rates[0]) for rate in rates]))


def direction(change: float, margin: float | None, below: float, above: float) -> str:
    """Classify a change: "up" or "down" beyond both its margin and a threshold, "same" if surely within them."""
    if margin is None:
        return "inconclusive"
    if change < min(below, -margin):
        return "down"
    if change > max(above, margin):
        return "up"
    return "same" if below <= change - margin and change + margin <= above else "inconclusive"


def logs(rates: Sequence[float]) -> list[float]:
    return [math.log(rate) for rate in rates]


def welch_margin(a_variance: float, a_count: int, b_variance: float, b_count: int) -> float:
    """Return half the width of Welch's 95% interval on a difference of two means."""
    a, b = a_variance / a_count, b_variance / b_count
    if a + b == 0:
        return 0.0
    share = a / (a + b)
    degrees = 1 / (share**2 / (a_count - 1) + (1 - share) ** 2 / (b_count - 1))
    return t_quantile(_UPPER_QUANTILE, degrees) * math.sqrt(a + b)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval on a proportion. Unlike the normal one, it keeps a width at 0 and 1."""
    weight = NormalDist().inv_cdf(_UPPER_QUANTILE) ** 2 / count
    center, margin = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    return (center - margin) / (1 + weight), (center + margin) / (1 + weight)


def difference(a: Sequence[float], b: Sequence[float]) -> Estimate:
    """Return B's mean minus A's. A side with one sample is assumed to be as noisy as the other."""
    if min(len(a), len(b)) == 1 or len(set(a)) == len(set(b)) == 1:
        return one_of_many_differences(a, b, tests=1)
    value, margin = mean(b) - mean(a), welch_margin(variance(a), len(a), variance(b), len(b))
    return Estimate(value, value - margin, value + margin, len(a) + len(b))


def one_of_many_differences(a: Sequence[float], b: Sequence[float], tests: int) -> Estimate:
    """Return B's mean minus A's, with an interval so wide that all of `tests` hold 95% of the time (Bonferroni).

    The variance is pooled: so far into the tail, Welch's fewer degrees of freedom would hide even a collapse.
    """
    value, count = mean(b) - mean(a), len(a) + len(b)
    squares = sum(variance(side) * (len(side) - 1) for side in (a, b) if len(side) > 1)
    if not squares:
        return Estimate(value, None, None, count)
    error = math.sqrt(squares / (count - 2) * (1 / len(a) + 1 / len(b)))
    margin = t_quantile(1 - (1 - _UPPER_QUANTILE) / tests, count - 2) * error
    return Estimate(value, value - margin, value + margin, count)


def _around(value: float, log_margin: float | None, count: int) -> Estimate:
    if log_margin is None:
        return Estimate(value, None, None, count)
    return Estimate(value, value * math.exp(-log_margin), value * math.exp(log_margin), count)


def estimate(rates: Sequence[float]) -> Estimate:
    """Return the geometric mean of one or more rates, with a t interval."""
    count, margin = len(rates), None
    if len(set(rates)) > 1:
        margin = t_quantile(_UPPER_QUANTILE, count - 1) * math.sqrt(variance(logs(rates)) / count)
    return _around(geometric_mean(rates), margin, count)


def ratio(a_rates: Sequence[float], b_rates: Sequence[float]) -> Estimate:
    """Return B's rate over A's, with Welch's interval unless neither side varies. `count` covers both sides."""
    gap = difference(logs(a_rates), logs(b_rates))
    return _around(geometric_mean(b_rates) / geometric_mean(a_rates), gap.margin or None, gap.count)
