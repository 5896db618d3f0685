"""Have a worker trace a job's step, and find from that what fits in memory."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from msgspec import structs

from gpubench.analysis.estimate.memory import fits, peak_bytes
from gpubench.analysis.estimate.trace import StepTrace
from gpubench.config import RunConfig
from gpubench.errors import UsageError
from gpubench.execution.launch.one_off import run_job
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.prepare import prepare
from gpubench.models.pretrained import with_sources
from gpubench.planning import Plan
from gpubench.planning.memory import ModelSize, fitting_flags, out_of_memory, room_of
from gpubench.protocol import Job
from gpubench.result import Devices
from gpubench.storage.progress import silent

MAX_BATCH = 2**20
WELL_PAST = 1.25  # of the memory; the estimate errs by up to 6%, and by more for a compiled or sharded step


class Tracer:
    """Traces a job's model on the CPU, and keeps a trace for each set of settings that changes one."""

    def __init__(self, job: Job) -> None:
        self._job = structs.replace(job, kind="trace", devices=Devices(kind="cpu", name=""), dataset=None)
        self._traces: dict[str, StepTrace] = {}

    @classmethod
    def of_plan(cls, plan: Plan) -> "Tracer":
        """Return a tracer that opens neither the plan's data nor its weights."""
        config = with_sources(replace(plan.config, weights="none"))
        with scratch_folder() as folder:
            return cls(prepare(replace(plan, config=config), None, folder, silent))

    def trace(self, configs: Sequence[RunConfig]) -> None:
        """Make the traces that are missing, in one worker."""
        new = {str(variant): variant for variant in map(_variant, configs) if str(variant) not in self._traces}
        if new:
            with scratch_folder() as folder:
                job = structs.replace(self._job, run_dir=str(folder), variants=list(new.values()))
                found = msgspec.convert(run_job(job, lambda event: None)["traces"], list[StepTrace])
            self._traces.update(zip(new, found, strict=True))

    def of(self, config: RunConfig) -> StepTrace:
        self.trace([config])
        return self._traces[str(_variant(config))]

    def examples_that_fit(self, config: RunConfig, replicas: int, memory_bytes: float) -> int:
        """Return the largest batch that should fit in this memory, scaled from the trace of the config's own batch."""
        trace = self.of(config)

        def is_too_large(batch: int) -> bool:
            return not fits(peak_bytes(trace, replace(config, batch_size=batch), replicas), memory_bytes)

        return bisect_left(range(1, MAX_BATCH + 1), True, key=is_too_large)


def _variant(config: RunConfig) -> dict[str, Any]:
    """Return the settings that change a trace. The two half precisions give the same."""
    names = ("batch_size", "recompute", "lora", "data_format", "compile")
    return {name: getattr(config, name) for name in names} | {"precision": config.precision.replace("fp16", "bf16")}


def check_batch_fits(plan: Plan, job: Job) -> None:
    """Refuse a Llama whose step is well past the memory. A trace takes seconds, so a sure fit is not traced."""
    config, replicas, size = job.config, plan.devices.replicas, ModelSize.of_family(plan.model)
    room, where = room_of(config, plan.devices, min((gpu.memory_bytes or 0 for gpu in plan.gpus), default=None))
    if not (size and room and job.kind == "train"):
        return
    if size.examples_that_fit(config, replicas, room) >= config.batch_size:
        return
    tracer, needed = Tracer(job), 0
    with suppress(UsageError):  # a custom loss may not be traceable
        needed = peak_bytes(tracer.of(config), config, replicas)
    if needed > WELL_PAST * room:
        capacity = partial(tracer.examples_that_fit, memory_bytes=room)
        fixes = fitting_flags(config, replicas, capacity, adaptable=True, on_gpus=bool(plan.gpus))
        raise out_of_memory(config, needed, room, where, fixes)
