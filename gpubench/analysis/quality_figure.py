"""The one figure of quality by which runs are compared, and what it must share to be comparable."""

from collections.abc import Iterable
from typing import NamedTuple

from gpubench.result import Result


class Scoring(NamedTuple):
    metric: str  # "accuracy" or "mean_auc"
    split: str
    examples: int

    def __str__(self) -> str:
        return f"{self.metric.replace('_auc', ' AUC')} on {self.examples:,} {self.split} examples"


def quality_figures(runs: Iterable[Result]) -> dict[Scoring, list[float]]:
    """Accuracy, or mean AUC for multi-label data, of each run that ended well."""
    figures: dict[Scoring, list[float]] = {}
    for run in runs:
        if run.status != "ok" or (quality := run.quality) is None:
            continue
        metric = "mean_auc" if quality.accuracy is None else "accuracy"
        if (value := getattr(quality, metric)) is not None:
            figures.setdefault(Scoring(metric, quality.split, quality.examples), []).append(value)
    return figures
