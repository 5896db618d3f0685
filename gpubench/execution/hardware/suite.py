"""Run the server suite for `hardware --full`, sized to the devices."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from gpubench.errors import GpubenchError, error_of
from gpubench.execution import runner
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.launch.signals import stop_requested
from gpubench.execution.observer import Observer
from gpubench.hardware_report import HardwareReport, TrainingRun
from gpubench.machine_info import Gpu
from gpubench.planning import fast_recipe, resolve
from gpubench.planning.engine_choice import applies
from gpubench.planning.memory import ModelSize
from gpubench.result import Notice
from gpubench.storage.runs.ids import new_group
from gpubench.storage.toml import read_toml, shipped

_ON_CPU: dict[str, dict[str, Any]] = {
    "resnet50": {"config": "cifar10-resnet32", "batch_size": 32},
    "gpt2": {"config": "shakespeare-gpt-mini", "batch_size": 12},
    "llama": {"config": "shakespeare-llama-mini", "batch_size": 12, "shard": True},
}
_LLAMAS = ("llama3-8b", "llama3-1b", "smollm2-135m")
_ALL_ON_CPU = {"seconds": 5, "precision": "fp32"}
_RATES = ("examples_per_second", "tokens_per_second", "flops_per_second", "mfu")
_Run = tuple[TrainingRun, list[Notice]]  # a run's figures and its warnings


def sized_sweeps(gpus: Sequence[Gpu], free_bytes: int) -> Iterator[dict[str, Any]]:
    """Yield the flags of each of the suite's models, with the precision and batch that suit these devices."""
    suite = read_toml(shipped("suites")["server"])
    for table in suite["sweep"]:
        if not gpus:
            yield _ON_CPU[table["name"]] | _ALL_ON_CPU
            continue
        config = resolve("synthetic", {"config": table["config"], "gpus": "cpu"}).config
        precision = fast_recipe.precision(config.model, gpus)
        batch = fast_recipe.batch_size(config, precision, free_bytes)
        yield {"config": table["config"], "seconds": suite["seconds"], "precision": precision, "batch_size": batch}


def largest_llama(gpus: Sequence[Gpu], free_bytes: int, replicas: int) -> dict[str, Any] | None:
    """Return the flags of the largest Llama that fits when it is sharded over all devices, if any does."""
    if not gpus:
        return _ON_CPU["llama"] | _ALL_ON_CPU
    seconds = read_toml(shipped("suites")["server"])["seconds"]
    for model, recompute in itertools.product(_LLAMAS, (False, True)):
        precision = fast_recipe.precision(model, gpus, shard=True)
        flags = {"config": f"text-{model}", "shard": True, "recompute": recompute, "precision": precision}
        plan = resolve("synthetic", flags | {"gpus": "cpu"})
        size = ModelSize.of_family(plan.model)
        # Without recomputation two examples must fit, so that the batch can be halved if the estimate is wrong.
        if size and size.examples_that_fit(plan.config, replicas, free_bytes) >= (1 if recompute else 2):
            batch = fast_recipe.batch_size(plan.config, precision, free_bytes, replicas)
            return flags | {"batch_size": batch, "seconds": seconds}
    return None


def run_suite(
    report: HardwareReport, gpus: Sequence[Gpu], free_bytes: int, lock_timeout: float, observer: Observer
) -> HardwareReport:
    """Return the report with each model's training on the first device and on all, and a Llama's on all.

    The runs are made in a temporary folder, so that they start no series for `check` to miss later.
    """
    runs: list[_Run] = []
    with scratch_folder(keep_after=()) as scratch:
        count = len(report.devices)
        shared = {"engine": report.engine, "runs_dir": str(scratch), "lock_timeout": lock_timeout}
        for flags in sized_sweeps(gpus, free_bytes):
            runs += _model_runs(flags | shared, gpus, sorted({1, count}), observer)
        if applies("shard", report.engine) and (llama := largest_llama(gpus, free_bytes, count)):
            runs += _model_runs(llama | shared, gpus, [count], observer)
    warnings = [
        Notice(notice.code, f"{_title(run)}: {notice.message}")
        for run, notices in runs
        for notice in notices
        if notice not in report.warnings
    ]
    status = "interrupted" if stop_requested() else report.status
    return structs.replace(
        report, training=[run for run, _ in runs], warnings=[*report.warnings, *warnings], status=status
    )


def _title(run: TrainingRun) -> str:
    return f"{run.model} on {run.replicas} device{'s' if run.replicas > 1 else ''}"


def _model_runs(flags: dict[str, Any], gpus: Sequence[Gpu], counts: list[int], observer: Observer) -> list[_Run]:
    """Run one model on each count of devices. If it does not fit, start again with half the batch."""
    runs: list[_Run] = []
    for count in counts:
        if stop_requested():
            break
        ids = ",".join(gpu.uuid for gpu in gpus[:count])
        devices = {"gpu_ids": ids} if gpus else {"gpus": "cpu", "cpu_replicas": count}
        batch = flags["batch_size"]
        run = TrainingRun(model=flags["config"], precision=flags["precision"], replicas=count, batch_per_replica=batch)
        try:
            plan = resolve("synthetic", flags | devices)
            run = structs.replace(run, model=plan.config.model)
            with observer.watch(_title(run)) as (on_event, progress):
                result = runner.run(plan, group=new_group(), cell=None, repeat=0, on_event=on_event, progress=progress)
            if result.error:
                raise error_of(result.error.kind, result.error.reason)
            if result.status == "ok" and result.throughput:
                rates = {name: getattr(result.throughput, name) for name in _RATES}
                runs.append((structs.replace(run, **rates), result.warnings))
        except GpubenchError as error:
            if error.kind == "out-of-memory" and batch > 1:
                return _model_runs(flags | {"batch_size": batch // 2}, gpus, counts, observer)
            runs.append((structs.replace(run, error=str(error)), []))
    return runs
