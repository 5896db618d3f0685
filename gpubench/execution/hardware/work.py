"""Build the job that measures hardware, sized to the devices, and refuse what cannot be measured."""

from collections.abc import Sequence
from pathlib import Path

import psutil

from gpubench.config import ProcessConfig, RunConfig
from gpubench.engine_specs import ENGINES
from gpubench.errors import DeviceError, UsageError
from gpubench.machine_info import Gpu
from gpubench.makers import accelerates, maker_of
from gpubench.planning.precision import emulation_notices
from gpubench.protocol import HardwareWork, NetworkWork, ProcessJob
from gpubench.result import Devices
from gpubench.system import cgroups
from gpubench.system.card_watch import WatchedCard
from gpubench.system.driver import optional
from gpubench.system.machine import usable_cores

# Below these, the buffers would fit in a cache. A GPU also needs room for the framework's own libraries.
LEAST_GPU_BYTES, LEAST_CPU_BYTES = 2 * 2**30, 256 * 2**20
_HANG_SECONDS = 600.0  # a card that is newer than the wheel compiles its kernels first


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
    if gpu is None:
        return ["fp32", "bf16"] if _cpu_has("bf16") else ["fp32"]
    return ["fp32", *(precision for precision in ("tf32", "fp16", "bf16") if accelerates(gpu, precision))]


def _cpu_has(precision: str) -> bool:
    try:
        return not emulation_notices(RunConfig(precision=precision, onednn=True), [])
    except UsageError:
        return False


def free_memory(gpus: Sequence[Gpu], cards: Sequence[WatchedCard], replicas: int) -> list[int]:
    """Return each replica's free memory. Raise if one has too little."""
    host = min(filter(None, [psutil.virtual_memory().available, cgroups.memory_limit_bytes()]), default=0)
    if not gpus:
        if host < replicas * LEAST_CPU_BYTES:
            raise DeviceError(
                f"The host has {host / 2**20:,.0f} MiB free, and the tests need {LEAST_CPU_BYTES // 2**20} MiB for "
                f"each replica. Free some memory{', or use fewer --cpu-replicas' if replicas > 1 else ''}."
            )
        return [host // replicas] * replicas
    free = []
    for gpu, watched in zip(gpus, cards, strict=True):
        sizes = optional(watched.card.free_and_total_bytes)
        # A card that shares the host's memory reports none of its own.
        free.append(sizes[0] if sizes else (gpu.memory_bytes or host) // 2)
        if free[-1] < LEAST_GPU_BYTES:
            raise DeviceError(
                f"{gpu.name} ({gpu.uuid}) has {free[-1] / 2**20:,.0f} MiB free, and the tests need "
                f"{LEAST_GPU_BYTES // 2**20:,} MiB. Stop what {maker_of(gpu.uuid).processes} shows on it, "
                "or leave it out with --gpu-ids."
            )
    return free
