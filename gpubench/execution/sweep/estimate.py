"""Estimate the time of a sweep's remaining runs, without running or storing any."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, Literal

from gpubench.analysis.rates import examples_trained, rate_of
from gpubench.config import Is, RunConfig, settings_where
from gpubench.errors import RunError
from gpubench.execution.recorder import workload_of
from gpubench.execution.sweep.plan import plan_of
from gpubench.execution.sweep.runner import pending, stored_results
from gpubench.execution.sweep.state import FORMAT, Sweep, SweepCell
from gpubench.result import Devices, Result, Workload
from gpubench.storage.runs.history import load_history

_SPEED = ("mode", *settings_where(Is.SPEED))  # the runs that differ in the fewest of these are used
NEWEST_RUNS = 5  # enough for a median to ignore one disturbed run, and few enough to follow an upgrade
# A small model's start-up, warm-up and exit, over the time to import its engine: see benchmarks/sweep_estimate.py.
START_UP_OVER_IMPORT = 1.4
_IMPORT_LIMIT_SECONDS = 60
# Load an engine as its worker does, without the packages that a worker hides, and exit at once.
_IMPORT = """
import os, sys
from gpubench.worker.serve import load_engine
load_engine(sys.argv[1])
os._exit(0)
"""


@dataclass(frozen=True)
class ExpectedTime:
    """A run's expected wall-clock time. Its basis is runs with these settings, runs of this job, or start-up alone."""

    seconds: float
    basis: Literal["like-runs", "similar-runs", "start-up"]
    is_lower_bound: bool = False  # the time of its steps is unknown, and left out


@dataclass(frozen=True)
class PlannedRun:
    """A line of `--dry-run --json`."""

    mode: str
    cell: dict[str, Any]
    repeat: int
    flags: dict[str, Any]
    problem: str | None
    estimate: ExpectedTime | None  # None if it cannot run
    format: int = FORMAT


def dry_run(sweep: Sweep, runs_dir: Path, *, resume: bool) -> list[PlannedRun]:
    """Return the runs still to do, in the order of running, each with the time that it should take."""
    runs = pending(sweep, stored_results(sweep, runs_dir) if resume else [])
    history, cells = load_history(runs_dir).results, sweep.cells
    times = {at: _duration(cells[at], runs_dir, history) for at in dict(runs) if not cells[at].problem}
    return [
        PlannedRun(cells[at].mode, cells[at].axes, repeat, cells[at].flags, cells[at].problem, times.get(at))
        for at, repeat in runs
    ]


def _duration(cell: SweepCell, runs_dir: Path, history: Sequence[Result]) -> ExpectedTime:
    plan = plan_of(cell, runs_dir)
    config = plan.config
    found = from_history(config, workload_of(plan), plan.devices, history)
    if found is None:  # then only a length in seconds can be known
        timed = None if config.steps or config.epochs else config.seconds
        start_up = import_seconds(config.engine) * START_UP_OVER_IMPORT
        found = ExpectedTime(start_up + (timed or 0), "start-up", is_lower_bound=timed is None)
    if cell.seeks_batch:  # neither the number of trials nor the batch is known yet
        found = replace(found, is_lower_bound=True)
    return replace(found, seconds=min(found.seconds, config.timeout or found.seconds))


def from_history(
    config: RunConfig, workload: Workload, devices: Devices, history: Sequence[Result]
) -> ExpectedTime | None:
    """Return the time that the nearest runs of this job, on this kind of device, imply. None if there are none."""
    runs = [run for run in history if _can_predict(run, config, workload, devices)]
    if not runs:
        return None
    differences = [sum(run.config.get(name) != getattr(config, name) for name in _SPEED) for run in runs]
    fewest = min(differences)
    nearest = [run for run, count in zip(runs, differences, strict=True) if count == fewest][-NEWEST_RUNS:]
    return ExpectedTime(median(_scaled(run, config) for run in nearest), "similar-runs" if fewest else "like-runs")


def _can_predict(run: Result, config: RunConfig, workload: Workload, devices: Devices) -> bool:
    if run.mode == "eval" or not (rate_of(run) and run.steps and run.time.wall_seconds) or len(run.attempts) > 1:
        return False
    if config.epochs and not _epoch_examples(run):
        return False
    same_job = run.workload.job.without("fingerprint") == workload.job and run.workload.engine == workload.engine
    return same_job and run.devices is not None and run.devices.name == devices.name


def _epoch_examples(run: Result) -> int:
    """Return the size of an epoch, or 0 if unknown. A synthetic run that was given only epochs shows it too."""
    by_epochs = run.config.get("epochs") and not (run.config.get("seconds") or run.config.get("steps"))
    return run.data.examples.train or (int(examples_trained(run) / run.config["epochs"]) if by_epochs else 0)


def _scaled(run: Result, config: RunConfig) -> float:
    """Return the run's wall-clock time, scaled to the length and batch of `config` at the same throughput."""
    assert run.throughput and run.time.wall_seconds and run.steps
    step_seconds = config.global_batch_size / run.throughput.examples_per_second
    per_epoch = max(1, _epoch_examples(run) // config.global_batch_size)
    steps = min(config.steps or math.inf, (config.epochs or math.inf) * per_epoch)
    warmup_steps = min(config.warmup_steps, steps / 2)
    timed = min((steps - warmup_steps) * step_seconds, config.seconds or math.inf)
    scoring = run.time.eval_seconds or 0
    fixed = run.time.wall_seconds - run.throughput.seconds - scoring
    if config.mode != "train" or config.no_eval:
        return fixed + timed
    examples = round(warmup_steps + timed / step_seconds) * config.global_batch_size
    then = _scored(run, examples_trained(run), run.config.get("eval_every"))
    return fixed + timed + scoring * _scored(run, examples, config.eval_every) / then


def _scored(run: Result, trained: float, eval_every: float | None) -> float:
    """Return the number of examples that validation and the final test score in a run of `trained` examples."""
    sizes = run.data.examples
    validations = trained / sizes.train / eval_every if sizes.train and eval_every else 0
    return (sizes.test or 1) + validations * (sizes.valid or 0)


@cache
def import_seconds(engine: str) -> float:
    """Time the engine's import in a fresh process that sees no GPU. It is most of a small model's start-up."""
    command = [sys.executable, "-P", "-c", _IMPORT, engine]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "KERAS_BACKEND": "tensorflow"}
    began = time.monotonic()
    try:
        subprocess.run(command, env=env, capture_output=True, timeout=_IMPORT_LIMIT_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        pass
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"The {engine} engine does not load: {reason} Run `gpubench doctor`.") from error
    return time.monotonic() - began
