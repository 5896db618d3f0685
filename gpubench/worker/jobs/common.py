"""The beginning and the end that jobs share."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from gpubench import models
from gpubench.engine_specs import ENGINES
from gpubench.errors import DataError
from gpubench.models.flops import training_flops
from gpubench.protocol import SCORES_FILE, Job, Phase, ProcessJob, Ready, Scored
from gpubench.result import ModelInfo
from gpubench.scoring.by_task import Outputs
from gpubench.storage.arrays import save_arrays
from gpubench.worker.batches.custom_pipeline import CustomPipeline
from gpubench.worker.batches.source import open_source
from gpubench.worker.channel import Channel
from gpubench.worker.engine_api import Engine, Model, NotCounted, Replicas, Trainer
from gpubench.worker.evaluator import evaluator


def self_checks(
    engine: Engine, job: ProcessJob, replicas: Replicas, channel: Channel
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Announce and yield each check of the devices, with its name. `doctor` always checks the compiler."""
    spec = ENGINES[job.config.engine]
    for compiled in (False, True) if spec.compiles(job.config) or (job.kind == "probe" and spec.compiler) else (False,):
        name = spec.compile_setting if compiled else "operations"
        channel.send(Phase(name="Checking the devices", code=name))
        yield name, partial(engine.check_operations, replicas, compiled=compiled)
    if replicas.count > 1:  # a broken all-reduce hangs, so it has a time limit
        channel.send(Phase(name="Checking the all-reduce", code="all_reduce", limit_seconds=job.config.peer_timeout))
        yield "all_reduce", partial(engine.check_all_reduce, replicas, job.config)


def checked_model(engine: Engine, job: Job, replicas: Replicas, channel: Channel) -> Model:
    """Check the devices, build the model, and tell the parent."""
    for _, check in self_checks(engine, job, replicas, channel):
        check()
    channel.send(Phase(name="Building the model"))
    model = engine.build(job, replicas, channel)
    _check_ids(job, model)
    summary = model.summary() if job.config.summary else None
    channel.send(
        Ready(model=describe(model, channel), tuning=vars(job.tuning) | engine.tuning(job, model), summary=summary)
    )
    return model


def counted_multiply_adds(model: Model, channel: Channel) -> tuple[float | None, float | None]:
    """Return an example's multiply-adds, forward and with the backward pass; or warn of why they are unknown."""
    try:
        forward, both = model.multiply_adds()
    except NotCounted as reason:
        channel.warn("flops-not-counted", f"The model has no figure for FLOP/s or MFU, because {reason}.")
        return None, None
    return forward or None, both or None


def describe(model: Model, channel: Channel) -> ModelInfo:
    config, task = model.config, model.task
    flops: float | None = None
    if (family := models.parse(config.model).family) and family.decoder:
        flops = task.example.shape[0] * family.decoder.flops_per_token(task.outputs, task.example.shape[0], config.lora)
    elif family:
        flops = training_flops(models.layers_of(config.model, config.resnet_version, task), config.lora)
    elif config.mode != "eval":
        flops = (both := counted_multiply_adds(model, channel)[1]) and 2 * both
    return ModelInfo(
        name=config.model,
        input_shape=list(task.example.shape),
        parameters=model.parameters(),
        sequence_length=task.example.shape[0] if task.kind == "language" else None,
        flops_per_example=flops,
    )


def _check_ids(job: Job, model: Model) -> None:
    """Refuse inputs that lie outside the model's table: a GPU would read zeros for them, or crash."""
    task, dataset = model.task, job.dataset
    vocabulary = task.example.vocabulary or (task.outputs if task.kind == "language" else None)
    if not (vocabulary and dataset) or (task.kind == "language" and not dataset.user_pipeline):
        return
    ids = np.load(dataset.pack, mmap_mode="r") if dataset.pack else np.array(dataset.id_range or [0])
    if (lowest := ids.min()) < 0 or ids.max() >= vocabulary:
        raise DataError(
            f"The inputs run from {lowest} to {ids.max()}, and {job.config.model} looks up ids from 0 to "
            f"{vocabulary - 1}. Make its table larger."
        )


def trainer_of(job: Job, model: Model) -> Trainer:
    """Return a trainer on the job's training data, or on synthetic data if it has none."""
    if job.dataset and job.dataset.user_pipeline:
        size = job.config.batch_size
        pipeline = CustomPipeline(job.config.dataset, size, job.dataset.splits["train"].examples // size)
        return model.trainer(pipeline, job.length)
    source = open_source(job.config, job.task, job.dataset, "train", training=True) if job.dataset else None
    return model.trainer(source, job.length)


def score_split(engine: Engine, job: Job, model: Model, replicas: Replicas, channel: Channel) -> Outputs:
    """Save the outputs for the parent to score, and return them. `eval` also times inference."""
    start = time.perf_counter()
    scorer = evaluator(engine, job, model, replicas, job.config.split, channel)
    outputs = scorer.outputs()
    seconds, began = time.perf_counter() - start, time.time()
    inference = scorer.time_inference() if job.kind == "eval" else None
    scored = Scored(seconds=seconds, inference=inference, timed=(began, time.time()) if inference else None)
    if replicas.is_chief:
        arrays = {"outputs": outputs.values, "targets": outputs.targets, "positions": outputs.positions}
        custom_loss = {} if outputs.custom_loss is None else {"loss": np.array(outputs.custom_loss)}
        save_arrays(Path(job.run_dir) / SCORES_FILE, arrays | custom_loss)
    channel.send(scored)
    replicas.barrier()  # no worker leaves before the chief has finished
    return outputs
