"""The commands that run benchmarks, as functions that print nothing and never exit.

The command line and `gpubench.api` both call these. `flags` holds the flags that were given, by their Python names.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from gpubench.analysis import bottleneck
from gpubench.analysis.sweep.summary import SweepSummary
from gpubench.config import flag
from gpubench.errors import GpubenchError, UsageError, check_utf8
from gpubench.execution import runner
from gpubench.execution.launch.signals import catching
from gpubench.execution.observer import Observer
from gpubench.execution.sweep.runner import pending, run_sweep
from gpubench.execution.sweep.state import Sweep
from gpubench.options import DIAGNOSE_SECONDS, settings_of
from gpubench.planning import Plan, resolve
from gpubench.planning.from_stored_run import resolve_eval, resolve_resume
from gpubench.planning.plan import check_memory, resolve_synthetic
from gpubench.result import Result
from gpubench.storage import folders
from gpubench.storage.runs.ids import new_group
from gpubench.storage.runs.store import with_run_folders

if TYPE_CHECKING:
    from gpubench.execution.hardware.measure import HardwareOutcome


@dataclass(frozen=True)
class RunOutcome:
    results: list[Result]
    signal: int | None = None  # the signal that stopped the runs
    is_chief: bool = True  # in a cluster, only the chief's host stores and shows results


@dataclass(frozen=True)
class SweepOutcome:
    results: list[Result]  # those of earlier attempts included
    signal: int | None
    summary: SweepSummary
    runs_left: int


def train(flags: Mapping[str, Any], observer: Observer, resume: str | None = None) -> RunOutcome:
    flags = with_run_folders(flags)
    plan = resolve("train", flags) if resume is None else resolve_resume(resume, flags)
    return _run_repeats(plan, observer)


def synthetic(flags: Mapping[str, Any], observer: Observer) -> RunOutcome:
    return _run_repeats(resolve_synthetic(with_run_folders(flags)), observer)


def evaluate(
    flags: Mapping[str, Any], observer: Observer, run: str | None = None, predictions: str | None = None
) -> RunOutcome:
    """Score a stored run, published weights, or a file of predictions."""
    if predictions is None:
        return _run_repeats(resolve_eval(run, with_run_folders(flags)), observer)
    if run is not None:
        raise UsageError("Give a run or --predictions, not both.")
    from gpubench.execution.score_predictions import score_predictions

    file = folders.user_path(predictions).absolute()
    check_utf8(str(file))
    result = score_predictions(file, flags)
    observer.finished(result)
    return RunOutcome([result])


def diagnose(flags: Mapping[str, Any], observer: Observer) -> bottleneck.Diagnosis:
    from gpubench.execution.diagnose import measure

    if unused := [name for name in flags if name not in (*settings_of("diagnose"), "seconds")]:
        raise UsageError(f"{flag(unused[0])} needs a command to watch, as in `gpubench diagnose -- python train.py`.")
    plan = resolve("train", {"seconds": DIAGNOSE_SECONDS, **with_run_folders(flags), "weights": "none"})
    check_memory(plan)
    with observer.watch("Diagnose") as (on_event, progress):
        measurements, notices = measure(plan, on_event, progress)
    diagnosis = bottleneck.diagnose(measurements)
    return structs.replace(diagnosis, warnings=[*diagnosis.warnings, *notices])


def diagnose_script(
    words: Sequence[str], flags: Mapping[str, Any], observer: Observer, *, stdout_to_stderr: bool
) -> RunOutcome:
    from gpubench.execution.script.run import checked_settings, run_script

    settings, group, results = checked_settings(flags), new_group(), []
    for _ in range(settings.pop("repeats", 1)):
        result, signal = run_script(words, settings, group, stdout_to_stderr=stdout_to_stderr)
        results.append(result)
        observer.finished(result)
        if result.status != "ok":
            break
    return RunOutcome(results, signal)


def hardware(
    flags: Mapping[str, Any], observer: Observer, burn_in: timedelta | None, *, full: bool, disk: str | None = None
) -> "HardwareOutcome | None":
    """Test this machine, or the cluster that it is in. Only a cluster's first host has an outcome."""
    from gpubench.execution.hardware.measure import measure
    from gpubench.execution.hardware.work import check_request

    request = check_request(flags, burn_in.total_seconds() if burn_in else 0.0, full, disk)
    return measure(request, observer)


def sweep(planned: Sweep, runs_dir: Path, observer: Observer, *, resume: bool) -> SweepOutcome:
    """Run what is left of a sweep that `open_sweep` returned."""
    with catching() as caught:
        results = run_sweep(planned, runs_dir, run_once, observer, resume=resume)
    return SweepOutcome(results, caught.received, SweepSummary(results), len(pending(planned, results)))


def _run_repeats(plan: Plan, observer: Observer) -> RunOutcome:
    """Run a plan's repeats as one group. Stop at the first failure, as the rest would fail in the same way."""
    check_memory(plan)
    config, group, results = plan.config, new_group(), []
    repeats = 1 if plan.resume else config.repeats
    if (cluster := plan.cluster) and cluster.source == "torchrun" and cluster.local_index:
        observer = Observer()  # a node's processes share one terminal
    with catching() as caught:
        for repeat in range(repeats):
            title = f"{Path(config.model).name} on {config.dataset}"
            title += f" ({repeat + 1}/{repeats})" if repeats > 1 else ""
            results.append(run_once(plan, observer, group=group, cell=None, repeat=repeat, title=title))
            if plan.is_chief:
                observer.finished(results[-1])
            if results[-1].status != "ok" or caught.received:
                break
    return RunOutcome(results, caught.received, plan.is_chief)


def run_once(
    plan: Plan, observer: Observer, *, group: str, cell: dict[str, Any] | None, repeat: int, title: str
) -> Result:
    """Run one repeat in a fresh process, and write its benchmark log if the plan asks for one."""
    with observer.watch(title) as (on_event, progress):
        result = runner.run(plan, group=group, cell=cell, repeat=repeat, on_event=on_event, progress=progress)
    if plan.config.benchmark_log_dir and plan.is_chief and result.model:
        from gpubench.report.files.benchmark_log import write_benchmark_log

        try:
            write_benchmark_log(result, Path(plan.config.benchmark_log_dir))
        except GpubenchError as error:  # the result itself is complete, and must still be returned
            observer.warn(str(error))
    return result
