"""Score stored or published weights, and time inference."""

from pathlib import Path

from gpubench.protocol import Finished, Job
from gpubench.worker.channel import Channel, Interrupted
from gpubench.worker.engine_api import Engine, Replicas
from gpubench.worker.jobs.common import checked_model, score_split
from gpubench.worker.weights.warm_start import load_weights


def run(engine: Engine, job: Job, replicas: Replicas, channel: Channel) -> Finished:
    model = checked_model(engine, job, replicas, channel)
    assert job.weights_file is not None
    load_weights(model, Path(job.weights_file), channel.warn)
    try:
        score_split(engine, job, model, replicas, channel)
    except Interrupted:
        return Finished(interrupted=True)
    return Finished(peak_bytes=replicas.largest(replicas.peak_bytes()))
