"""From a sweep's rows, compute the scaling with more devices and the gap between real and synthetic data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

from gpubench.analysis.rates import Estimate, examples_trained, ratio
from gpubench.analysis.sweep.cells import SweepRow, cell_key, label_of, quality_fell
from gpubench.config import Is, settings_where
from gpubench.metrics import METRICS
from gpubench.result import Notice

# Smaller relative differences in work or time are ignored: epochs end on whole batches, and timings vary.
SAME_WITHIN = 0.05


class ScalingPoint:
    """A row against the first of its scaling. Its efficiency is 1 if the speed-up equals the growth in replicas."""

    def __init__(self, row: SweepRow, first: SweepRow) -> None:
        self.row = row
        self.speed_up = Estimate(1.0, None, None, len(row.rates)) if row is first else ratio(first.rates, row.rates)
        self.efficiency = self.speed_up.value * first.replicas / row.replicas


class Scaling:
    """Rows that differ only along one device axis, on one kind of device; fewest replicas first."""

    def __init__(self, axis: str, kind: str, rows: Sequence[SweepRow]) -> None:
        rows = sorted(rows, key=lambda row: row.replicas)
        self.axis = axis
        self.label = label_of(rows[0].cell, [axis])  # what they have in common; may be empty
        self.held = _held(rows)  # which batch size is the same in every row
        self.shared_cpu = kind == "cpu"  # every device axis stays on this host
        self.points = [ScalingPoint(row, rows[0]) for row in rows]


@dataclass(frozen=True)
class Gap:
    real: SweepRow
    synthetic: SweepRow
    ratio: Estimate  # real over synthetic


def scalings(rows: Sequence[SweepRow]) -> list[Scaling]:
    alike: dict[tuple[str, str, str], list[SweepRow]] = {}
    for axis, row in product(settings_where(Is.DEVICES), rows):
        if axis in row.cell and row.rates and row.example.devices:
            alike.setdefault((axis, row.example.devices.kind, cell_key(row.cell, [axis])), []).append(row)
    return [
        Scaling(axis, kind, its) for (axis, kind, _), its in alike.items() if len({row.replicas for row in its}) > 1
    ]


def _held(rows: Sequence[SweepRow]) -> Literal["per-replica", "global", "neither"]:
    runs = [row.example for row in rows]
    if len({run.batch and run.batch.per_replica for run in runs}) == 1:
        return "per-replica"
    # Use the requested global batch: the actual one may be rounded down to a multiple of the replicas.
    asked = {getattr(run.workload.batch, "global_", None) or (run.batch and run.batch.global_) for run in runs}
    return "global" if len(asked) == 1 else "neither"


def gaps(rows: Sequence[SweepRow]) -> list[Gap]:
    """Pair each `train` row with the `synthetic` rows that match it on every axis that both have."""
    measured = [row for row in rows if row.rates]
    return [
        Gap(real, synthetic, ratio(synthetic.rates, real.rates))
        for real in measured
        if real.cell.get("mode") == "train"
        for synthetic in measured
        if synthetic.cell.get("mode") == "synthetic"
        and {**synthetic.cell, "mode": "train"}.items() <= real.cell.items()
        and synthetic.example.batch == real.example.batch
    ]


def scaling_notices(series: Sequence[Scaling]) -> Iterator[Notice]:
    if any(scaling.shared_cpu for scaling in series):
        yield Notice("shared-cpu", "Replicas that share one CPU add no hardware: they show overhead, not scaling.")
    for scaling in series:
        first = scaling.points[0].row
        advice = "The global batch grew with the replicas: hold it with --global-batch-size, or tune --lr."
        if scaling.held == "global":
            advice = "The global batch was held, so suspect batch norm on small slices, or the seeds."
        for row in (point.row for point in scaling.points if point.row.replicas > first.replicas):
            if quality_fell(first, row):
                change = f"from {first.quality:.4f} ({first.label}) to {row.quality:.4f} ({row.label})"
                yield Notice("quality-falls", f"The {METRICS[str(row.metric)].label} worsens {change}. {advice}")
            if _loses_on_the_wall_clock(first, row):
                yield Notice("slower-wall-clock", f"{row.label} took longer than {first.label} for the same work.")


def _loses_on_the_wall_clock(first: SweepRow, row: SweepRow) -> bool:
    """Return whether `row` took more wall-clock time than `first` to train on as many examples."""
    first_work, work = (each.mean_of(examples_trained) for each in (first, row))
    before, after = (each.mean_of(lambda run: run.time.wall_seconds) for each in (first, row))
    by_the_clock = (length := row.example.workload.length) and length.seconds
    if by_the_clock or not (first_work and work and before and after):
        return False
    return abs(work / first_work - 1) <= SAME_WITHIN and after > before * (1 + SAME_WITHIN)
