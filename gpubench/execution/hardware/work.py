"""Check what was asked of `hardware`, and build the job that measures it."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from msgspec import structs

from gpubench.config import ProcessConfig, RunConfig, check_setting
from gpubench.engine_specs import ENGINES
from gpubench.errors import DeviceError, UsageError
from gpubench.execution.hardware.disk import check_folder
from gpubench.machine_info import Gpu
from gpubench.makers import accelerates
from gpubench.planning.devices import Placement, place
from gpubench.planning.engine_choice import chosen_engine, require
from gpubench.planning.precision import emulation_notices
from gpubench.protocol import HardwareWork, NetworkWork, ProcessJob
from gpubench.result import Devices
from gpubench.storage import folders
from gpubench.system import cgroups
from gpubench.system.driver import optional
from gpubench.system.gpus import describe_visible, open_card
from gpubench.system.machine import usable_cores

# Below these, the buffers would fit in a cache. A GPU also needs room for the framework's own libraries.
LEAST_GPU_BYTES, LEAST_CPU_BYTES = 2 * 2**30, 256 * 2**20
_HANG_SECONDS = 600.0  # a card that is newer than the wheel compiles its kernels first


@dataclass(frozen=True)
class Request:
    engine: str
    placement: Placement  # its `devices` are this host's alone
    burn_in_seconds: float
    full: bool
    runs_dir: Path
    lock_timeout: float
    peer_timeout: float
    open_ports: bool
    disk: Path | None  # the folder whose storage is tested


def check_request(flags: Mapping[str, Any], burn_in_seconds: float, full: bool, disk: str | None) -> Request:
    """Return the checked request. `flags` holds the settings that were given, by their Python names."""
    asked = {name: check_setting(name, value) for name, value in flags.items()}
    disk_folder = None if disk is None else check_folder(disk)
    placement, named = place(asked), asked.get("engine")
    engine = _engine_for_cluster(named) if placement.cluster else chosen_engine(named, maker=placement.maker)
    require(engine, "kernels", "hardware")
    if placement.device_error:
        raise placement.device_error
    if placement.inventory.has("gpu-unsupported") and any(each.code == "cpu-fallback" for each in placement.notices):
        raise DeviceError(f"{describe_visible(placement.inventory)} To test the CPU, use --gpus cpu.")
    lost = [notice.message for notice in placement.notices if notice.code == "gpu-unreadable"]
    if lost and "gpu_ids" not in asked:  # else a server with a dead card would pass
        raise DeviceError(f"{' '.join(lost)} Run `gpubench doctor`, or name the other cards with --gpu-ids.")
    if placement.cluster and full:
        raise UsageError(f"--full is for one host, but {placement.cluster.source} names a cluster. Use `synthetic`.")
    devices = structs.replace(
        placement.devices, replicas=len(placement.gpus) or asked.get("cpu_replicas", 1), workers=1
    )
    return Request(
        engine=engine,
        placement=replace(placement, devices=devices),
        burn_in_seconds=burn_in_seconds,
        full=full,
        runs_dir=folders.runs_dir(asked.get("runs_dir")),
        disk=disk_folder,
        **{name: asked.get(name, getattr(RunConfig, name)) for name in ("lock_timeout", "peer_timeout", "open_ports")},
    )


def _engine_for_cluster(asked: str | None) -> str:
    """Return an engine in which any two hosts can form a group of their own."""
    able = next(name for name, spec in ENGINES.items() if spec.process_per_replica)
    if not ENGINES[engine := chosen_engine(asked, able)].process_per_replica:
        raise UsageError(f"{ENGINES[engine].title} cannot test a cluster's hardware. Use --engine {able}.")
    return engine


def hardware_job(engine: str, devices: Devices, run_dir: Path, work: HardwareWork | NetworkWork) -> ProcessJob:
    # Replicas on the CPU are tested in turn, so each gets all cores. `diagnose` takes that rate as its ceiling.
    threads = usable_cores() if ENGINES[engine].process_per_replica else 0
    config = ProcessConfig(
        engine=engine, onednn=devices.kind == "cpu", intra_op_threads=threads, hang_timeout=_HANG_SECONDS
    )
    if isinstance(work, NetworkWork):
        return ProcessJob(kind="network", config=config, devices=devices, run_dir=str(run_dir), network=work)
    return ProcessJob(kind="hardware", config=config, devices=devices, run_dir=str(run_dir), hardware=work)


def precisions_of(gpu: Gpu | None) -> list[str]:
    """Return the precisions that a card, or for None the CPU, has hardware for."""
    if gpu:
        return ["fp32", *(precision for precision in ("tf32", "fp16", "bf16") if accelerates(gpu, precision))]
    with suppress(UsageError):
        if not emulation_notices(RunConfig(precision="bf16", onednn=True), []):
            return ["fp32", "bf16"]
    return ["fp32"]


def free_memory(placement: Placement) -> list[int]:
    """Return each replica's free memory. Raise if one has too little."""
    host = min(filter(None, [psutil.virtual_memory().available, cgroups.memory_limit_bytes()]), default=0)
    replicas, least = placement.devices.replicas, LEAST_GPU_BYTES if placement.gpus else LEAST_CPU_BYTES
    free = [_free_on(gpu, host) for gpu in placement.gpus] or [host // replicas] * replicas
    if min(free) < least:
        where = placement.gpus[free.index(min(free))].uuid if placement.gpus else "Each replica on the CPU"
        raise DeviceError(
            f"{where} has {min(free) / 2**20:,.0f} MiB free, and the tests need {least // 2**20:,} MiB. "
            "Stop what else runs there, or test fewer devices."
        )
    return free


def _free_on(gpu: Gpu, host_bytes: int) -> int:
    with ExitStack() as sessions:
        sizes = optional(lambda: open_card(gpu.uuid, sessions).free_and_total_bytes())
    # A card that shares the host's memory reports none of its own.
    return sizes[0] if sizes else (gpu.memory_bytes or host_bytes) // 2
