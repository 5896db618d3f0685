"""Pick the quality score by which runs are compared: accuracy, mean AUC for multi-label data, or else the loss."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpubench.analysis.history.series import grouped
from gpubench.analysis.rates import direction, mean
from gpubench.metrics import METRICS, main_metric, metric_value
from gpubench.result import Result


class ScoreKind(NamedTuple):
    """What two scores must share to be comparable."""

    metric: str  # a key of METRICS
    split: str
    examples: int

    def __str__(self) -> str:
        noun = "example" if self.examples == 1 else "examples"
        return f"{METRICS[self.metric].label} on {self.examples:,} {self.split} {noun}"


def quality_verdict(metric: str, a: Sequence[float], b: Sequence[float], threshold: float, margin: float | None) -> str:
    """Return whether B's scores are "better", "worse" or the "same" as A's, or "inconclusive".

    A change counts when it passes both `threshold`, which for a loss is a fraction of A's, and the noise's `margin`.
    """
    gain = METRICS[metric].merit(mean(b) - mean(a))
    least = threshold * abs(mean(a)) if METRICS[metric].relative else threshold
    found = direction(gain, margin, -least, least)
    return {"up": "better", "down": "worse"}.get(found, found)


def randomness_key(run: Result) -> object:
    """Return what identifies a run's random draws. Runs that share it are not independent samples of quality."""
    return run.id if run.mode == "score" or "seed" not in run.config else (run.config["seed"], run.source_run)


def quality_by_seed(runs: Iterable[Result]) -> dict[ScoreKind, list[float]]:
    """Return one score for each seed: the mean over the runs with that seed."""
    figures: dict[ScoreKind, list[float]] = {}
    for alike in grouped(runs, randomness_key).values():
        for scoring, values in quality_figures(alike).items():
            figures.setdefault(scoring, []).append(mean(values))
    return figures


def newest_of_each_seed(runs: Sequence[Result], scoring: ScoreKind | None = None) -> list[Result]:
    """Return the newest run of each seed, oldest first, among those with this `scoring` (or the last run's)."""
    scored = [(run, kind) for run in runs for kind in quality_figures([run])]
    newest = {randomness_key(run): run for run, kind in scored if kind == (scoring or scored[-1][1])}
    return sorted(newest.values(), key=lambda run: run.started_at)


def quality_figures(runs: Iterable[Result]) -> dict[ScoreKind, list[float]]:
    """Return the scores of the successful runs, grouped by how they were scored."""
    figures: dict[ScoreKind, list[float]] = {}
    for run in runs:
        if run.status != "ok" or (quality := run.quality) is None:
            continue
        metric = main_metric(quality)
        if (value := metric_value(quality, metric)) is not None:
            figures.setdefault(ScoreKind(metric, quality.split, quality.examples), []).append(value)
    return figures
