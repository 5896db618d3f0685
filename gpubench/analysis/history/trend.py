"""Judge every night of a series against a baseline: each metric's usual level and noise in the nights before it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from gpubench.analysis.history.quality_figure import ScoreKind, quality_figures
from gpubench.analysis.history.series import Night
from gpubench.analysis.rates import geometric_mean, mean, t_quantile, variance
from gpubench.metrics import METRICS
from gpubench.options import Thresholds
from gpubench.result import Result
from gpubench.storage.runs.baseline_marks import Mark

BASELINE_NIGHTS = 20
MINIMUM_NIGHTS = 5  # with fewer, the noise estimate is too uncertain to use

_MAD_TO_DEVIATION = 1.4826  # for normal noise
_OUTLIER_DEVIATIONS = 4.0  # wide, because trimming ordinary nights would narrow the band
# The chance of seeing a decline in a steady series. It is small, as the mistake leaves the baseline too high.
_DECLINE_CHANCE = 0.002
FigureKind = Literal["rate", "quality", "peak_heap_bytes", "tensorflow_peak_bytes", "framework_peak_bytes"]
NightVerdict = Literal["ok", "faster", "inconclusive", "running", "slower", "worse", "more-memory", "failed"]
ALARMS = ("slower", "worse", "more-memory", "failed")

# The chance that noise alone takes a metric out of its band. Over all four metrics, a series has a false
# alarm on under 1% of nights. A smaller chance for throughput would miss 15% drops.
_RATE_CHANCE = 0.003
_OTHER_CHANCE = 0.0005
_ALARM_FOR: dict[FigureKind, NightVerdict] = {"rate": "slower", "quality": "worse"}  # the others are of memory
_Name = str | ScoreKind  # what a baseline is kept under
_Trackers = dict[_Name, "Tracker"]
DEFAULT_THRESHOLDS = Thresholds()


@dataclass(frozen=True)
class Baseline:
    """A metric's usual level. An unchanged night is below `center - margin` with the chance given to `fit`."""

    center: float
    margin: float
    nights: int


def _without_outliers(values: Sequence[float], threshold: float) -> list[float]:
    """Return the values without outliers.

    The median deviation of a few nights can be tiny, so values within twice the threshold always stay.
    """
    middle = median(values)
    deviation = _MAD_TO_DEVIATION * median([abs(value - middle) for value in values])
    bound = max(_OUTLIER_DEVIATIONS * deviation, 2 * threshold)
    return [value for value in values if abs(value - middle) <= bound]


def _decline(values: Sequence[float]) -> tuple[int, float] | None:
    """Test for a downward slope or step.

    Returns the number of nights before it and the residual variance, or None if neither is significant.
    """
    count, center = len(values), mean(values)
    total = variance(values) * (count - 1)
    slope = sum((index - (count - 1) / 2) * (value - center) for index, value in enumerate(values))
    # Each candidate is (the sum of squares that it explains, the number of nights before it).
    candidates = [(slope**2 * 12 / (count**3 - count), MINIMUM_NIGHTS)] if slope < 0 else []
    lead = 0.0
    for before, value in enumerate(values[:-1], start=1):
        lead += value - center
        if before >= MINIMUM_NIGHTS and lead > 0:
            candidates.append((lead**2 * count / (before * (count - before)), before))
    explained, before = max(candidates, default=(0.0, count))
    residual = max(total - explained, 0.0) / (count - 2)
    return (before, residual) if explained > residual * t_quantile(1 - _DECLINE_CHANCE, count - 2) ** 2 else None


def fit(values: Sequence[float], threshold: float, chance: float) -> Baseline | None:
    """Return a one-sided prediction interval for the next night, or None with too few nights.

    If the values decline, the level comes from the nights before the decline. Otherwise the decline would lower the
    level and count as noise, which would hide a further drop.
    """
    values = _without_outliers(values, threshold)
    if len(values) < MINIMUM_NIGHTS:
        return None
    level, noise, degrees = values, variance(values), len(values) - 1
    if decline := _decline(values):
        level, noise, degrees = values[: decline[0]], decline[1], len(values) - 2
    margin = t_quantile(1 - chance, degrees) * math.sqrt(noise * (1 + 1 / len(level)))
    return Baseline(mean(level), margin, len(values))


class Tracker:
    """Follows one metric from night to night, and builds its baseline from the good nights. Larger is better.

    A `relative` threshold is a share of the baseline's size. That suits a loss, which may be zero or negative and so
    has no logarithm.
    """

    def __init__(self, threshold: float, chance: float, *, relative: bool = False) -> None:
        self._threshold, self._relative = threshold, relative
        self._chance = chance
        self._values: list[float] = []
        self.baseline: Baseline | None = None
        self.shift = 0  # the direction of the last significant change; 0 once a night is back at the baseline

    def threshold_at(self, level: float) -> float:
        """Return the smallest change from `level` that counts."""
        return self._threshold * abs(level) if self._relative else self._threshold

    def observe(self, value: float) -> int:
        """Judge a night and update the baseline. Returns -1 or 1 beyond both noise and threshold, else 0."""
        direction = 0
        if self.baseline:
            change, threshold = value - self.baseline.center, self.threshold_at(self.baseline.center)
            if abs(change) > max(self.baseline.margin, threshold):
                direction = self.shift = 1 if change > 0 else -1
            elif change * self.shift <= threshold:
                self.shift = 0
        # After a lasting change, some nights fall inside the band by chance. Adding them would widen it.
        if not self.shift and (self.baseline is None or len(self._values) < BASELINE_NIGHTS):
            self._values.append(value)
            self.baseline = fit(self._values, self.threshold_at(median(self._values)), self._chance) or self.baseline
        return direction


@dataclass(frozen=True)
class JudgedFigure:
    """One metric of one night. Until there is a baseline, only `value` is known."""

    metric: FigureKind
    name: str
    value: float
    state: Literal["ok", "better", "worse", "inconclusive"]
    baseline: float | None = None
    low: float | None = None  # the noise band
    high: float | None = None
    limit: float | None = None  # past this it is worse: the band's edge or the threshold, whichever is farther
    baseline_nights: int = 0


@dataclass(frozen=True)
class JudgedNight:
    """A night and its verdict."""

    night: Night
    verdict: NightVerdict
    findings: Sequence[JudgedFigure] = ()
    failures: Sequence[str] = ()
    good: bool = False  # it succeeded, and every metric has recovered from any earlier alarm
    restarted: bool = False  # a mark began a new baseline with this night

    @property
    def throughput(self) -> JudgedFigure | None:
        return next((finding for finding in self.findings if finding.metric == "rate"), None)

    @property
    def alarm(self) -> bool:
        return self.verdict in ALARMS


def _failure(run: Result) -> str | None:
    if run.status == "interrupted":
        return f"{run.id} was interrupted."
    if run.status == "failed":
        return f"{run.id} failed: {run.error.message}" if run.error else f"{run.id} failed."
    if run.script and run.status == "ok" and not run.throughput:
        return f"{run.id} took no training step that could be timed."
    if gate := next((gate for gate in run.gates if not gate.passed), None):
        limit = gate.minimum if gate.maximum is None else gate.maximum
        return f"{run.id} missed its limit of {limit:g} for {gate.metric}."
    return None


def _figures(night: Night) -> Iterator[tuple[FigureKind, _Name, float]]:
    """Yield each metric's kind, baseline key and value. A score on another split has another key."""
    if night.rate is not None:
        yield "rate", "examples/s", night.rate
    for scoring, values in quality_figures(night.runs).items():
        yield "quality", scoring, mean(values)
    resources = [run.resources for run in night.runs]
    if peaks := [used.peak_heap_bytes for used in resources if used.peak_heap_bytes and used.peak_heap_bytes > 0]:
        yield "peak_heap_bytes", "peak host memory", geometric_mean(peaks)
    if peaks := [used.framework_peak_bytes for used in resources if used.framework_peak_bytes]:
        # `check --json` names the figure by the key that the results have for it.
        key: FigureKind = "tensorflow_peak_bytes" if resources[0].tensorflow_peak_bytes else "framework_peak_bytes"
        yield key, "peak GPU memory", geometric_mean(peaks)


def _finding(metric: FigureKind, name: _Name, value: float, trackers: _Trackers, limits: Thresholds) -> JudgedFigure:
    """Judge a figure on a scale where noise is additive and larger is better, and update its tracker."""
    scaled: Callable[[float], float]
    unscaled: Callable[[float], float]
    if isinstance(name, ScoreKind):
        scaled = unscaled = METRICS[name.metric].merit
        fresh = Tracker(limits.quality, _OTHER_CHANCE, relative=METRICS[name.metric].relative)
    elif metric == "rate":
        scaled, unscaled, fresh = math.log, math.exp, Tracker(-math.log1p(-limits.rate), _RATE_CHANCE)
    else:
        scaled, unscaled = (lambda size: -math.log(size)), (lambda level: math.exp(-level))
        fresh = Tracker(math.log1p(limits.memory), _OTHER_CHANCE)
    tracker = trackers.setdefault(name, fresh)
    baseline = tracker.baseline
    direction = tracker.observe(scaled(value))
    if baseline is None:
        return JudgedFigure(metric, str(name), value, "inconclusive")
    low, high = sorted(unscaled(baseline.center + side * baseline.margin) for side in (-1, 1))
    return JudgedFigure(
        metric,
        str(name),
        value,
        state="ok" if not direction else "better" if direction > 0 else "worse",
        baseline=unscaled(baseline.center),
        low=low,
        high=high,
        limit=unscaled(baseline.center - max(baseline.margin, tracker.threshold_at(baseline.center))),
        baseline_nights=baseline.nights,
    )


def _verdict(findings: Sequence[JudgedFigure]) -> NightVerdict:
    if worse := next((finding for finding in findings if finding.state == "worse"), None):
        return _ALARM_FOR.get(worse.metric, "more-memory")
    # The first finding is the throughput, or the quality if the night has no throughput.
    if not findings or findings[0].metric not in _ALARM_FOR or findings[0].state == "inconclusive":
        return "inconclusive"
    return "faster" if findings[0].metric == "rate" and findings[0].state == "better" else "ok"


def _point(night: Night, trackers: _Trackers, thresholds: Thresholds, restarted: bool) -> JudgedNight:
    if failures := [failure for run in night.final_runs if (failure := _failure(run))]:
        return JudgedNight(night, "failed", failures=failures, restarted=restarted)
    figures = list(_figures(night))
    findings = [_finding(*figure, trackers, thresholds) for figure in figures]
    good = all(trackers[name].shift >= 0 for _, name, _ in figures)
    return JudgedNight(night, _verdict(findings), findings, good=good, restarted=restarted)


def trend(
    nights: Sequence[Night], marks: Sequence[Mark] = (), thresholds: Thresholds = DEFAULT_THRESHOLDS
) -> list[JudgedNight]:
    """Return each finished night's verdict, as `check` would have given it at the time. `marks` are their series'."""
    trackers: _Trackers = {}
    points = []
    for night in nights:
        if due := [mark for mark in marks if mark.restarts(night.started_at)]:
            marks, trackers = [mark for mark in marks if mark not in due], {}
        points.append(_point(night, trackers, thresholds, restarted=bool(due)))
    return points
