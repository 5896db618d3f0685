"""For `doctor`: say what the framework sees, and try each self-check in turn."""

from typing import Any

import numpy as np

from gpubench.protocol import Finished, Measured, ProcessJob
from gpubench.worker.channel import Channel
from gpubench.worker.engine_api import Engine
from gpubench.worker.jobs.common import self_checks


def run(engine: Engine, job: ProcessJob, channel: Channel) -> Finished:
    """Unlike the other jobs it starts the engine itself, after the facts that would explain a failure to start."""
    facts: dict[str, Any] = engine.framework_facts() | {"checks": {}}
    channel.send(Measured(values=facts))
    if len(facts["gpus"]) < len(job.devices.uuids):
        return Finished()
    replicas = engine.start(job, channel)
    for name, check in self_checks(engine, job, replicas, channel):
        try:
            check()
            problem = None
        except Exception as error:  # each framework has errors of its own, and the other checks may still pass
            problem = str(error)[-600:]
        # Only the first replica reports, so it must hear of the others' failures.
        failed = np.flatnonzero(replicas.of_each(bool(problem)))
        facts["checks"][name] = problem or (f"It failed on replica {failed[0]}." if len(failed) else None)
        channel.send(Measured(values=facts))
    return Finished()
