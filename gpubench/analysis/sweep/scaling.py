"""From a sweep's rows, compute the scaling with more devices and the gap between real and synthetic data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from gpubench.analysis.rates import Estimate, ratio
from gpubench.analysis.sweep.cells import SweepRow, cell_key, label_of, quality_fell
from gpubench.config import Is, settings_where
from gpubench.metrics import METRICS
from gpubench.result import Notice, Result

# Smaller relative differences in work or time are ignored: epochs end on whole batches, and timings vary.
SAME_WITHIN = 0.05


@dataclass(frozen=True)
class ScalingPoint:
    row: SweepRow
    speed_up: Estimate  # over the first point
    efficiency: float  # the speed-up over the growth in replicas; 1 is ideal


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """Rows that differ only along one device axis, on one kind of device; fewest replicas first."""

    axis: str
    label: str  # what they have in common; may be empty
    held: Literal["per-replica", "global", "neither"]  # which batch size is the same in every row
    shared_cpu: bool
    points: list[ScalingPoint]


@dataclass(frozen=True)
class Gap:
    real: SweepRow
    synthetic: SweepRow
    ratio: Estimate  # real over synthetic


def scalings(rows: Sequence[SweepRow]) -> list[Scaling]:
    found = []
    for axis in settings_where(Is.DEVICES):
        alike: dict[tuple[str, str], list[SweepRow]] = {}
        for row in rows:
            if axis in row.cell and row.rates and row.example.devices:
                alike.setdefault((cell_key(row.cell, [axis]), row.example.devices.kind), []).append(row)
        for (_, kind), members in alike.items():
            if len({row.replicas for row in members}) > 1:
                found.append(_scaling(axis, kind, sorted(members, key=lambda row: row.replicas)))
    return found


def _scaling(axis: str, kind: str, rows: Sequence[SweepRow]) -> Scaling:
    first = rows[0]
    points = [ScalingPoint(first, Estimate(1.0, None, None, len(first.rates)), 1.0)]
    for row in rows[1:]:
        speed_up = ratio(first.rates, row.rates)
        points.append(ScalingPoint(row, speed_up, speed_up.value * first.replicas / row.replicas))
    return Scaling(
        axis=axis,
        label=label_of(first.cell, [axis]),
        held=_held(rows),
        shared_cpu=kind == "cpu",  # every device axis stays on this host
        points=points,
    )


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
        for row in (point.row for point in scaling.points if point.row.replicas > first.replicas):
            if quality_fell(first, row):
                yield _quality_notice(first, row, scaling)
            yield from _wall_clock_notice(first, row)


def _quality_notice(first: SweepRow, row: SweepRow, scaling: Scaling) -> Notice:
    advice = (
        "The global batch was held, so suspect batch norm on small slices, or the seeds."
        if scaling.held == "global"
        else "The global batch grew with the replicas: hold it with --global-batch-size, or tune --lr."
    )
    metric = METRICS[str(row.metric)]
    change = f"{metric.label[0].upper()}{metric.label[1:]} {'falls' if metric.larger_is_better else 'rises'}"
    return Notice(
        "quality-falls",
        f"{change} from {first.quality:.4f} ({first.label}) to {row.quality:.4f} ({row.label}). {advice}",
    )


def _wall_clock_notice(first: SweepRow, row: SweepRow) -> Iterator[Notice]:
    """Warn if `row` took more wall-clock time than `first` to train on as many examples."""
    first_work, work = (each.mean_of(_examples_trained) for each in (first, row))
    before, after = (each.mean_of(lambda run: run.time.wall_seconds) for each in (first, row))
    by_the_clock = (length := row.example.workload.length) and length.seconds
    if by_the_clock or not (first_work and work and before and after):
        return
    if abs(work / first_work - 1) <= SAME_WITHIN and after > before * (1 + SAME_WITHIN):
        yield Notice(
            "slower-wall-clock",
            f"The same work took {after:,.1f} s on the wall clock ({row.label}), against "
            f"{before:,.1f} s with fewer replicas ({first.label}).",
        )


def _examples_trained(run: Result) -> int:
    return (run.steps or 0) * (run.batch.global_ if run.batch else 0)
