"""Suggest flags for each kind of bottleneck, and for an idle GPU. A setting in force is never suggested."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpubench.analysis.operation_shares import DENSE, LIGHT, Share, share_of
from gpubench.config import RunConfig, as_flags
from gpubench.engine_specs import ENGINES
from gpubench.machine_info import GpuUsage
from gpubench.result import Batch, Devices, Notice

WORTH_SHARE = 0.2  # of the operations' time; a flag that addresses less is not suggested
BUSY_PERCENT = 85


class JobFacts(Struct, frozen=True, kw_only=True):
    """What was diagnosed, with the facts about the model and the data that decide which flags can help."""

    config: RunConfig
    devices: Devices
    batch: Batch
    cores: int
    convolutional: bool = True  # oneDNN slows down a model without convolutions
    packed: bool = False  # a pack of decoded images exists; images of many sizes have none
    image_files: bool = False  # each example is a file to decode
    augmentable: bool = False  # the data set has crops or flips for --augment to apply

    @property
    def shared_cpu(self) -> bool:
        """Return whether several replicas run on the same cores."""
        return self.devices.kind == "cpu" and self.devices.replicas > 1


class Suggestion(Struct, frozen=True):
    flags: str  # as typed on the command line; empty if the change is in the user's own code
    reason: str


def for_input(job: JobFacts, busy: float) -> Iterator[Suggestion]:
    """Suggest flags for an input-bound run. `busy` is how many cores the input used when it ran alone."""
    config, pipeline = job.config, job.config.pipeline
    if config.input_delay:
        yield Suggestion("--input-delay 0", f"Each batch is held back by {config.input_delay:g} s.")
    if pipeline == "own":
        yield Suggestion("", "Your pipeline sets the pace: give it more workers or parallel calls, and prefetch.")
        return
    if pipeline != "packed" and job.packed:
        yield Suggestion("--pipeline packed", "Gathers whole batches of images that are already decoded.")
    if pipeline in ("tfdata", "python") and job.image_files and "tfrecord" in ENGINES[config.engine].pipelines:
        yield Suggestion("--pipeline tfrecord", "Reads a few large files in place of many small ones.")
    if busy < 0.8 * job.cores and pipeline != "python" and max(config.parallel_calls, 1) < job.cores:
        yield Suggestion(f"--parallel-calls {min(job.cores, 1024)}", "The input may not use every core.")
    if config.prefetch == 0:
        yield Suggestion("--prefetch 2", "Makes the next batch while this one trains.")
    if pipeline in ("tfdata", "tfrecord", "pillow", "python") and config.augment and job.augmentable:
        yield Suggestion("--no-augment", "Saves any crops and flips, but changes what is learned.")


def for_communication(job: JobFacts) -> Iterator[Suggestion]:
    config = job.config
    yield _larger_batch(job, "Gradients are summed once a step, whatever the batch.")
    yield from _fewer_replicas(job)
    if job.shared_cpu or "all_reduce" in ENGINES[config.engine].instead:  # then there is one way to sum
        return
    # "auto" is NCCL on GPUs. "ring" needs several workers, and "hierarchical" a single one with an even count.
    alone = config.local_workers == 1
    possible = {"nccl": True, "ring": not alone, "hierarchical": alone and job.devices.replicas % 2 == 0}
    for choice in possible:
        if possible[choice] and choice != config.all_reduce.replace("auto", "nccl"):
            yield Suggestion(f"--all-reduce {choice}", "The best way to sum depends on how devices are linked.")


def for_compute(job: JobFacts, operations: list[Share]) -> Iterator[Suggestion]:
    """Suggest flags for a compute-bound run. With a trace, only those that address a good part of the step."""
    config, on_gpu = job.config, job.devices.kind == "gpu"
    dense = not operations or share_of(operations, *DENSE) >= WORTH_SHARE
    light = share_of(operations, *LIGHT) >= WORTH_SHARE
    if not config.fused:
        yield Suggestion("--fused", "Fused kernels do the same arithmetic in fewer passes.")
    if dense and on_gpu and config.precision == "fp32":
        yield Suggestion("--precision fp16", "Uses tensor cores, on a GPU that has them.")
        if not config.tf32:
            yield Suggestion("--tf32", "Lets fp32 use tensor cores, from Ampere or MI300 on.")
    if dense and not on_gpu:
        if config.precision == "fp16":
            yield Suggestion("--precision fp32", "Most CPUs only emulate fp16.")
        if config.xla and job.convolutional:
            yield Suggestion("--no-xla", "XLA's convolutions are often slower on a CPU.")
        if not config.onednn and job.convolutional:
            yield Suggestion("--onednn", "Has faster convolutions.")
    yield from _fewer_replicas(job)
    compiler = _unused_compiler(config)
    if compiler and (on_gpu or (light and not (compiler == "xla" and job.convolutional))):
        yield Suggestion(f"--{compiler}", "Fuses small operations.")
    if on_gpu or not (operations and dense) or share_of(operations, "optimizer") >= WORTH_SHARE:
        yield _larger_batch(job, "Spreads a step's fixed cost over more examples, if memory allows.")


def _larger_batch(job: JobFacts, reason: str) -> Suggestion:
    return Suggestion(f"--batch-size {2 * job.batch.per_replica}", reason)


def _fewer_replicas(job: JobFacts) -> Iterator[Suggestion]:
    for name in ("cpu_replicas", "local_workers"):
        if job.shared_cpu and getattr(job.config, name) > 1:
            yield Suggestion(as_flags({name: 1}), "Replicas that share one CPU add no hardware.")


def _unused_compiler(config: RunConfig) -> str | None:
    """Return the engine's setting that compiles, unless the run has compiled or was told to be eager."""
    return None if config.compile or config.xla or config.eager else ENGINES[config.engine].compile_setting


def idle_gpu_notice(config: RunConfig, gpus: Sequence[GpuUsage], memory_share: float) -> Notice | None:
    """Warn of a training run that left its GPUs idle. `memory_share` is how much of a card it took at its peak."""
    known = [gpu.utilization_percent for gpu in gpus if gpu.utilization_percent is not None]
    if config.mode == "eval" or not known or min(known) >= BUSY_PERCENT:
        return None
    # More work in each kernel, or fewer launches. Half precision would only shorten the kernels.
    changes: dict[str, int | bool] = {}
    if factor := next((factor for factor in (4, 2) if factor * memory_share < 0.9), None):
        changes["batch_size"] = factor * config.batch_size
    if compiler := _unused_compiler(config):
        changes[compiler] = True
    message = f"A GPU worked for only {min(known):.0f}% of the timed steps, so it could do more than this."
    if config.mode == "train":
        message += " With the same flags, `gpubench diagnose` tells whether it waits for input."
    if changes:
        message += f" If it waits for the host to launch kernels, try {as_flags(changes)}."
    return Notice("gpu-idle", message)
