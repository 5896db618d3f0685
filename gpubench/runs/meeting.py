"""What the hosts of a cluster must agree on, and tell each other, before TensorFlow starts."""

import dataclasses
from collections import Counter
from typing import Any

import msgspec

from gpubench.conditions import Machine
from gpubench.errors import UsageError
from gpubench.hardware.cluster import Cluster
from gpubench.protocol import Job
from gpubench.result import Failure, Result
from gpubench.runs.peers import Peers, join

# A host's own business. The model and the data are compared by content, through the workload.
_LOCAL = (
    "config", "model", "weights", "data_dir", "cache_dir", "runs_dir", "benchmark_log_dir", "gpus", "gpu_ids",
    "parallel_calls", "intra_op_threads", "inter_op_threads", "lock_timeout", "summary", "log_placement",
)  # fmt: skip


def meet(cluster: Cluster, job: Job, result: Result) -> Peers:
    settings = {name: value for name, value in dataclasses.asdict(job.config).items() if name not in _LOCAL}
    agree: dict[str, Any] = settings | {
        "model": result.workload["model"],
        "data": result.data.fingerprint,
        "weights": job.config.weights if job.config.weights == "none" else "given",
        "devices": f"{job.devices.replicas // job.devices.workers} {job.devices.kind}",
        "run": result.id if job.resume else result.source_run,
        "versions": {name: result.machine.versions.get(name) for name in ("gpubench", "tensorflow", "keras")},
    }
    share = {"id": result.id, "uuids": job.devices.uuids, "machine": result.machine}
    agree, share = msgspec.json.decode(msgspec.json.encode([agree, share]))
    peers = join(cluster, agree=agree, share=share, timeout=job.config.peer_timeout)
    uses = Counter(uuid for worker in peers.shared for uuid in worker["uuids"])
    if shared := [uuid for uuid, count in uses.items() if count > 1]:
        message = f"Several workers chose {shared[0]}. Give each its own with CUDA_VISIBLE_DEVICES or --gpu-ids."
        peers.leave(Failure(UsageError.kind, message))
        raise UsageError(message)
    return peers


def machines(peers: Peers) -> list[Machine]:
    return [msgspec.convert(worker["machine"], Machine) for worker in peers.shared]
