"""Test the network: pairs of hosts exchange in parallel rounds, and then all hosts together."""

import itertools
import os

from msgspec import structs

from gpubench.analysis.hardware.hosts import network_of
from gpubench.hardware_report import AllReduce
from gpubench.protocol import AllReduceMeasured, Finished, Phase, ProcessJob
from gpubench.worker.channel import Channel
from gpubench.worker.engine_api import Engine, Replicas
from gpubench.worker.jobs.hardware import all_reduces

_TURN_SECONDS = 0.2


def run(engine: Engine, job: ProcessJob, replicas: Replicas, channel: Channel) -> Finished:
    """Every worker learns every rate, so each chooses the same next round."""
    work = job.network
    assert work is not None
    os.environ.setdefault("NCCL_ALGO", "Ring")  # by a tree, two hosts can exceed their line rate and hide a slow link
    measured: list[AllReduce] = []
    each = replicas.count // len(work.addresses)

    def exchange(groups: list[list[int]], what: str) -> None:
        """Run an all-reduce over all devices of each group of hosts."""
        limit = job.config.peer_timeout
        channel.send(Phase(name=f"Testing the network, {what}", code="all_reduce", limit_seconds=limit))
        ranks = [[host * each + device for host in hosts for device in range(each)] for hosts in groups]
        results = all_reduces(engine, replicas, ranks, work.message_bytes, _TURN_SECONDS)
        found = [structs.replace(one, hosts=hosts) for one, hosts in zip(results, groups, strict=True)]
        measured.extend(found)
        channel.send(AllReduceMeasured(found))

    for number in itertools.count():
        if not (pairs := network_of(work.addresses, work.floors, measured).next_round(number)):
            break
        exchange([list(pair) for pair in pairs], f"round {number + 1}")
    if len(work.addresses) > 2:
        exchange([list(range(len(work.addresses)))], "all hosts together")
    replicas.barrier()
    return Finished()
