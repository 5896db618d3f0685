"""Take the measurements for `gpubench diagnose`."""

import dataclasses
import time
from typing import Any

from msgspec import convert, structs

from gpubench import models
from gpubench.analysis.advice import JobFacts
from gpubench.analysis.bottleneck import Measurements
from gpubench.config import SETTINGS, HelpGroup, RunConfig
from gpubench.dataset_info import NAMED_LOSSES
from gpubench.engine_specs import ENGINES
from gpubench.errors import GpubenchError, UsageError
from gpubench.execution.hardware.work import hardware_job
from gpubench.execution.launch.device_locks import hold_devices
from gpubench.execution.launch.one_off import run_job
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.launch.supervise import OnEvent
from gpubench.execution.prepare import open_data, prepare
from gpubench.models.pretrained import with_sources
from gpubench.planning import Plan
from gpubench.planning.engine_choice import require
from gpubench.planning.precision import has_tensor_cores
from gpubench.protocol import AnyEvent, HardwareWork, Job, KernelMeasured, Phase, Warned
from gpubench.result import MONITOR_FILE, Batch, Devices, Notice, RankWork
from gpubench.storage.progress import Progress
from gpubench.system.machine import usable_cores
from gpubench.system.monitor.sampler import Sampler

_CEILING_BYTES = 4 * 2**30  # what the matrix test may assume to be free; it takes less than half
# Reset a preset's evaluation settings: diagnose scores nothing.
_UNSCORED: dict[str, Any] = {
    name: getattr(RunConfig, name) for name, setting in SETTINGS.items() if setting.group is HelpGroup.EVALUATION
} | {"no_eval": True}


def measure(plan: Plan, on_event: OnEvent, progress: Progress) -> tuple[Measurements, list[Notice]]:
    """Time the plan's input, compute and whole step separately. Return the measurements and any warnings."""
    if plan.device_error:
        raise plan.device_error
    for capability in ("profiling", "kernels"):
        require(plan.config.engine, capability, "diagnose")
    if plan.cluster:
        raise UsageError(f"diagnose measures one host, but {plan.cluster.source} describes a cluster.")
    devices, config = plan.devices, dataclasses.replace(with_sources(plan.config), **_UNSCORED)
    notices, rounds_began = list(plan.notices), []

    def collect(event: AnyEvent) -> None:
        if isinstance(event, Phase) and event.code == "measuring":
            rounds_began.append(time.time())
        notices.extend([event.notice] if isinstance(event, Warned) else [])
        on_event(event)

    with scratch_folder() as folder:
        job = prepare(dataclasses.replace(plan, config=config), open_data(config, progress), folder, progress)
        job = structs.replace(job, kind="diagnose")
        with hold_devices(devices.uuids, timeout=config.lock_timeout, progress=progress):
            with Sampler(folder / MONITOR_FILE, plan.gpus) as sampler:
                values = run_job(job, collect, sampler)
            notices += sampler.summary([(rounds_began[0], rounds_began[-1])], None)[1]
            if devices.workers > 1 or (devices.replicas > 1 and ENGINES[config.engine].process_per_replica):
                values["one_replica"] = _one_replica(job, on_event)
            values["ceiling_flops_per_second"] = ceiling(plan, on_event)
    values |= {name: convert(values.get(name, []), list[RankWork]) for name in ("ranks", "ranks_without_input")}
    return Measurements(job=_facts(job), **values), list(dict.fromkeys(notices))


def _one_replica(job: Job, on_event: OnEvent) -> list[float] | None:
    """Return the rounds of one replica alone, unless the model fits only when it is sharded."""
    alone = structs.replace(job, devices=_first_device(job.devices), dataset=None)
    try:
        return list(run_job(alone, on_event)["compute_alone"])
    except GpubenchError as error:
        if job.config.shard and error.kind == "out-of-memory":
            return None
        raise


def _facts(job: Job) -> JobFacts:
    config, family, data = job.config, models.parse(job.config.model).family, job.dataset
    chosen_loss = next((name for name, loss in NAMED_LOSSES.items() if loss == job.task.loss), None)
    return JobFacts(
        config=dataclasses.replace(config, loss=config.loss or chosen_loss),
        devices=job.devices,
        batch=Batch(per_replica=config.global_batch_size // job.devices.replicas, global_=config.global_batch_size),
        cores=usable_cores(),
        convolutional=family is None or family.convolutional,
        packed=bool(data and data.pack),
        image_files=bool(data and data.has_files),
        augmentable=bool(job.task.image and job.task.image.framing != "none"),
    )


def _first_device(devices: Devices) -> Devices:
    return structs.replace(devices, uuids=devices.uuids[:1], replicas=1, workers=1)


def ceiling(plan: Plan, on_event: OnEvent) -> float:
    """Return one device's peak FLOP/s. It uses a fresh worker, because the run's may be limited to one thread."""
    config, has_tf32 = plan.config, has_tensor_cores("tf32", plan.gpus[:1])
    precision = "tf32" if config.precision == "fp32" and config.tf32 and has_tf32 else config.precision
    others = ENGINES[config.engine].other_cpu_products if (plan.devices.kind, precision) == ("cpu", "fp32") else ()
    work = HardwareWork(tests=["matmul"], precisions=[[precision, *others]], free_bytes=[_CEILING_BYTES])
    tflops = []

    def collect(event: AnyEvent) -> None:
        if isinstance(event, KernelMeasured):
            tflops.append(event.figure.value)
        on_event(event)

    with scratch_folder() as folder:
        run_job(hardware_job(config.engine, _first_device(plan.devices), folder, work), collect)
    return max(tflops) * 1e12
