"""Trace a training step under each of several settings, for `estimate`."""

from dataclasses import replace

import msgspec
from msgspec import structs

from gpubench.errors import UsageError
from gpubench.protocol import Finished, Job, Measured
from gpubench.worker.channel import Channel
from gpubench.worker.engine_api import Engine, NotCounted, Replicas


def run(engine: Engine, job: Job, replicas: Replicas, channel: Channel) -> Finished:
    try:
        traces = [engine.traced(structs.replace(job, config=replace(job.config, **each))) for each in job.variants]
    except NotCounted as reason:
        raise UsageError(f"{job.config.model} cannot be traced, because {reason}. Run `synthetic` instead.") from None
    channel.send(Measured(values={"traces": msgspec.to_builtins(traces)}))
    return Finished()
