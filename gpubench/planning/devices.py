"""Decide which devices this process computes on, and its place in a cluster."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpubench.cluster.membership import Cluster, from_environment, in_slurm_shell, tasks_sharing_gpus
from gpubench.errors import DeviceError, UsageError
from gpubench.machine_info import Gpu
from gpubench.makers import Maker
from gpubench.result import MISSING_GPUS, Devices, Notice
from gpubench.system.gpus import Inventory, choose, discover
from gpubench.system.machine import cpu_name

_ALONE_IN_SHELL = Notice(
    "slurm-shell",
    "This is the interactive shell of a Slurm step with several tasks, and only this task has the command, "
    "so it runs alone. To use them all, put `srun --overlap` before the command.",
)


@dataclass(frozen=True)
class Placement:
    devices: Devices
    inventory: Inventory
    gpus: list[Gpu] = field(default_factory=list)  # this process's, over all its local workers
    cluster: Cluster | None = None
    notices: list[Notice] = field(default_factory=list)
    device_error: DeviceError | None = None  # kept, so that a nightly run without its GPU still leaves a result
    offered: list[str] = field(default_factory=list)  # UUIDs, before the host's tasks shared them out

    @property
    def maker(self) -> Maker | None:
        """Whose cards were asked for. None on the CPU."""
        return self.inventory.maker if self.devices.kind == "gpu" else None

    @property
    def is_chief(self) -> bool:
        """Whether this process stores the result: it runs alone, or is a cluster's first host process."""
        return self.cluster is None or self.cluster.index == 0


def place(asked: Mapping[str, Any]) -> Placement:
    cpu_replicas, local_workers = asked.get("cpu_replicas", 1), asked.get("local_workers", 1)
    cluster = from_environment(os.environ)
    if cluster and local_workers > 1:
        raise UsageError(f"--local-workers starts its own cluster, but {cluster.source} describes one already.")
    workers = len(cluster.addresses) if cluster else local_workers
    count = str(asked.get("gpus", "auto")).lower()
    if cpu_replicas > 1:
        if workers > 1:
            raise UsageError("--cpu-replicas needs a single worker: in a cluster a CPU worker is one replica.")
        if count not in ("auto", "cpu", "0") or "gpu_ids" in asked:
            raise UsageError("--cpu-replicas runs on the CPU, so it cannot go with a choice of GPUs.")
        count = "cpu"
    inventory = discover(os.environ)
    try:
        gpus, notices = choose(inventory, count, asked.get("gpu_ids"))
    except DeviceError as error:
        replicas = int(count) if count.isdigit() and int(count) else 1
        devices = Devices(kind="gpu", name=MISSING_GPUS, replicas=replicas, workers=workers)
        return Placement(devices, inventory, cluster=cluster, device_error=error)
    if cluster is None and in_slurm_shell(os.environ):
        notices = [*notices, _ALONE_IN_SHELL]
    if not gpus:
        devices = Devices(kind="cpu", name=cpu_name(), replicas=cpu_replicas * workers, workers=workers)
        return Placement(devices, inventory, [], cluster, notices)
    if len(gpus) % local_workers:
        raise UsageError(f"{len(gpus)} GPUs cannot be shared evenly among {local_workers} local workers.")
    offered = [gpu.uuid for gpu in gpus]
    if cluster and cluster.source == "torchrun":  # its processes all get the same flags
        one_each = count == "auto" and "gpu_ids" not in asked and "LOCAL_WORLD_SIZE" in os.environ
        gpus = _share_of_host(gpus[: cluster.local_count] if one_each else gpus, cluster, len(inventory.visible))
    elif cluster and "gpu_ids" not in asked:
        gpus = _share_of_host(gpus, cluster, len(inventory.visible))
    replicas = len(gpus) * (workers if cluster else 1)
    name = " + ".join(sorted({gpu.name for gpu in gpus}))
    devices = Devices(kind="gpu", name=name, uuids=[gpu.uuid for gpu in gpus], replicas=replicas, workers=workers)
    return Placement(devices, inventory, gpus, cluster, notices, offered=offered)


def _share_of_host(gpus: list[Gpu], cluster: Cluster, visible: int) -> list[Gpu]:
    """Return this task's equal share of the GPUs that it sees in common with others.

    When the tasks meet, a GPU that two took is refused, and one that none took is warned of.
    """
    tasks = tasks_sharing_gpus(cluster, visible, os.environ)
    each = len(gpus) // tasks
    return gpus[cluster.local_index % tasks * each :][:each] or gpus
