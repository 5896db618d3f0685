"""Plan a sweep from its flags: check every cell, and record the settings that a resume must find unchanged."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from gpubench.analysis.sweep.cells import CARD, NAME, cell_key, label_of
from gpubench.config import Is, flag, settings_where
from gpubench.errors import UsageError
from gpubench.execution.sweep import axes
from gpubench.execution.sweep.axes import Table
from gpubench.execution.sweep.state import LARGEST, Sweep, SweepCell, load_sweep
from gpubench.planning import Plan, resolve
from gpubench.storage import folders
from gpubench.storage.folders import user_path
from gpubench.storage.runs.ids import new_group
from gpubench.storage.runs.store import RUN_SETTINGS, RunStore
from gpubench.storage.toml import shipped
from gpubench.system.gpus import choose, discover

_FOLDERS = [name for name in settings_where(Is.FOLDER) if name != "runs_dir"]
_PATHS = ("config", "weights", *settings_where(Is.FOLDER))
_NAMES_OR_FILES = [name for name in settings_where(Is.SOURCE) if name != "config"]


def open_sweep(flags: Mapping[str, Any], warn: Callable[[str], None]) -> tuple[Sweep, Path]:
    """Return the sweep and its runs folder. Nothing is run or written."""
    settings = dict(flags)
    if (resume := settings.pop("resume", None)) is not None:
        runs_dir = folders.runs_dir(settings.pop("runs_dir", None))
        if settings:
            raise UsageError(f"--resume runs the sweep as it was planned. Leave out {flag(next(iter(settings)))}.")
        return load_sweep(runs_dir, resume), runs_dir
    suite, each_gpu = settings.pop("suite", None), settings.pop("each_gpu", False)
    given = axes.parse_table(settings)
    tables = [axes.overlay(table, given) for table in ([{}] if suite is None else axes.read_suite(suite))]
    runs_dir, *others = {folders.runs_dir(table.pop("runs_dir", [None])[0]) for table in tables}
    if others:
        raise UsageError(f"{suite}: a suite has one runs_dir. Give it once, above the first [[sweep]].")
    for name in axes.unused_settings(tables):
        warn(f"{flag(name)} means nothing to a synthetic run, and is left out. To train, add --mode train.")
    tables = [_with_run_folders(table, runs_dir) for table in tables]
    cells = axes.expand([_with_each_gpu(table) for table in tables] if each_gpu else tables)
    return Sweep(group=new_group(), cells=_check_cells(cells, runs_dir)), runs_dir


def _with_run_folders(table: Table, runs_dir: Path) -> Table:
    """Replace names such as `latest` by the folders that they stand for before the sweep adds runs of its own."""
    store = RunStore(runs_dir)
    named = {name: modes for name, modes in RUN_SETTINGS.items() if name in table}
    return table | {name: [store.pinned(run, modes) for run in table[name]] for name, modes in named.items()}


def _with_each_gpu(table: Table) -> Table:
    """Return the table with an axis of GPUs: each visible one, or each of --gpu-ids."""
    if table.get("gpus", ["all"]) not in (["all"], ["auto"]) or table.keys() & {"cpu_replicas", "local_workers"}:
        raise UsageError("--each-gpu runs each card alone, so it cannot go with a count of devices.")
    if LARGEST in table.get("batch_size", ()):
        raise UsageError("--each-gpu compares cards at one batch size, so it cannot go with --batch-size max.")
    gpus, _ = choose(discover(os.environ), "all", ",".join(table.get("gpu_ids", ())) or None)
    rest = {name: values for name, values in table.items() if name not in ("gpus", "gpu_ids")}
    return {**rest, CARD: [gpu.uuid for gpu in gpus]}


def plan_of(cell: SweepCell, runs_dir: Path) -> Plan:
    """Return the cell's plan. For `--batch-size max` it has the preset's batch, until trials find the largest."""
    flags = {name: value for name, value in cell.flags.items() if (name, value) != ("batch_size", LARGEST)}
    plan = resolve(cell.mode, {**flags, "runs_dir": str(runs_dir)})
    if cluster := plan.cluster:
        raise UsageError(f"A sweep runs on one host, but {cluster.source} describes a cluster. Use `train` there.")
    if cell.seeks_batch and "global_batch_size" in flags:
        raise UsageError("--batch-size max finds the batch, so it cannot go with --global-batch-size.")
    if cell.seeks_batch and plan.devices.kind == "cpu":
        raise UsageError("--batch-size max needs a GPU: on the CPU, it would exhaust the host's memory. Give a number.")
    return plan


def pinned(cell: SweepCell, plan: Plan) -> SweepCell:
    """Return the cell with its resolved settings and absolute paths, so that it can resume from any directory."""
    config = plan.config
    paths = {name: getattr(config, name) for name in _FOLDERS if getattr(config, name)}
    sources = {name: getattr(config, name) for name in _NAMES_OR_FILES}
    paths |= {name: value for name, value in sources.items() if name in cell.flags or Path(value or "").is_absolute()}
    if (name := cell.flags.get("config")) and name not in shipped():
        path = user_path(name)
        paths["config"] = str(path.absolute() if path.exists() else Path(config.runs_dir, name))
    if config.weights not in ("none", "imagenet") and (run := Path(config.runs_dir, config.weights)).is_dir():
        paths["weights"] = str(run)  # a batch trial has its own runs folder, where the id would not be found
    cell = structs.replace(cell, flags={**cell.flags, **paths, "engine": config.engine, "seed": config.seed})
    if plan.device_error:
        return structs.replace(cell, absent=str(plan.device_error))
    return structs.replace(cell, resolved=_resolved_settings(plan))


def _resolved_settings(plan: Plan) -> dict[str, Any]:
    settings = dataclasses.asdict(plan.config)
    devices = f"{plan.devices.replicas} x {plan.devices.name}"
    conditions = {name: settings[name] for name in settings if name not in _PATHS}
    conditions = {"devices": devices, **conditions, "model": plan.model_identity}
    return dict(msgspec.json.decode(msgspec.json.encode(conditions)))  # the types that the stored sweep will have


def _check_cells(cells: Sequence[SweepCell], runs_dir: Path) -> list[SweepCell]:
    """Return the cells, each pinned or marked as refused.

    A value that works in no cell is a mistake, and raises. An impossible combination of valid values, such as CPU
    replicas inside several workers, becomes a failed row.
    """
    checked = []
    for cell in cells:
        try:
            checked.append(pinned(cell, plan_of(cell, runs_dir)))
        except UsageError as error:
            checked.append(structs.replace(cell, refusal=str(error)))
    working = {value for cell in checked if not cell.refusal for value in _values(cell)}
    for cell in checked:
        if cell.refusal and not _values(cell) <= working:
            raise UsageError(f"{label_of(cell.axes)}: {cell.refusal}" if cell.axes else cell.refusal)
    return checked


def _values(cell: SweepCell) -> set[str]:
    table = {NAME: cell.axes.get(NAME)}
    return {cell_key(table), *(cell_key({**table, axis: value}) for axis, value in cell.axes.items())}


def unchanged_plan(cell: SweepCell, runs_dir: Path) -> Plan:
    """Return the cell's plan. Raise if it has changed since it was pinned, as its row would mix two experiments."""
    plan = plan_of(cell, runs_dir)
    now = _resolved_settings(plan)
    for name, then in cell.resolved.items():
        if now.get(name, then) != then:
            raise UsageError(
                f"{label_of(cell.axes) or 'The sweep'} was planned with {name} {then}, which is now "
                f"{now[name]}. Put that back, or start a new sweep."
            )
    return plan
