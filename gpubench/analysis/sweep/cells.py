"""Gather a sweep's runs into one row for each cell (one combination of the swept settings)."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from gpubench.analysis.history.quality_figure import quality_verdict
from gpubench.analysis.history.series import grouped
from gpubench.analysis.rates import Estimate, estimate, mean, rates_of, ratio, variance
from gpubench.metrics import main_metric, metric_value
from gpubench.options import Thresholds
from gpubench.result import Failure, Result

# Keys of a cell that are not settings.
NAME = "name"  # of the suite's table that the cell came from
CARD = "card"  # with --each-gpu: the UUID

_SHOWN_BY_VALUE = (NAME, "mode", "engine", "config", "model", "dataset", "precision", "pipeline", "optimizer")
_COUNTS = {"gpus": "GPU", "cpu_replicas": "replica", "local_workers": "worker"}
_STANDARD_ERRORS = 2.0  # of a fall in quality: looser than a t test on three repeats, because the result is only advice


class SweepRow:
    """One cell, summarised over its successful runs: rates by geometric mean, memory by peak.

    `baseline` is the first row of its name that has a rate, if there is one before it.
    """

    def __init__(self, results: Sequence[Result], baseline: "SweepRow | None") -> None:
        self.runs = [run for run in results if run.status == "ok"]
        unexplained = Failure("error", "No reason was stored.")
        self.failures = [run.error or unexplained for run in results if run.status == "failed"]
        self.status = "failed" if self.failures else "ok" if self.runs else "unfinished"

        self.example = example = (self.runs or results)[-1]  # it has the cell's settings, devices and batch
        self.cell = example.cell or {}
        self.label = label_of(self.cell) or setup_of(example)
        self.replicas = example.devices.replicas if example.devices else 1

        self.rates = rates_of(self.runs)
        self.rate = estimate(self.rates) if self.rates else None
        self.is_baseline = baseline is None and bool(self.rates)
        self.ratio: Estimate | None = None
        if baseline and self.rates:  # by tokens where both rows have them, since their windows may differ in length
            length, base = example.sequence_length, baseline.example.sequence_length
            self.ratio = ratio(baseline.rates, self.rates).times(length / base if length and base else 1)

        peak = "framework_peak_bytes" if example.devices and example.devices.kind == "gpu" else "peak_rss_bytes"
        self.peak_bytes: int | None = max(_known(self.runs, lambda run: getattr(run.resources, peak)), default=None)

        metric = main_metric(example.quality)
        self.qualities = list(filter(math.isfinite, _known(self.runs, lambda run: metric_value(run.quality, metric))))
        self.metric = metric if self.qualities else None  # a key of METRICS
        self.quality = mean(self.qualities) if self.qualities else None

    def mean_of(self, figure: Callable[[Result], float | None]) -> float | None:
        """Return the mean over the successful runs that have this figure."""
        values = _known(self.runs, figure)
        return mean(values) if values else None


def quality_fell(before: SweepRow, after: SweepRow) -> bool:
    """Return whether `after` is worse by more than seeds explain. Rows without one shared metric are never worse."""
    if before.metric is None or before.metric != after.metric:
        return False
    sides = before.qualities, after.qualities
    error = math.sqrt(sum(variance(side) / len(side) for side in sides if len(side) > 1))
    return quality_verdict(before.metric, *sides, Thresholds.quality, _STANDARD_ERRORS * error) == "worse"


def cell_key(cell: Mapping[str, Any] | None, without: Collection[str] = ()) -> str:
    """Return a key that is equal for cells that agree on every axis except those in `without`."""
    return json.dumps({axis: value for axis, value in (cell or {}).items() if axis not in without}, sort_keys=True)


def label_of(cell: Mapping[str, Any], without: Collection[str] = ()) -> str:
    """Describe a cell, as in "train, 2 GPUs, batch 64, xla off"."""
    return ", ".join(_word(axis, value) for axis, value in cell.items() if axis not in without)


def setup_of(run: Result) -> str:
    return f"{run.config.get('model', run.mode)} on {run.data.name}"


def _word(axis: str, value: Any) -> str:
    if axis in _SHOWN_BY_VALUE:
        return str(value)
    if axis == CARD:
        return str(value)[:12]  # "GPU-" and the first group of the UUID
    if axis == "gpus" and not str(value).isdigit():
        return "CPU" if value == "cpu" else f"{value} GPUs"
    if axis in _COUNTS:
        return f"{value} {_COUNTS[axis]}{'' if str(value) == '1' else 's'}"
    shown = ("on" if value else "off") if isinstance(value, bool) else value
    return f"{axis.replace('batch_size', 'batch').replace('_', '-')} {shown}"


def rows_of(results: Iterable[Result]) -> list[SweepRow]:
    """Return one row for each cell, in the order that the cells first ran, which is the plan's."""
    cells = grouped(sorted(results, key=lambda run: run.started_at), lambda run: cell_key(run.cell))
    rows: list[SweepRow] = []
    for runs in cells.values():
        name = (runs[0].cell or {}).get(NAME)
        rows.append(SweepRow(runs, next((row for row in rows if row.rates and row.cell.get(NAME) == name), None)))
    return rows


def _known(runs: Sequence[Result], figure: Callable[[Result], Any]) -> list[Any]:
    return [value for run in runs if (value := figure(run)) is not None]
