"""Time one configuration's step with parts taken away, in interleaved rounds so that drift hits all alike."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import psutil

from gpubench import models
from gpubench.protocol import Finished, Job, Length, Measured, Phase
from gpubench.worker.batches.custom_pipeline import CustomPipeline
from gpubench.worker.channel import Channel
from gpubench.worker.engine_api import Engine, Replicas, Trainer
from gpubench.worker.jobs.common import checked_model, counted_multiply_adds, describe, trainer_of
from gpubench.worker.loop import warm_up_phase
from gpubench.worker.own_work import OwnWork

ROUNDS = 5
# Shorter turns cancel more of a machine's drift, so quick steps get several times the rounds in the same time.
MOST_SPLITS = 5
LEAST_SPLIT_STEPS = 16  # a turn must still dwarf the cost of calling it
LEAST_CHUNKS = 8  # and the first chunks of input, which are made before its clock starts
MOST_TRACED_STEPS = 20


@dataclass
class _Variant:
    trainer: Trainer
    trains: bool = True  # else it only reads its input
    step: int = 0
    cpu_seconds: float = 0.0  # of the process and its children, per step, in the last measurement
    own_work: OwnWork = field(default_factory=OwnWork)

    def run_block(self, first_step: int, steps: int) -> None:
        if self.trains:
            self.trainer.run_block(first_step, steps)
        else:
            self.trainer.read_block(steps)

    def seconds_per_step(self, steps: int) -> float:
        """Time one turn. A few steps go first, untimed, to start the input's threads or drain a stream's buffer."""
        lead = self.trainer.buffered_steps + 1
        self.trainer.start_input(self.step)
        self.run_block(self.step, lead)
        cpu_start, start = _cpu_seconds(), time.perf_counter()
        self.run_block(self.step + lead, steps)
        seconds = time.perf_counter() - start
        self.step += lead + steps
        self.cpu_seconds = (_cpu_seconds() - cpu_start) / steps
        return seconds / steps


def _cpu_seconds() -> float:
    """Return the processor time of this process and of its children, which may make its input."""
    process = psutil.Process()
    seconds = time.process_time() + sum(process.cpu_times()[2:4])  # with the children that have ended
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:4])
    return seconds


def run(engine: Engine, job: Job, replicas: Replicas, channel: Channel) -> Finished:
    assert job.config.seconds is not None
    model = checked_model(engine, job, replicas, channel)
    variants = {"compute_alone": _Variant(model.trainer(None, Length()))}
    if job.dataset:  # without, this is the lone replica that several workers are compared with
        if job.dataset.user_pipeline and job.devices.kind == "gpu":
            _warn_if_unpinned(job, channel)
        real = trainer_of(job, model)
        variants |= {"input_alone": _Variant(real, trains=False), "together": _Variant(real)}
    if replicas.count > 1 and replicas.workers == 1:
        variants["one_replica"] = _Variant(engine.build(job, replicas.alone(), channel).trainer(None, Length()))
    channel.send(warm_up_phase(job.config))
    sizes = {name: _size(variant, job.config.seconds / ROUNDS, replicas) for name, variant in variants.items()}
    values: dict[str, Any] = {name: [] for name in variants}
    # A cluster and its lone replica are measured by different processes, whose rounds must pair up.
    chunk_steps = variants["together"].trainer.chunk_steps if job.dataset else 1
    split, sizes = turns(sizes, chunk_steps, may_split=bool(job.dataset) and replicas.workers == 1)
    with channel.timing("the diagnosis"):
        for done in range(ROUNDS * split):
            channel.send(Phase(name="Measuring", code="measuring", done=done, total=ROUNDS * split))
            for name, variant in variants.items():
                values[name].append(variant.seconds_per_step(sizes[name]))
                variant.own_work.add(variant.trainer.own_seconds, values[name][-1] * sizes[name])
    if job.dataset:
        values["ranks"] = variants["together"].own_work.of_each(replicas)
        values["ranks_without_input"] = variants["compute_alone"].own_work.of_each(replicas)
        channel.send(Phase(name="Tracing the step"))
        steps = min(sizes["compute_alone"], MOST_TRACED_STEPS)
        values["operation_seconds"] = _trace(engine, variants["compute_alone"], steps, replicas)
        channel.send(Phase(name="Counting FLOPs"))
        forward, both = counted_multiply_adds(model, channel)
        # A built-in model has its FLOPs by formula, whatever arithmetic an engine's fused layers save.
        is_built_in = models.parse(job.config.model).family is not None
        flops = describe(model, channel).flops_per_example if is_built_in else both and 2 * both
        values |= {"forward_multiply_adds": forward, "flops_per_example": flops}
        values["input_cpu_seconds"] = variants["input_alone"].cpu_seconds
    channel.send(Measured(values=values))
    return Finished()


def _warn_if_unpinned(job: Job, channel: Channel) -> None:
    """Warn of a DataLoader that does not pin its batches. Pinning them here would time another pipeline."""
    loader = CustomPipeline(job.config.dataset, job.config.batch_size).open("train")
    if not getattr(loader, "pin_memory", True):
        channel.warn(
            "unpinned-input",
            "Your DataLoader does not pin its batches, so each copy to the GPU holds up the thread that launches the "
            "step. It was timed as you wrote it; try pin_memory=True.",
        )


def _trace(engine: Engine, variant: _Variant, steps: int, replicas: Replicas) -> dict[str, float]:
    """Return each operation's seconds in a step. Every worker takes the steps, and the chief traces its own."""
    block = partial(variant.run_block, variant.step, steps)
    if not replicas.is_chief:
        block()
        return {}
    return {name: seconds / steps for name, seconds in engine.operation_seconds(block).items()}


def turns(sizes: dict[str, int], chunk_steps: int, *, may_split: bool) -> tuple[int, dict[str, int]]:
    """Given each variant's steps in a round, return into how many turns to cut the round, and a turn's steps."""
    least = LEAST_CHUNKS * chunk_steps if chunk_steps > 1 else 0
    fitting = min(sizes.values()) // max(LEAST_SPLIT_STEPS, least)
    split = min(max(fitting, 1), MOST_SPLITS) if may_split else 1
    steps = {name: size // split for name, size in sizes.items()}
    if "input_alone" in sizes:
        # Input that takes under a tenth of the compute cannot bind, so a slow model is spared the long turn.
        matters = sizes["input_alone"] <= 10 * sizes["compute_alone"]
        lengthened = ["input_alone", "together"] if matters else ["input_alone"]
        steps |= {name: max(steps[name], least) for name in lengthened}
    return split, steps


def _size(variant: _Variant, seconds: float, replicas: Replicas) -> int:
    """Warm the variant up, and find how many steps fill `seconds`. Workers agree on the mean."""
    if variant.trains:
        variant.trainer.start_input(0)
        variant.run_block(0, 0)  # compiles, before any step is timed
    steps = 1
    while True:
        step_seconds = replicas.total(np.array([variant.seconds_per_step(steps)]))[0] / replicas.workers
        if steps * step_seconds >= seconds / 4:
            return max(2, round(seconds / step_seconds))
        steps *= 4
