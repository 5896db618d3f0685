"""Run the hardware tests under the device locks, and store the judged report however they end."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from gpubench.analysis.hardware.verdicts import judge
from gpubench.errors import GpubenchError, StoppedBySignal, UsageError, error_of
from gpubench.execution.hardware.collector import ALL_REDUCE_STAGE, Collector
from gpubench.execution.hardware.disk import measure_disk
from gpubench.execution.hardware.hosts import join, test_cluster
from gpubench.execution.hardware.suite import run_suite
from gpubench.execution.hardware.work import Request, free_memory, hardware_job, precisions_of
from gpubench.execution.launch.device_locks import hold_devices
from gpubench.execution.launch.one_off import try_job
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.launch.signals import catching
from gpubench.execution.launch.supervise import OnEvent
from gpubench.execution.observer import Observer
from gpubench.hardware_report import COPIES, DeviceReport, HardwareReport, Host
from gpubench.protocol import NCCL_FIX, AnyEvent, BurnInMeasured, HardwareWork, Warned
from gpubench.result import MONITOR_FILE, Failure
from gpubench.storage.atomic import make_folder
from gpubench.storage.hardware_reports import report_file, save_report
from gpubench.storage.progress import Progress, silent
from gpubench.storage.runs.ids import new_run_id, now
from gpubench.system.doctor import explain_failure
from gpubench.system.machine import describe
from gpubench.system.monitor.sampler import Sampler
from gpubench.system.pci import near_cores

SAVE_EVERY_SECONDS = 60.0  # of a burn-in, which may take the whole machine down


@dataclass(frozen=True)
class HardwareOutcome:
    report: HardwareReport
    file: Path
    signal: int | None  # the signal that stopped the tests


def measure(request: Request, observer: Observer) -> HardwareOutcome | None:
    """Return the stored report, or None on a cluster's other hosts. Raise if the tests ended before any figure."""
    blank, cluster, is_chief = _blank_report(request), request.placement.cluster, request.placement.is_chief
    file = report_file(request.runs_dir, blank.id)
    if is_chief and not os.access(make_folder(file.parent), os.W_OK):
        raise UsageError(f"Cannot write in {file.parent}. Choose another --runs-dir.")
    with (observer if is_chief else Observer()).watch("Hardware") as (show, progress):
        uuids, key = request.placement.devices.uuids, cluster.key if cluster else None
        with hold_devices(uuids, timeout=request.lock_timeout, share_key=key, progress=progress):
            free_bytes = free_memory(request.placement) if request.full else []  # before the tests take any
            peers = join(cluster, request, blank, show) if cluster else None
            with catching() as caught:
                if peers:
                    report = test_cluster(request, peers, partial(_test_host, request, silent), caught, show)
                else:
                    report = _test_host(request, progress, blank, show)
                if not is_chief:
                    return None
                _store(report, request, observer)
    if request.full and report.status == "ok" and not caught.received:  # each of its runs takes the locks itself
        with catching() as caught:
            report = run_suite(report, request.placement.gpus, min(free_bytes), request.lock_timeout, observer)
            _store(report, request, observer)
    return HardwareOutcome(report, file, caught.received)


def _test_host(request: Request, progress: Progress, blank: HardwareReport, show: OnEvent) -> HardwareReport:
    """Return the judged report of this host's own tests, as far as they got."""
    placement, work, saved_at = request.placement, _work(request), -SAVE_EVERY_SECONDS
    if request.disk:  # first, because people end a burn-in with Ctrl-C
        hosts = len(placement.cluster.addresses) if placement.cluster else 1
        blank = structs.replace(blank, disk=measure_disk(request.disk, progress, hosts))

    def so_far(**ending: Any) -> HardwareReport:
        return judge(structs.replace(collector.report(), **ending))

    def on_event(event: AnyEvent) -> None:
        nonlocal saved_at
        show(collector.add(event) or event)
        if placement.is_chief and isinstance(event, BurnInMeasured) and event.seconds - saved_at >= SAVE_EVERY_SECONDS:
            saved_at = event.seconds
            with suppress(GpubenchError):  # the last save reports it
                save_report(so_far(status="running"), request.runs_dir)

    with Collector(blank, placement.gpus, request.burn_in_seconds) as collector:
        try:
            with scratch_folder() as folder:  # raising within it keeps the worker's log
                job, began = hardware_job(request.engine, placement.devices, folder, work), time.time()
                with Sampler(folder / MONITOR_FILE, []) as sampler:  # of the host alone: the collector reads the cards
                    _, ending = try_job(job, on_event, sampler)
                for notice in sampler.summary([(began, time.time())], None)[1]:
                    collector.add(Warned(notice=notice))
                if ending.failure:
                    raise _error(ending.failure, collector.stage, request)
        except (StoppedBySignal, GpubenchError) as error:
            if not any(device.tests for device in collector.report().devices):
                raise
            if isinstance(error, GpubenchError):
                return so_far(status="failed", error=Failure.of(error))
            return so_far(status="interrupted")
        return so_far(status="interrupted" if ending.interrupted else "ok")


def _store(report: HardwareReport, request: Request, observer: Observer) -> None:
    try:
        save_report(report, request.runs_dir)
    except GpubenchError as error:  # the figures can still be shown
        observer.warn(str(error))


def _blank_report(request: Request) -> HardwareReport:
    """Return this host's report before any test: its machine and devices, with no figures."""
    placement = request.placement
    machine = describe(placement.inventory, os.environ)
    cards = [
        DeviceReport(name=g.name, uuid=g.uuid, bus_id=g.bus_id, memory_bytes=g.memory_bytes) for g in placement.gpus
    ]
    return HardwareReport(
        id=new_run_id("hardware"),
        started_at=now(),
        engine=request.engine,
        warnings=[notice for notice in placement.notices if notice.code != "mixed-gpus"],
        machine=machine,
        hosts=[Host(address=machine.host, machine=machine)],
        devices=cards or [DeviceReport(name=placement.devices.name)] * placement.devices.replicas,
    )


def _work(request: Request) -> HardwareWork:
    gpus, free_bytes = request.placement.gpus, free_memory(request.placement)
    return HardwareWork(
        tests=["matmul", "memory", *(COPIES if gpus else ())],
        precisions=[precisions_of(gpu) for gpu in gpus] or [precisions_of(None)] * len(free_bytes),
        free_bytes=free_bytes,
        near_cores=[near_cores(gpu.bus_id) for gpu in gpus],
        # MIG slices cannot reach each other.
        all_reduce=len(free_bytes) > 1 and not any(gpu.uuid.startswith("MIG-") for gpu in gpus),
        burn_in_seconds=request.burn_in_seconds,
    )


def _error(failure: Failure, stage: str | None, request: Request) -> GpubenchError:
    message = f"In {stage}: {failure.message}" if stage else failure.message
    if failure.kind == "device":
        message += f" {explain_failure(failure, request.placement.inventory, os.environ, request.engine)}"
    elif failure.kind == "hang" and stage == ALL_REDUCE_STAGE and request.placement.gpus:
        message += f" {NCCL_FIX}"
    return error_of(failure.kind, message, failure.cause)
