"""Train, on real or synthetic data; then keep the weights and score them."""

from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from gpubench.engine_specs import ENGINES
from gpubench.errors import RunError
from gpubench.protocol import Finished, Job, Measured, Phase, Record, Recorded
from gpubench.result import WEIGHTS_FILE
from gpubench.scoring.by_task import score
from gpubench.storage.arrays import save_arrays
from gpubench.worker.channel import Channel, Interrupted
from gpubench.worker.engine_api import Engine, Model, Replicas
from gpubench.worker.jobs.common import checked_model, score_split, trainer_of
from gpubench.worker.loop import Loop
from gpubench.worker.training import TrainingWork
from gpubench.worker.weights.warm_start import load_weights


def run(engine: Engine, job: Job, replicas: Replicas, channel: Channel) -> Finished:
    model = checked_model(engine, job, replicas, channel)
    if job.weights_file:
        load_weights(model, Path(job.weights_file), channel.warn)
    trainer = trainer_of(job, model)
    training = TrainingWork(engine, job, model, trainer, replicas, channel)
    record = training.resume() if job.resume else Record()
    loop = Loop(job.config, job.length, training, channel, record, is_chief=replicas.is_chief)
    interrupted = False
    try:
        loop.run()
        check_replicas_equal(model, replicas)
        if job.dataset:
            loop.checkpoint()  # first: scoring can take minutes, and a kill then should lose nothing
            channel.send(Recorded(record=loop.record))
            _save_and_score(engine, job, model, replicas, training, loop.record.steps, channel)
    except Interrupted:
        interrupted = True
    if training.board:
        training.board.flush()
    peak_bytes = replicas.largest(training.peak_bytes)  # so no worker leaves before the chief has finished
    ranks = training.own_work.of_each(replicas)
    traces = "tracing" in ENGINES[job.config.engine].capabilities and job.devices.kind == "gpu"
    if traces and replicas.is_chief and not interrupted:
        channel.send(Phase(name="Estimating what these cards should reach"))
        with suppress(Exception):  # the measurement stands without it
            channel.send(Measured(values={"trace": msgspec.to_builtins(engine.traced(job, model.task))}))
    return Finished(interrupted=interrupted, skipped_steps=trainer.skipped_steps, peak_bytes=peak_bytes, ranks=ranks)


def check_replicas_equal(model: Model, replicas: Replicas) -> None:
    """Fail if the replicas' weights have drifted apart. Different processors may still round differently."""
    if replicas.count == 1:
        return
    checksums = {
        name: [(copy.sum(dtype=np.float64), np.abs(copy).sum(dtype=np.float64)) for copy in copies]
        for name, copies in model.trainable_copies()
    }
    sums = replicas.gather(np.stack(list(checksums.values()), axis=1))
    scale = np.abs(sums[0]).max(axis=1, keepdims=True)
    for replica, weight, _ in np.argwhere(np.abs(sums - sums[0]) > 1e-5 * scale + 1e-7)[:1]:
        raise RunError(
            f"Replicas 0 and {replica} ended with different weights ({list(checksums)[weight]}), "
            "so gradients were not summed correctly. Run `gpubench doctor`.",
            kind="replicas-differ",
        )


def _save_and_score(
    engine: Engine, job: Job, model: Model, replicas: Replicas, training: TrainingWork, step: int, channel: Channel
) -> None:
    with model.averaged_statistics():
        if training.best:
            model.write_weights(training.best)
        if job.config.shard or job.config.lora:
            model.save_weights(Path(job.run_dir))
        elif replicas.is_chief:
            save_arrays(Path(job.run_dir) / WEIGHTS_FILE, model.read_weights())
        if not job.config.no_eval:
            outputs = score_split(engine, job, model, replicas, channel)
            if training.board:
                quality = score(job.task, outputs, job.config.split, intervals=False)
                training.board.quality(f"final_{quality.split}", step, quality)
