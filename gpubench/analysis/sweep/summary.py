"""Summarise a sweep from its stored results, and recommend each workload's fastest cell that kept its quality."""

from collections.abc import Iterator, Sequence

from gpubench.analysis.history.series import grouped
from gpubench.analysis.rates import geometric_mean, ratio
from gpubench.analysis.sweep.cells import CARD, NAME, SweepRow, cell_key, label_of, quality_fell, rows_of, setup_of
from gpubench.analysis.sweep.scaling import gaps, scaling_notices, scalings
from gpubench.analysis.sweep.slow_gpus import card_notices, cards
from gpubench.engine_specs import ENGINES
from gpubench.metrics import METRICS
from gpubench.result import Notice, Result


class SweepSummary:
    """The summary of one group's runs, given in any order. Unfinished runs add nothing to the figures."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.group = results[0].group if results else ""
        self.rows = rows = rows_of(results)
        self.scaling = scalings(rows)
        self.gaps = gaps(rows)
        self.cards = cards(rows, [gpu for result in results for gpu in result.machine.gpus])
        self.recommendations = recommendations(rows)
        notices = [*_row_notices(rows), *_unlike_rows(rows), *card_notices(self.cards), *scaling_notices(self.scaling)]
        self.notices = list(dict.fromkeys([*notices, *_run_warnings(rows)]))  # failures are in their rows


def _row_notices(rows: Sequence[SweepRow]) -> Iterator[Notice]:
    for row in rows:
        for gate in (gate for run in row.runs for gate in run.gates if not gate.passed):
            value = "not measured" if gate.value is None else f"{gate.value:.4f}"
            bound = f"the ceiling is {gate.maximum:g}" if gate.minimum is None else f"the floor is {gate.minimum:g}"
            yield Notice("gate-failed", f"{row.label}: {METRICS[gate.metric].label} was {value}; {bound}.")
        conditions = {(run.workload, cell_key(run.machine.versions)) for run in row.runs}
        if len(conditions) > 1:
            message = f"{row.label}: the data or the software changed between repeats. Start a new sweep."
            yield Notice("unlike-repeats", message)


def _unlike_rows(rows: Sequence[SweepRow]) -> Iterator[Notice]:
    """Warn of differences that no label shows: a preset brings its own data, and compiling may follow the cell."""
    for table in grouped((row for row in rows if row.runs), lambda row: row.cell.get(NAME)).values():
        datasets = {row.example.data.name for row in table if not row.cell.keys() & {"dataset", "config"}}
        if len(datasets) > 1:
            yield Notice("unlike-data", f"The rows ran on {' and '.join(sorted(datasets))}. Give --dataset to hold it.")
        runs = [row.example for row in table if not row.cell.keys() & {"xla", "compile"}]
        for alike in grouped(runs, _model_and_device).values():
            if len({run.is_compiled for run in alike}) > 1:
                spec = ENGINES[alike[0].config.get("engine", "tensorflow")]
                message = f"By default {spec.compiler} is on for only some rows, and ratios include that."
                message += f" Give --no-{spec.compile_setting} to hold it."
                yield Notice("unlike-xla", message)


def _model_and_device(run: Result) -> object:
    return run.config.get("model"), run.config.get("engine"), run.devices and run.devices.kind


def _run_warnings(rows: Sequence[SweepRow]) -> Iterator[Notice]:
    """Yield the runs' warnings, one for each code, with the message of the first run that gave it."""
    warned = [(row.label, warning) for row in rows for run in row.runs for warning in run.warnings]
    for code, pairs in grouped(warned, lambda pair: pair[1].code).items():
        (first, warning), others = pairs[0], len(dict(pairs)) - 1
        more = f" (and {others} more {'row' if others == 1 else 'rows'})" if others else ""
        yield Notice(code, f"{first}{more}: {warning.message}")


class Recommendation:
    """The choice among one workload's rows. `label` tells it from the sweep's other workloads, if there are any."""

    def __init__(self, rows: Sequence[SweepRow], label: str) -> None:
        sound = [row for row in rows if row.status == "ok"]
        scored = [row for row in sound if row.metric and len(row.qualities) == len(row.runs)]
        reference = max(scored, key=lambda row: METRICS[str(row.metric)].merit(row.quality or 0), default=None)
        kept = [row for row in sound if _kept_quality(row, reference)]
        kept.sort(key=lambda row: geometric_mean(row.rates), reverse=True)
        self.label = label
        self.best = kept[0] if kept else None
        self.worse = [row for row in sound if row not in kept]  # missed a gate, or learned worse than the best
        self.untested: list[SweepRow] = []  # kept their quality, and have too few repeats to tell
        self.level: list[SweepRow] = []  # kept their quality, and noise could explain that they are slower
        for row in kept[1:]:
            if len(kept[0].rates) == len(row.rates) == 1:
                self.untested.append(row)
            elif row.rates == kept[0].rates or (ratio(kept[0].rates, row.rates).high or 0) >= 1:
                self.level.append(row)


def recommendations(rows: Sequence[SweepRow]) -> list[Recommendation]:
    """Return a recommendation for each workload that ran in several cells. A cell with a failed run is never chosen."""
    workloads = grouped((row for row in rows if row.rates and CARD not in row.cell), _contest)
    return [
        Recommendation(members, _shared_label(members) if len(workloads) > 1 else "")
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


def _kept_quality(row: SweepRow, reference: SweepRow | None) -> bool:
    if not all(gate.passed for run in row.runs for gate in run.gates):
        return False
    if reference is None:
        return not any(run.quality for run in row.runs)  # otherwise it was scored, and the score is not a number
    return len(row.qualities) == len(row.runs) and not quality_fell(reference, row)
