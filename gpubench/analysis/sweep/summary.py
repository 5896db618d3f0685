"""Summarise a sweep from its stored results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpubench.analysis.history.series import grouped
from gpubench.analysis.sweep.cells import NAME, SweepRow, cell_key, rows_of
from gpubench.analysis.sweep.recommendation import Recommendation, recommendations
from gpubench.analysis.sweep.scaling import Gap, Scaling, gaps, scaling_notices, scalings
from gpubench.analysis.sweep.slow_gpus import JudgedGpu, card_notices, cards
from gpubench.metrics import METRICS
from gpubench.result import Notice, Result


@dataclass(frozen=True, kw_only=True)
class SweepSummary:
    group: str
    rows: list[SweepRow]  # in the plan's order
    scaling: list[Scaling]
    gaps: list[Gap]  # between real and synthetic data
    cards: list[JudgedGpu]
    recommendations: list[Recommendation]  # one for each workload that has a choice of cells
    notices: list[Notice]  # the reasons of failed rows are in their `failures`


def summarise(results: Sequence[Result]) -> SweepSummary:
    """Summarise the runs of one group, given in any order. Unfinished runs add nothing to the figures."""
    rows = rows_of(results)
    series = scalings(rows)
    judged = cards(rows, [gpu for result in results for gpu in result.machine.gpus])
    notices = [*_row_notices(rows), *_dataset_notices(rows), *_xla_notices(rows)]
    notices += [*card_notices(judged), *scaling_notices(series)]
    return SweepSummary(
        group=results[0].group if results else "",
        rows=rows,
        scaling=series,
        gaps=gaps(rows),
        cards=judged,
        recommendations=recommendations(rows),
        notices=list(dict.fromkeys([*notices, *_run_warnings(rows)])),
    )


def _row_notices(rows: Sequence[SweepRow]) -> Iterator[Notice]:
    for row in rows:
        for gate in (gate for run in row.runs for gate in run.gates if not gate.passed):
            value = "not measured" if gate.value is None else f"{gate.value:.4f}"
            bound = f"the ceiling is {gate.maximum:g}" if gate.minimum is None else f"the floor is {gate.minimum:g}"
            yield Notice("gate-failed", f"{row.label}: {METRICS[gate.metric].label} was {value}; {bound}.")
        conditions = {(run.workload, cell_key(run.machine.versions)) for run in row.runs}
        if len(conditions) > 1:
            yield Notice(
                "unlike-repeats",
                f"{row.label}: the data or the software changed between repeats, so the row mixes two "
                "experiments. Start a new sweep.",
            )


def _dataset_notices(rows: Sequence[SweepRow]) -> Iterator[Notice]:
    """Warn if rows ran on different data sets. Each model's preset brings its own, and no label shows it."""
    parts: dict[str | None, dict[str, str]] = {}
    for row in rows:
        if row.runs and not row.cell.keys() & {"dataset", "config"}:
            parts.setdefault(row.cell.get(NAME), {}).setdefault(row.example.data.name, row.label)
    for labels in parts.values():
        if len(labels) > 1:
            used = "; ".join(f"{label} on {dataset}" for dataset, label in labels.items())
            yield Notice("unlike-data", f"The rows ran on different data ({used}). Give --dataset to hold it.")


def _xla_notices(rows: Sequence[SweepRow]) -> Iterator[Notice]:
    """Warn if the default turned XLA on for only some of a model's rows, whose differences then include its effect."""
    parts: dict[tuple[object, ...], dict[bool, str]] = {}
    for row in rows:
        if row.runs and row.example.devices and "xla" not in row.cell:
            config = row.example.config
            alike = row.cell.get(NAME), config.get("model"), config.get("engine"), row.example.devices.kind
            parts.setdefault(alike, {}).setdefault(bool(config.get("xla")), row.label)
    for labels in parts.values():
        if len(labels) > 1:
            yield Notice(
                "unlike-xla",
                f"By default XLA is on for some rows ({labels[True]}) and off for others ({labels[False]}), and "
                "their ratios include that. Give --no-xla to hold it.",
            )


def _run_warnings(rows: Sequence[SweepRow]) -> Iterator[Notice]:
    """Yield the runs' warnings, one for each code, with the message of the first run that gave it."""
    warned = [(row.label, warning) for row in rows for run in row.runs for warning in run.warnings]
    for code, pairs in grouped(warned, lambda pair: pair[1].code).items():
        (first, warning), others = pairs[0], len(dict(pairs)) - 1
        more = f" (and {others} more {'row' if others == 1 else 'rows'})" if others else ""
        yield Notice(code, f"{first}{more}: {warning.message}")
