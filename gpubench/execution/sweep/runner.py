"""Run a sweep's cells in interleaved rounds, skipping the runs that an earlier attempt finished."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import structs

from gpubench.analysis.history.series import grouped
from gpubench.analysis.sweep.cells import cell_key
from gpubench.errors import DeviceError, GpubenchError, UsageError
from gpubench.execution.launch.signals import catching, stop_requested
from gpubench.execution.observer import Observer
from gpubench.execution.prepare import open_data, prepare
from gpubench.execution.sweep.largest_batch import largest_batch
from gpubench.execution.sweep.plan import pinned, plan_of, unchanged_plan
from gpubench.execution.sweep.state import Sweep, SweepCell, load_sweep, locking, save_sweep
from gpubench.planning import Plan
from gpubench.result import DataInfo, Failure, Result, Workload
from gpubench.storage.runs.ids import now
from gpubench.storage.runs.results import save_result
from gpubench.storage.runs.store import RunStore

# Kinds of failure that any seed would repeat, so the cell's later repeats are skipped.
CERTAIN_FAILURES = ("usage", "data", "device", "out-of-memory")

Runner = Callable[..., Result]  # `operations.run_once`, which this layer cannot import


def stored_results(sweep: Sweep, runs_dir: Path) -> list[Result]:
    """Return the sweep's runs, without those whose process died: they are run again."""
    runs = [run for run in RunStore(runs_dir, brief=False).history.results if run.group == sweep.group]
    return [run for run in runs if not (run.error and run.error.kind == "abandoned")]


def pending(sweep: Sweep, results: Sequence[Result]) -> list[tuple[int, int]]:
    """Return (cell's position, repeat) for each run still to do. Every cell runs once before any runs again."""
    ended = grouped((run for run in results if run.status in ("ok", "failed")), lambda run: cell_key(run.cell))
    runs = [
        (position, repeat)
        for position, cell in enumerate(sweep.cells)
        for repeat in _missing_repeats(cell, ended.get(cell_key(cell.axes), []))
    ]
    return sorted(runs, key=lambda pair: pair[::-1])


def no_cell_had_its_device(results: Sequence[Result]) -> bool:
    return bool(results) and all(result.error and result.error.kind == DeviceError.kind for result in results)


def _missing_repeats(cell: SweepCell, ended: Sequence[Result]) -> list[int]:
    if any(map(_is_certain_failure, ended)):
        return []
    seeds = {result.config.get("seed") for result in ended}
    return [repeat for repeat in range(1 if cell.refusal else cell.repeats) if cell.seed + repeat not in seeds]


def _is_certain_failure(result: Result) -> bool:
    return result.status == "failed" and result.error is not None and result.error.kind in CERTAIN_FAILURES


def run_sweep(sweep: Sweep, runs_dir: Path, run: Runner, observer: Observer, *, resume: bool) -> list[Result]:
    """Lock the sweep, run what is left of it, and return all its results. Only a signal ends it early."""
    with locking(runs_dir, sweep.group):
        if resume:
            sweep = load_sweep(runs_dir, sweep.group)  # the lock's last holder may have changed it
        else:
            save_sweep(sweep, runs_dir)
        return _run_pending(sweep, runs_dir, stored_results(sweep, runs_dir) if resume else [], run, observer)


def _run_pending(sweep: Sweep, runs_dir: Path, results: list[Result], run: Runner, observer: Observer) -> list[Result]:
    runs = pending(sweep, results)
    observer.sweep_started(sweep.group, len(runs), runs_dir)
    waiting = {position: sweep.cells[position] for position, _ in runs}
    plans = {at: unchanged_plan(cell, runs_dir) for at, cell in waiting.items() if not cell.refusal}
    run_trial = partial(run, observer=observer, group=sweep.group, cell=None, repeat=0)
    for number, (position, repeat) in enumerate(runs, 1):
        if stop_requested():
            break
        cell = sweep.cells[position]
        if any(_is_certain_failure(result) for result in results if result.cell == cell.axes):
            continue
        try:
            if cell.refusal:
                raise UsageError(cell.refusal)
            if cell.seeks_batch and not plans[position].device_error:
                batch = largest_batch(cell, plans[position], run_trial, observer.warn)
                cell = structs.replace(cell, flags=cell.flags | {"batch_size": batch})
                plans[position] = plan_of(cell, runs_dir)
                sweep.cells[position] = pinned(cell, plans[position])
                save_sweep(sweep, runs_dir)  # so that all repeats use that batch, even after a resume
        except KeyboardInterrupt:
            break
        except GpubenchError as error:
            result = _store_failure(sweep, position, repeat, error, runs_dir)
        else:
            if repeat == 0:
                _prepare_data(plans[position], observer)
            title = f"{number}/{len(runs)}: {cell.label}"
            title += f", repeat {repeat + 1} of {cell.repeats}" if cell.repeats > 1 else ""
            result = run(plans[position], observer, group=sweep.group, cell=cell.axes, repeat=repeat, title=title)
        results.append(result)
        observer.finished(result)
    return results


def _prepare_data(plan: Plan, observer: Observer) -> None:
    """Download and pack the plan's data first, so that it does not count as the first cell's start-up time.

    Errors and signals are ignored here: the run meets them again, and records them.
    """
    if plan.device_error is None:
        with (
            observer.watch("Preparing data") as (_, progress),
            catching() as caught,
            suppress(GpubenchError, KeyboardInterrupt),
            caught.abruptly(),
        ):
            prepare(plan, open_data(plan.config, progress), Path(plan.config.runs_dir), progress)


def _store_failure(sweep: Sweep, position: int, repeat: int, error: GpubenchError, runs_dir: Path) -> Result:
    """Store a failed result for a cell that could not start, so that it has a row in every report."""
    cell, name = sweep.cells[position], f"{sweep.group}-cell{position + 1}-{repeat + 1}"
    result = Result(
        id=name,
        group=sweep.group,
        tag=cell.flags.get("tag"),
        started_at=now(),
        run_dir=str(runs_dir / name),
        mode=cell.mode,
        status="failed",
        error=Failure(error.kind, str(error)),
        config={**cell.flags, "seed": cell.seed + repeat},
        workload=Workload(mode=cell.mode, model=cell.flags.get("model"), dataset=cell.flags.get("dataset")),
        cell=cell.axes,
        data=DataInfo(name=cell.flags.get("dataset", "")),
    )
    save_result(result)
    return result
