"""Results for other programs: JSON lines, CSV, a DataFrame, and the array that github-action-benchmark reads."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import msgspec

from gpubench.analysis.history.series import Night, Series, label_of
from gpubench.analysis.history.strands import traits
from gpubench.analysis.machines import MachineComparison
from gpubench.analysis.throughput import spread, step_seconds
from gpubench.metrics import METRICS
from gpubench.report import style
from gpubench.report.sections.quality import scope
from gpubench.report.sections.repeats import rate_across, rate_unit, scores_across
from gpubench.report.sections.run import engine_with_version
from gpubench.result import Result
from gpubench.storage.runs.results import to_json

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1  # of `json_text`
_SETTINGS = ("precision", "xla", "optimizer", "lr", "seed")
_TRAINING_ONLY = ("optimizer", "lr")  # an eval run's config may hold unused defaults for these
_TIMES = ("startup_seconds", "warmup_seconds", "train_seconds", "eval_seconds", "wall_seconds")
_SCORES = ("loss", "accuracy", "top5_accuracy", "mean_auc", "mean_auc_low", "mean_auc_high")
_RESOURCES = ("peak_rss_bytes", "peak_heap_bytes", "tensorflow_peak_bytes", "examples_per_joule")


def json_lines(results: Sequence[Result], machines: MachineComparison | None = None) -> str:
    """Return a line for each run. With `machines`, each also has the figures of its machine on its workload."""
    if machines is None:
        return "".join(to_json(result) + "\n" for result in results)
    figures = _machine_figures(machines)
    lines = (json.loads(to_json(result)) | {"machine_comparison": figures.get(result.id)} for result in results)
    return "".join(json.dumps(line) + "\n" for line in lines)


def _machine_figures(machines: MachineComparison) -> dict[str, dict[str, Any]]:
    """Return, by run id, the figures of the cell that the run counts towards."""
    return {
        run.id: {
            "name": name,
            "workload": row.label,
            "unit": row.unit,
            "rate": cell.rate,
            "ratio": cell.ratio and cell.ratio.value,
            **_fields(cell.ratio, "low", "high", prefix="ratio_"),
            "score": machines.scores.get(name),
            "in_score": row.in_score,
            **_fields(cell, "price", "cost_per_million", "cost_to_target", "joules_per_million"),
            "unlike": "; ".join(f"{setting.name}={setting.values[name]}" for setting in row.unlike) or None,
        }
        for row in machines.rows
        for name, cell in row.cells.items()
        for run in cell.runs
    }


def _rows(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Return a row for each run. If all scored runs have the same classes, each class's AUC gets a column."""
    aucs = [_class_aucs(result) for result in results]
    class_lists = {tuple(found) for found in aucs if found}
    shared = class_lists.pop() if len(class_lists) == 1 else ()
    # Scripts may count columns, so new ones go at the very end.
    return [
        _row(result) | {name: found.get(name) for name in shared} | _engine_and_task(result)
        for result, found in zip(results, aucs, strict=True)
    ]


def data_frame(results: Sequence[Result]) -> "pd.DataFrame":
    """Return the rows of `csv_table` as typed values, without its escapes for spreadsheets."""
    import pandas as pd  # slow to import, and no command needs it

    frame = pd.DataFrame(_rows(results))
    frame["started_at"] = pd.to_datetime(frame["started_at"], utc=True, format="ISO8601")
    return frame.astype({name: float for name in frame if frame[name].isna().all()})  # as read_csv types them


def csv_table(results: Sequence[Result], machines: MachineComparison | None = None) -> str:
    """Return the runs as CSV. With `machines`, each run also has the figures of its machine on its workload."""
    rows = _rows(results)
    if machines:
        figures = _machine_figures(machines)
        rows = [row | {f"machine_{name}": value for name, value in figures.get(row["id"], {}).items()} for row in rows]
    return csv_text(rows)


def json_text(**keys: Any) -> str:
    """Return the object that a command prints for `--json`."""
    return msgspec.json.encode({"format": FORMAT, **keys}).decode()


def csv_text(rows: Sequence[dict[str, Any]], columns: Sequence[str] = ()) -> str:
    """Return the rows as CSV. pandas does not write it: in a column with gaps, it would write 32 as 32.0."""
    buffer = io.StringIO()
    columns = columns or list({name: None for row in rows for name in row})
    writer = csv.DictWriter(buffer, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return buffer.getvalue()


def _fields(part: object, *fields: str, prefix: str = "") -> dict[str, Any]:
    return {prefix + field: getattr(part, field, None) for field in fields}


def _row(result: Result) -> dict[str, Any]:
    unused = _TRAINING_ONLY if result.mode == "eval" else ()
    return {
        **_fields(result, "id", "group", "tag", "started_at", "mode", "status"),
        "model": result.model.name if result.model else result.config.get("model"),
        "dataset": result.data.name,
        "subset": result.data.subset,
        **_fields(result.devices, "kind", "name", prefix="device_"),
        **_fields(result.devices, "replicas", "workers"),
        "batch_per_replica": result.batch.per_replica if result.batch else None,
        "batch_global": result.batch.global_ if result.batch else None,
        **{name: None if name in unused else result.config.get(name) for name in _SETTINGS},
        "steps": result.steps,
        **_fields(result.throughput, "examples_per_second"),
        "spread_within_process": getattr(spread(result.blocks), "relative", None),
        "step_seconds": step_seconds(result.blocks),
        **_fields(result.inference, "examples_per_second", "latency_median_seconds", prefix="inference_"),
        **_fields(result.time, *_TIMES),
        **_fields(result.quality, "split", "split_examples"),
        **_fields(result.quality, "examples", prefix="scored_"),
        **_fields(result.quality, *_SCORES),
        **_fields(result.target, "seconds", prefix="target_"),
        "gates_passed": all(gate.passed for gate in result.gates) if result.gates else None,
        **_fields(result.resources, *_RESOURCES),
        "tensorflow": result.machine.versions.get("tensorflow"),
        "driver": result.machine.driver,
        "cell": json.dumps(result.cell) if result.cell else None,
        "warnings": " ".join(notice.code for notice in result.warnings),
        "error": result.error.message if result.error else None,
        "run_dir": result.run_dir,
    }


def _engine_and_task(result: Result) -> dict[str, Any]:
    metrics = result.quality.metrics if result.quality else {}
    return {
        "engine": result.engine,
        "engine_version": result.engine_version,
        "compile": result.config.get("compile"),
        "framework_peak_bytes": result.resources.framework_peak_bytes,
        "task": result.data.task,
        **_fields(result.model, "sequence_length"),
        "accumulate": result.config.get("accumulate"),
        **_fields(result.throughput, "tokens_per_second", "flops_per_second", "mfu"),
        **{name: metrics.get(name) for name in ("perplexity", "mae", "rmse", "r2")},
        "host": result.machine.host or None,
    }


def _class_aucs(result: Result) -> dict[str, Any]:
    classes = result.quality.classes if result.quality else []
    return {f"auc_{style.printable(entry.name)}": entry.auc for entry in classes}


def _cell(value: Any) -> Any:
    """Format a value for CSV. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + style.printable(value)


def action_entries(series: Series) -> Iterator[dict[str, Any]]:
    """Yield `customBiggerIsBetter` entries for the series' newest group, or none if that group has no figures."""
    night = series.nights[-1]
    succeeded = [run for run in night.runs if run.status == "ok"]
    name = f"{label_of(series.key)} [{series.id}]"  # the action keys its history by name, so keep it unique and stable
    if rate := rate_across(succeeded):
        deviation, kind = None, ""
        if rate.low is not None and rate.high is not None:
            deviation, kind = (rate.high - rate.low) / 2, "range: 95% interval between processes"
        elif scatter := spread(succeeded[0].blocks):
            deviation, kind = scatter.examples_per_second, f"range: standard deviation {scatter.label}"
        unit, scale = rate_unit(succeeded)
        yield _entry(name, unit, rate.value * scale, deviation and deviation * scale, _extra(night, succeeded, kind))
    for metric, values in scores_across(succeeded).items():
        if METRICS[metric].larger_is_better:  # the action would take a falling loss for a regression
            label = METRICS[metric].label
            covers = next(scope(run, run.quality) for run in succeeded if run.quality)
            deviation = (max(values) - min(values)) / 2 if len(values) > 1 else None
            kind = f"on {covers}" + ("; range: half of highest less lowest" if len(values) > 1 else "")
            yield _entry(f"{name}: {label}", label, fmean(values), deviation, _extra(night, succeeded, kind))


def score_entries(machines: MachineComparison) -> Iterator[dict[str, Any]]:
    """Yield a `customBiggerIsBetter` entry for each machine's score against the first."""
    workloads = "\n".join(row.label for row in machines.rows if row.in_score)
    for name, score in list(machines.scores.items())[1:]:
        yield _entry(f"score of {name} against {machines.names[0]}", "x", score, None, workloads)


def _extra(night: Night, succeeded: Sequence[Result], detail: str) -> str:
    runs = f"{len(succeeded)} of {style.counted(len(night.runs), 'run')} in group {night.group}"
    pooled = ", ".join(traits(succeeded))
    lines = [runs, pooled and f"pools runs that differ in {pooled}", detail, engine_with_version(succeeded[0])]
    return "\n".join(filter(None, lines))


def _entry(name: str, unit: str, value: float, deviation: float | None, extra: str) -> dict[str, Any]:
    margin = style.MISSING if deviation is None else f"± {style.number(deviation).replace(',', '')}"
    return {"name": name, "unit": unit, "value": value, "range": margin, "extra": extra}
