"""Sort results into series (a tag, a workload and devices), and each series into nights (one per group)."""

import hashlib
import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from gpubench.analysis.rates import geometric_mean, rates_of
from gpubench.config import SETTINGS, Is, settings_where
from gpubench.result import MISSING_GPUS, RequestedBatch, Result, Workload
from gpubench.storage.runs.times import time_of

ONE_NIGHT = timedelta(hours=12)  # runs closer together than this count as the same night
_CUSTOM_MODEL = re.compile(r"own\W[0-9a-f]{16}")
_T = TypeVar("_T")
# How a label words the workload's settings. Those at their default are not in the workload, and so not in the label.
_LABELLED = {
    "image_size": "{} px",
    "sequence_length": "{} tokens",
    "tokenizer": "tokenizer {}",
    **{
        name: name.replace("_", " ") + ("" if SETTINGS[name].kind is bool else " {}")
        for name in settings_where(Is.IDENTITY)
    },
    "loss": "loss {}",
    "optimizer": "{}",
    "precision": "{}",
    "pipeline": "{}",
    "engine": "{}",
}


@dataclass(frozen=True)
class Night:
    """The runs of one group in one series, oldest first. Its repeats are not independent, so it is one sample."""

    group: str
    runs: list[Result]
    unsplit_started_at: str = ""  # the whole night's start, if these runs are one strand of it

    @property
    def started_at(self) -> str:
        return self.unsplit_started_at or self.runs[0].started_at

    @cached_property
    def time(self) -> datetime:
        return time_of(self.started_at)

    @cached_property
    def rate(self) -> float | None:
        """The geometric mean throughput of the successful runs."""
        return geometric_mean(rates) if (rates := rates_of(self.runs)) else None

    @cached_property
    def final_runs(self) -> list[Result]:
        """The runs, without the unsuccessful ones that a resumed sweep has since redone."""
        swept = [run for run in self.runs if run.cell is not None and "seed" in run.config]
        done = [(run.cell, run.config["seed"]) for run in swept if run.status == "ok"]
        return [run for run in self.runs if run.status == "ok" or (run.cell, run.config.get("seed")) not in done]

    @property
    def ok(self) -> bool:
        return all(run.status == "ok" for run in self.final_runs)


@dataclass(frozen=True)
class SeriesKey:
    """What the runs of a series share."""

    tag: str | None
    workload: Workload
    kind: str | None
    device: str | None
    replicas: int
    workers: int
    xla: bool  # compiled by XLA or torch.compile, unless that is only the CPU's default

    @property
    def gpus(self) -> int:
        return self.replicas if self.kind == "gpu" else 0

    def without(self, *names: str) -> "SeriesKey":
        """Return the key without these fields of its workload."""
        return replace(self, workload=self.workload.without(*names))


@dataclass(frozen=True, eq=False)
class Series:
    id: str
    label: str
    key: SeriesKey
    nights: list[Night]  # oldest first

    @property
    def tag(self) -> str | None:
        return self.key.tag

    @cached_property
    def runs(self) -> list[Result]:
        return [run for night in self.nights for run in night.runs]

    @property
    def newest_run(self) -> Result:
        return self.nights[-1].runs[-1]

    @property
    def has_succeeded(self) -> bool:
        return any(run.status == "ok" for run in self.runs)

    @cached_property
    def replaced_defaults(self) -> dict[str, Any]:
        """The preset's settings that the fast recipe replaced, if this series takes it."""
        return next((run.replaced_defaults for run in reversed(self.runs) if run.replaced_defaults), {})

    @cached_property
    def command(self) -> SeriesKey:
        """Its key without what an edit to the model file or the fast recipe changes."""
        return without_fast_recipe(self.key, self.replaced_defaults).without("model")


def workload_facts(workload: Workload) -> dict[str, Any]:
    """Return the fields that apply, as plain values."""
    return dict(_canonical(msgspec.to_builtins(workload)))


def _canonical(value: Any) -> Any:
    """Drop None values and turn whole floats into integers, so that 20.0 seconds reads as 20."""
    if isinstance(value, dict):
        return {name: _canonical(item) for name, item in value.items() if item is not None}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def key_of(run: Result) -> SeriesKey:
    devices = run.devices
    # Compiling that is only the CPU's default counts as off, so that a change of that default starts no new series.
    on_cpu = devices and devices.kind == "cpu"
    chosen = run.requested if on_cpu and run.requested else run.config
    return SeriesKey(
        tag=run.tag,
        workload=run.workload,
        kind=devices.kind if devices else None,
        device=devices.name if devices else None,
        replicas=devices.replicas if devices else 0,
        workers=devices.workers if devices else 0,
        xla=any(name in chosen and run.config.get(name) for name in ("compile", "xla")),
    )


def without_fast_recipe(key: SeriesKey, replaced: dict[str, Any]) -> SeriesKey:
    """Return the key that the run would have had without the fast recipe. `replaced` has the preset's values."""
    batch = key.workload.batch
    if replaced.keys() & {"batch_size", "global_batch_size"}:
        batch = RequestedBatch(per_replica=replaced.get("batch_size"), global_=replaced.get("global_batch_size"))
    workload = structs.replace(key.workload, batch=batch, precision=replaced.get("precision", key.workload.precision))
    return replace(key, workload=workload, xla=replaced.get("compile", key.xla))


def _id(key: SeriesKey) -> str:
    """Return the series id. Stored marks hold ids, so the form of what is hashed must never change."""
    model = str(key.workload.model or key.workload.mode).lower()
    words = ["own"] if re.search("[0-9a-f]{16}", model) else re.findall("[a-z0-9]+", model)  # a model file's hash
    workload = json.dumps(workload_facts(key.workload.without("fingerprint")), sort_keys=True)
    hashed = {**vars(key), "workload": workload, "fingerprint": key.workload.fingerprint}
    digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()
    return f"{''.join(words)[-14:] or 'run'}-{digest[:8]}"


def devices_label(key: SeriesKey) -> str:
    name = "missing GPUs" if key.device == MISSING_GPUS else key.device or ""
    label = f"{key.replicas} x {name}" if key.replicas > 1 else name
    return f"{label} in {key.workers} workers" if key.workers > 1 else label


def batch_label(workload: Workload) -> str | None:
    if (batch := workload.batch) is None:
        return None
    return f"global batch {batch.global_}" if batch.global_ else f"batch {batch.per_replica}"


def length_labels(workload: Workload) -> list[str]:
    """Word a run's length: "20 s", "1 epoch" or "30 steps"."""
    sizes = workload_facts(workload).get("length", {}).items()
    return [f"{size} {'s' if unit == 'seconds' else unit[:-1] if size == 1 else unit}" for unit, size in sizes]


def model_file(run: Result) -> str | None:
    """Return the path and function of a custom model, or None for any other model."""
    return str(run.config.get("model", "")) if _CUSTOM_MODEL.match(str(run.workload.model)) else None


def model_name(run: Result) -> str | None:
    """Return the model's name. A custom model has its file's, which survives edits and new checkouts."""
    return PurePath(file).name if (file := model_file(run)) else run.workload.model


def label_of(key: SeriesKey, file: str | None = None) -> str:
    """Describe the series in words. `file` is a custom model's, of which the key has only the hash."""
    workload, facts = key.workload, workload_facts(key.workload)
    model = f"{PurePath(file).name} ({workload.model})" if file else workload.model
    parts = [
        workload.command or f"{' '.join(filter(None, [workload.mode, model]))} on {workload.dataset}",
        batch_label(workload),
        *length_labels(workload),
        *(words.format(facts[name]) for name, words in _LABELLED.items() if name in facts),
        devices_label(key),
    ]
    if key.xla:
        parts.append("compiled" if workload.engine else "XLA")
    label = ", ".join(filter(None, parts))
    return f"{key.tag}: {label}" if key.tag else label


def _unknown_facts(run: Result) -> set[str]:
    """Return the parts of the series key that are unknown because the run failed early."""
    if run.script:
        return set() if run.devices else {"script's devices"}  # it took no step
    if run.status == "ok":
        return set()
    reads_data, lacked_gpus = run.mode != "synthetic", run.devices and run.devices.name == MISSING_GPUS
    unknown = {
        "plan": run.cell is not None and run.devices is None,  # a sweep's cell that has only its flags
        "devices": lacked_gpus,
        "precision": lacked_gpus and run.config.get("bf16_where_fast"),
        "fingerprint": reads_data and run.workload.fingerprint is None,
        "pipeline": reads_data and run.model is None,
    }
    return {name for name, is_unknown in unknown.items() if is_unknown and name not in run.requested}


def lacked_data_or_gpus(run: Result) -> bool:
    return bool(_unknown_facts(run) & {"fingerprint", "devices"})


def _may_join(failed: Result, unknown: set[str], key: SeriesKey, member: Result) -> bool:
    """Return whether a failed run's known facts match the series with this `key`. `member` is one of its runs."""
    if "plan" in unknown:
        named = [name for name in ("config", "model", "dataset", "engine") if failed.config.get(name)]
        alike = all(failed.config[name] == member.config.get(name) for name in named)
        return alike and (failed.mode, failed.cell) == (member.mode, member.cell)
    if failed.script:
        return failed.workload == key.workload
    ignored = unknown - {"devices"} - (member.requested.keys() & {"pipeline"})  # a requested one must match
    if "devices" in unknown:
        workload = without_fast_recipe(key, member.replaced_defaults).workload
        return key.kind == "gpu" and failed.workload.without(*ignored) == workload.without(*ignored)
    return key_of(failed).without(*ignored) == key.without(*ignored)


def _devices_asked_for(run: Result) -> tuple[Any, ...]:
    return run.config.get("gpus"), run.config.get("gpu_ids"), run.cell


def _series_to_join(failed: Result, known: dict[SeriesKey, list[Result]]) -> SeriesKey:
    """Return the key of the series that a run with unknown facts joins, or its own key if there is none.

    If several match, prefer one that requested the same devices, then the one that ran most recently before it.
    """
    unknown, asked, fits = _unknown_facts(failed), _devices_asked_for(failed), {}
    for key, runs in known.items():
        if not _may_join(failed, unknown, key, runs[-1]):
            continue
        place = bisect_left(runs, failed.started_at, key=lambda run: run.started_at)
        neighbours = runs[max(place - 1, 0) : place + 1]
        if any(run.group == failed.group and _devices_asked_for(run) != asked for run in neighbours):
            continue  # another cell of the same sweep
        fits[key] = _devices_asked_for(neighbours[0]) == asked, runs[place - 1].started_at if place else ""
    return max(fits, key=fits.__getitem__, default=key_of(failed))


def grouped(items: Iterable[_T], by: Callable[[_T], Any]) -> dict[Any, list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return dict(groups)


def nights_of(runs: Iterable[Result]) -> list[Night]:
    """Group runs into nights, oldest first."""
    ordered = sorted(runs, key=lambda run: (run.started_at, run.id))
    return [Night(group, members) for group, members in grouped(ordered, lambda run: run.group).items()]


def warnings_of(runs: Iterable[Result]) -> list[str]:
    """Return the runs' warnings, one message for each code."""
    return list({notice.code: notice.message for run in runs for notice in run.warnings}.values())


def samples(nights: Sequence[Night], *, by_group: bool) -> list[float]:
    """Return the throughput of each group, or of each of their runs."""
    if by_group:
        return [night.rate for night in nights if night.rate]
    return rates_of(run for night in nights for run in night.runs)


def all_series(results: Sequence[Result]) -> list[Series]:
    """Return every series, sorted by label. Each result is in exactly one."""
    known: dict[str | None, dict[SeriesKey, list[Result]]] = defaultdict(dict)
    incomplete = []
    for run in sorted(results, key=lambda run: run.started_at):
        if _unknown_facts(run):
            incomplete.append(run)
        else:
            known[run.tag].setdefault(key_of(run), []).append(run)
    members = {key: list(runs) for tagged in known.values() for key, runs in tagged.items()}
    for run in incomplete:
        members.setdefault(_series_to_join(run, known[run.tag]), []).append(run)
    found = [
        Series(_id(key), label_of(key, model_file(runs[-1])), key, nights_of(runs)) for key, runs in members.items()
    ]
    return sorted(found, key=lambda series: (series.label, series.id))
