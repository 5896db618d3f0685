"""The worker process: read a job from stdin, load an engine, run the job, and report through a pipe."""

import gc
import importlib
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import structs

from gpubench.engine_specs import ENGINES
from gpubench.errors import DeviceError, GpubenchError
from gpubench.protocol import NCCL_FIX, Failed, Finished, Job, Phase, ProcessJob
from gpubench.system.driver import optional
from gpubench.system.gpus import fullest_share
from gpubench.worker.channel import Channel, open_channel
from gpubench.worker.custom_model import is_out_of_memory
from gpubench.worker.engine_api import Engine, Replicas

_DISK_FULL = re.compile(r"No space left|Disk quota|File too large")
# NCCL's segments are /dev/shm/nccl-*, and those of a DataLoader's workers /torch_* within it.
_SHARED_MEMORY_FULL = re.compile(
    r"(/dev/shm|</torch_).*No space left|(creating shared memory segment|failed to extend) /dev/shm"
    r"|out of shared memory|insufficient shared memory"
)
_NCCL = re.compile(r"\bNCCL\b|\bnccl[A-Z]\w*Error")
# cuDNN says these both when it has no kernel for a shape and when no kernel's workspace fits.
_NO_ALGORITHM = re.compile(r"unable to find (an engine|a valid cuDNN algorithm)|no algorithm worked", re.I)
_NEARLY_FULL = 0.9


def load_engine(name: str) -> Any:
    """Import an engine. Its framework cannot see the packages that it would spend seconds importing for nothing."""
    hidden = [package for package in ENGINES[name].unused_imports if package not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # the import makes a million objects and no garbage, and each collection walks them all
    try:
        return importlib.import_module(f"gpubench.engines.{name}.engine")
    finally:
        gc.freeze()
        gc.enable()
        for package in hidden:
            del sys.modules[package]


def run_job(engine: Engine, job: ProcessJob, channel: Channel) -> Finished:
    if job.kind == "export":  # the one job that is written for a single engine
        return engine.export(job, channel)  # type: ignore[attr-defined]
    run = importlib.import_module(f"gpubench.worker.jobs.{job.kind}").run
    if job.kind == "probe":  # it starts the engine itself
        return run(engine, job, channel)
    replicas = engine.start(job, channel)
    if isinstance(job, Job) and job.tuning.whole_step and "compile" not in job.requested:
        job = _eager_if_need_be(engine, job, replicas, channel)
    return run(engine, job, replicas, channel)


def _eager_if_need_be(engine: Engine, job: Job, replicas: Replicas, channel: Channel) -> Job:
    """Turn compiling off where it is only a default, and does not work on this machine."""
    channel.send(Phase(name="Checking the compiler"))
    try:
        engine.check_operations(replicas, compiled=True)
    except (DeviceError, OSError) as error:
        channel.warn("compile-off", f"The run is eager, and so slower. {error}")
        config, tuning = replace(job.config, compile=False), replace(job.tuning, whole_step=None)
        return structs.replace(job, config=config, tuning=tuning)
    return job


def failure_of(error: BaseException, uuids: Sequence[str] = ()) -> Failed:
    """Return the event for an error of a worker on these GPUs. Call it while the error still holds its tensors."""
    if isinstance(error, GpubenchError):
        return Failed(kind=error.kind, message=str(error), cause=error.cause)
    text = str(getattr(error, "message", error))
    if _SHARED_MEMORY_FULL.search(text):
        fix = "Free or enlarge it: start a container with --shm-size 8g or --ipc host."
        return Failed(kind="shared-memory", message=f"/dev/shm, through which processes share memory, is full. {fix}")
    if _DISK_FULL.search(text):  # TensorFlow raises the same error for a full disk as for full memory
        return Failed(kind="disk-full", message="No room to write the files. Free some space.")
    if is_out_of_memory(error):
        return Failed(kind="out-of-memory", message="The run ran out of memory.")
    if _NO_ALGORITHM.search(text) and (used := optional(lambda: fullest_share(uuids)) or 0) >= _NEARLY_FULL:
        message = f"The run ran out of memory: cuDNN found no algorithm that fits, with the GPU {used:.0%} full."
        return Failed(kind="out-of-memory", message=message)
    # TensorFlow puts a Python stack before the cause and a node's name after it.
    lines = [line.strip() for line in text.splitlines() if line.strip() and "[[" not in line]
    lines = [line for line in lines if not line.startswith(("File ", "Detected at", "Graph execution"))]
    cause = " ".join(lines)
    shown = f"{cause[-500:].rstrip('.')}. {NCCL_FIX}" if _NCCL.search(cause) else cause[-500:]
    return Failed(kind="worker-error", message=f"{type(error).__name__}: {shown}")


def _load_and_run(job: ProcessJob, channel: Channel) -> Finished:
    channel.send(Phase(name=f"Loading {ENGINES[job.config.engine].title}"))
    return run_job(load_engine(job.config.engine), job, channel)


def serve(work: Callable[[ProcessJob, Channel], Finished] = _load_and_run) -> None:
    """Read a job from stdin, run `work` on it, and send the outcome. Never returns."""
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=Job | ProcessJob)
    channel = open_channel(int(sys.argv[1]), job)
    try:
        channel.send(work(job, channel))
    except (Exception, SystemExit) as error:
        with suppress(OSError):  # the log may be on the disk that filled
            traceback.print_exc()
        channel.send(failure_of(error, job.devices.uuids))
    # The parent ends this process. Leaving sooner would fail peers that are still finishing, and a framework's
    # orderly shutdown takes seconds.
    while True:
        time.sleep(60)


if __name__ == "__main__":
    serve()
