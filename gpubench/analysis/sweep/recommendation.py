"""Choose, for each workload of a sweep, the fastest cell that kept its quality."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpubench.analysis.history.series import grouped
from gpubench.analysis.rates import geometric_mean, ratio
from gpubench.analysis.sweep.cells import CARD, NAME, SweepRow, label_of, quality_fell, setup_of
from gpubench.metrics import METRICS


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    label: str  # what tells its workload from the sweep's others; empty if there is only one
    best: SweepRow | None  # None if no cell kept its quality
    level: list[SweepRow]  # kept their quality, and noise could explain that they are slower
    untested: list[SweepRow]  # kept their quality, and have too few repeats to tell
    worse: list[SweepRow]  # missed a gate, or learned worse than the best


def recommendations(rows: Sequence[SweepRow]) -> list[Recommendation]:
    """Return a recommendation for each workload that ran in several cells. A cell with a failed run is never chosen."""
    workloads = grouped((row for row in rows if row.rates and CARD not in row.cell), _contest)
    return [
        _recommend(members, _shared_label(members) if len(workloads) > 1 else "")
        for members in workloads.values()
        if len(members) > 1 and any(row.status == "ok" for row in members)
    ]


def _contest(row: SweepRow) -> object:
    """Return what cells must share to compete: the job, how it is scored, the suite's table and the seed."""
    run = row.example
    axes = [row.cell.get(axis) for axis in (NAME, "seed", "model", "resnet_version", "dataset")]
    return run.mode, run.workload.job, run.config.get("split"), run.config.get("eval_examples"), *axes


def _shared_label(rows: Sequence[SweepRow]) -> str:
    shared = {axis: value for axis, value in rows[0].cell.items() if all(row.cell.get(axis) == value for row in rows)}
    return label_of(shared) or setup_of(rows[0].example)


def _recommend(rows: Sequence[SweepRow], label: str) -> Recommendation:
    sound = [row for row in rows if row.status == "ok"]
    scored = [row for row in sound if row.metric and len(row.qualities) == len(row.runs)]
    reference = max(scored, key=lambda row: METRICS[str(row.metric)].merit(row.quality or 0), default=None)
    kept = [row for row in sound if _kept_quality(row, reference)]
    kept.sort(key=lambda row: geometric_mean(row.rates), reverse=True)
    level, untested = [], []
    for row in kept[1:]:
        high = ratio(kept[0].rates, row.rates).high
        if high is None and len(kept[0].rates) == len(row.rates) == 1:
            untested.append(row)
        elif row.rates == kept[0].rates or (high or 0) >= 1:
            level.append(row)
    worse = [row for row in sound if not any(row is other for other in kept)]
    return Recommendation(label=label, best=kept[0] if kept else None, level=level, untested=untested, worse=worse)


def _kept_quality(row: SweepRow, reference: SweepRow | None) -> bool:
    if not all(gate.passed for run in row.runs for gate in run.gates):
        return False
    if reference is None:
        return not any(run.quality for run in row.runs)  # otherwise it was scored, and the score is not a number
    return len(row.qualities) == len(row.runs) and not quality_fell(reference, row)
