"""Check that a cluster's hosts run the same job on different GPUs, before any worker starts."""

import dataclasses
import os
from collections import Counter
from typing import Any

from gpubench.cluster import ports
from gpubench.cluster.interfaces import host_and_port, joined
from gpubench.cluster.membership import Cluster
from gpubench.cluster.peers import Peers
from gpubench.config import Is, settings_where
from gpubench.engine_specs import ENGINES
from gpubench.errors import UsageError
from gpubench.protocol import Job
from gpubench.result import Failure, Notice, Result


def join_cluster(cluster: Cluster, job: Job, result: Result, offered: list[str]) -> Peers:
    """Connect to the other hosts, and raise if their settings differ or two chose the same GPU.

    `offered` holds the UUIDs of the GPUs that this host process could choose from.
    """
    config = job.config
    cluster = located(cluster, config.engine, config.open_ports, config.peer_timeout)
    local = settings_where(Is.PER_HOST | Is.FOLDER | Is.SOURCE)  # the model and the data are compared by content
    settings = {name: value for name, value in dataclasses.asdict(config).items() if name not in local}
    packages = ("gpubench", *ENGINES[config.engine].packages)
    agree: dict[str, Any] = settings | {
        "model": result.workload.model,
        "dataset": result.workload.dataset,
        "loss": result.workload.loss,
        "data": result.data.fingerprint,
        "weights": "none" if config.weights == "none" else "given",
        "devices": f"{job.devices.replicas // job.devices.workers} {job.devices.kind}",
        "run": result.id if job.resume else result.source_run,
        "versions": {name: result.machine.versions.get(name) for name in packages},
    }
    share = {"id": result.id, "uuids": job.devices.uuids, "offered": offered, "machine": result.machine}
    share["device"] = job.devices.name if job.devices.kind == "gpu" else None
    return meet(cluster, agree, share, config.peer_timeout)


def located(cluster: Cluster, engine: str, open_ports: bool, timeout: float) -> Cluster:
    """Return the cluster with the place where this process listens."""
    endpoint = ports.locate(cluster, engine, os.environ, open_ports=open_ports, timeout=timeout)
    return dataclasses.replace(cluster, endpoint=endpoint)


def meet(cluster: Cluster, agree: dict[str, Any], share: dict[str, Any], timeout: float) -> Peers:
    """Connect a `located` cluster, as `Peers` does. Each worker shares its address, and the `uuids` of its GPUs."""
    address = joined(cluster.endpoint.host, host_and_port(cluster.addresses[cluster.index])[1])
    peers = Peers(cluster, agree=agree, share={**share, "address": address}, timeout=timeout)
    peers.cluster = dataclasses.replace(cluster, found=tuple(worker["address"] for worker in peers.shared))
    uses = Counter(uuid for worker in peers.shared for uuid in worker["uuids"])
    if shared := [uuid for uuid, count in uses.items() if count > 1]:
        means = "srun's --gpus-per-task" if cluster.source == "Slurm" else "CUDA_VISIBLE_DEVICES or --gpu-ids"
        message = f"Several workers chose {shared[0]}. Give each its own with {means}, or start fewer on that host."
        peers.leave(Failure(UsageError.kind, message))
        raise UsageError(message)
    return peers


def idle_gpus_notice(shared: list[dict[str, Any]]) -> Notice | None:
    """Return a warning if some GPU that the host processes can see was chosen by none. `shared` is `Peers.shared`."""
    offered = {uuid for worker in shared for uuid in worker["offered"]}
    idle = offered - {uuid for worker in shared for uuid in worker["uuids"]}
    if not idle:
        return None
    return Notice(
        "gpus-idle",
        f"The run leaves {len(idle)} of its {len(offered)} GPUs idle: a host's processes took equal shares of what "
        "each sees, and these were left over. Start one process for each GPU, or give each its own GPUs with "
        "srun's --gpus-per-task or with CUDA_VISIBLE_DEVICES.",
    )


def mixed_gpus_notice(shared: list[dict[str, Any]]) -> Notice | None:
    """Return a warning if the hosts' GPUs are of different models, since the result names only the chief's."""
    names = list(dict.fromkeys(worker["device"] for worker in shared))
    message = "The workers' GPUs differ ({}): the slowest sets the pace, though the result names the first."
    return Notice("mixed-gpus", message.format("; ".join(names))) if len(names) > 1 else None
