"""Run the hardware tests under the device locks, and store the judged report however they end."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from gpubench.analysis.hardware.hosts import alone
from gpubench.analysis.hardware.verdicts import judge
from gpubench.cluster.membership import Cluster
from gpubench.config import RunConfig, check_setting
from gpubench.engine_specs import ENGINES
from gpubench.errors import DeviceError, GpubenchError, StoppedBySignal, UsageError, error_of
from gpubench.execution.hardware.collector import ALL_REDUCE_STAGE, Collector
from gpubench.execution.hardware.disk import check_folder, measure_disk
from gpubench.execution.hardware.suite import run_suite
from gpubench.execution.hardware.work import free_memory, hardware_job, precisions_of
from gpubench.execution.launch.device_locks import hold_devices
from gpubench.execution.launch.one_off import try_job
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.launch.signals import catching
from gpubench.execution.launch.supervise import OnEvent
from gpubench.execution.observer import Observer
from gpubench.hardware_report import COPIES, DeviceReport, HardwareReport
from gpubench.planning.devices import Placement, place
from gpubench.planning.engine_choice import chosen_engine, require
from gpubench.protocol import NCCL_FIX, AnyEvent, BurnInMeasured, HardwareWork, Warned
from gpubench.result import MONITOR_FILE, Failure
from gpubench.storage import folders
from gpubench.storage.atomic import make_folder
from gpubench.storage.hardware_reports import report_file, save_report
from gpubench.storage.progress import Progress
from gpubench.storage.runs.ids import new_run_id, now
from gpubench.system.card_watch import CardWatch
from gpubench.system.doctor.checks import explain_failure
from gpubench.system.gpus import describe_visible
from gpubench.system.machine import describe
from gpubench.system.monitor.sampler import Sampler
from gpubench.system.pci import near_cores

SAVE_EVERY_SECONDS = 60.0  # of a burn-in, which may take the whole machine down


@dataclass(frozen=True)
class Request:
    engine: str
    placement: Placement
    burn_in_seconds: float
    full: bool
    runs_dir: Path
    lock_timeout: float
    cluster: Cluster | None  # `placement` has this host's devices alone
    peer_timeout: float
    open_ports: bool
    disk: Path | None = None  # the folder whose storage is tested


@dataclass(frozen=True)
class HardwareOutcome:
    report: HardwareReport
    file: Path
    signal: int | None  # the signal that stopped the tests


def check_request(flags: Mapping[str, Any], burn_in_seconds: float, full: bool, disk: str | None = None) -> Request:
    """Return the checked request. `flags` holds the settings that were given, by their Python names."""
    asked = {name: check_setting(name, value) for name, value in flags.items()}
    disk_folder = None if disk is None else check_folder(disk)
    placement, named = place(asked), asked.get("engine")
    engine = _engine_for_cluster(named) if placement.cluster else chosen_engine(named, maker=placement.maker)
    require(engine, "kernels", "hardware")
    if placement.error:
        raise placement.error
    if placement.inventory.has("gpu-unsupported") and any(each.code == "cpu-fallback" for each in placement.notices):
        raise DeviceError(f"{describe_visible(placement.inventory)} To test the CPU, use --gpus cpu.")
    lost = [notice.message for notice in placement.notices if notice.code == "gpu-unreadable"]
    if lost and "gpu_ids" not in asked:  # else a server with a dead card would pass
        raise DeviceError(f"{' '.join(lost)} Run `gpubench doctor`, or name the other cards with --gpu-ids.")
    if placement.cluster and full:
        raise UsageError(
            f"--full is for one host, and {placement.cluster.source} describes a cluster. Use `synthetic`."
        )
    devices = structs.replace(
        placement.devices, replicas=placement.devices.replicas // placement.devices.workers, workers=1
    )
    return Request(
        engine=engine,
        placement=replace(placement, devices=devices, cluster=None),
        burn_in_seconds=burn_in_seconds,
        full=full,
        runs_dir=folders.runs_dir(asked.get("runs_dir")),
        cluster=placement.cluster,
        disk=disk_folder,
        **{name: asked.get(name, getattr(RunConfig, name)) for name in ("lock_timeout", "peer_timeout", "open_ports")},
    )


def _engine_for_cluster(asked: str | None) -> str:
    """Return an engine in which any two hosts can form a group of their own."""
    able = next(name for name, spec in ENGINES.items() if spec.process_per_replica)
    if not ENGINES[engine := chosen_engine(asked, able)].process_per_replica:
        raise UsageError(f"{ENGINES[engine].title} cannot test a cluster's hardware. Use --engine {able}.")
    return engine


def measure(request: Request, observer: Observer) -> HardwareOutcome:
    """Return the stored report. Raise if the tests ended before their first figure."""
    blank = blank_report(request)
    file = writable_file(request, blank)
    with observer.watch("Hardware") as (on_event, progress):
        locks = hold_devices(request.placement.devices.uuids, timeout=request.lock_timeout, progress=progress)
        with locks, catching() as caught:
            report, free_bytes = test_host(request, blank, on_event, progress)
            store(report := alone(report), request, observer)
    if request.full and report.status == "ok" and not caught.received:  # each of its runs takes the locks itself
        with catching() as caught:
            report = run_suite(report, request.placement.gpus, min(free_bytes), request.lock_timeout, observer)
            store(report, request, observer)
    return HardwareOutcome(report, file, caught.received)


def writable_file(request: Request, report: HardwareReport) -> Path:
    file = report_file(request.runs_dir, report.id)
    if not os.access(make_folder(file.parent), os.W_OK):
        raise UsageError(f"Cannot write in {file.parent}. Choose another --runs-dir.")
    return file


def test_host(
    request: Request, blank: HardwareReport, show: OnEvent, progress: Progress
) -> tuple[HardwareReport, list[int]]:
    """Return the judged report of this host's own tests, and each of its devices' free memory."""
    with CardWatch(request.placement.gpus) as watch:
        free_bytes = free_memory(request.placement.gpus, watch.cards, len(blank.devices))
        if request.disk:  # first, because people end a burn-in with Ctrl-C
            hosts = len(request.cluster.addresses) if request.cluster else 1
            blank = structs.replace(blank, disk=measure_disk(request.disk, progress, hosts))
        return _run_tests(request, free_bytes, Collector(blank, watch, request.burn_in_seconds), show), free_bytes


def store(report: HardwareReport, request: Request, observer: Observer) -> None:
    try:
        save_report(report, request.runs_dir)
    except GpubenchError as error:  # the figures can still be shown
        observer.warn(str(error))


def blank_report(request: Request) -> HardwareReport:
    """Return this host's report before any test: its machine and devices, with no figures."""
    placement = request.placement
    cards = [
        DeviceReport(name=g.name, uuid=g.uuid, bus_id=g.bus_id, memory_bytes=g.memory_bytes) for g in placement.gpus
    ]
    return HardwareReport(
        id=new_run_id("hardware"),
        started_at=now(),
        engine=request.engine,
        warnings=[notice for notice in placement.notices if notice.code != "mixed-gpus"],
        machine=describe(placement.inventory, os.environ),
        devices=cards or [DeviceReport(name=placement.devices.name)] * placement.devices.replicas,
    )


def _work(request: Request, free_bytes: list[int]) -> HardwareWork:
    gpus = request.placement.gpus
    return HardwareWork(
        tests=["matmul", "memory", *(COPIES if gpus else ())],
        precisions=[precisions_of(gpu) for gpu in gpus] or [precisions_of(None)] * len(free_bytes),
        free_bytes=free_bytes,
        near_cores=[near_cores(gpu.bus_id) for gpu in gpus],
        # MIG slices cannot reach each other.
        all_reduce=len(free_bytes) > 1 and not any(gpu.uuid.startswith("MIG-") for gpu in gpus),
        burn_in_seconds=request.burn_in_seconds,
    )


def _run_tests(request: Request, free_bytes: list[int], collector: Collector, show: OnEvent) -> HardwareReport:
    """Run the worker, and return the judged report of all that it found."""
    saved_at = -SAVE_EVERY_SECONDS

    def so_far(**ending: Any) -> HardwareReport:
        return judge(structs.replace(collector.report(), **ending))

    def on_event(event: AnyEvent) -> None:
        nonlocal saved_at
        show(collector.add(event) or event)
        is_chief = not (request.cluster and request.cluster.index)
        if is_chief and isinstance(event, BurnInMeasured) and event.seconds - saved_at >= SAVE_EVERY_SECONDS:
            saved_at = event.seconds
            with suppress(GpubenchError):  # the last save reports it
                save_report(so_far(status="running"), request.runs_dir)

    try:
        with scratch_folder() as folder:
            job = hardware_job(request.engine, request.placement.devices, folder, _work(request, free_bytes))
            began = time.time()
            with Sampler(folder / MONITOR_FILE, []) as sampler:  # of the host alone: the cards have their own watch
                _, ending = try_job(job, on_event, sampler)
            for notice in sampler.summary([(began, time.time())], None)[1]:
                collector.add(Warned(notice=notice))
            if ending.failure:  # raising inside `scratch_folder` keeps the worker's log
                raise _error(ending.failure, collector.stage, request)
    except (StoppedBySignal, GpubenchError) as error:
        if not any(device.tests for device in collector.report().devices):
            raise
        if isinstance(error, GpubenchError):
            return so_far(status="failed", error=Failure(error.kind, str(error), error.cause))
        return so_far(status="interrupted")
    return so_far(status="interrupted" if ending.interrupted else "ok")


def _error(failure: Failure, stage: str | None, request: Request) -> GpubenchError:
    message = f"In {stage}: {failure.message}" if stage else failure.message
    if failure.kind == "device":
        message += f" {explain_failure(failure, request.placement.inventory, os.environ, request.engine)}"
    elif failure.kind == "hang" and stage == ALL_REDUCE_STAGE and request.placement.gpus:
        message += f" {NCCL_FIX}"
    return error_of(failure.kind, message, failure.cause)
