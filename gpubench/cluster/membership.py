"""Find a cluster's host processes, and which of them this is, from TF_CONFIG or torchrun's or Slurm's variables."""

import hashlib
import itertools
import json
import os
import re
import socket
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import psutil

from gpubench.cluster.interfaces import HOST, host_and_port, is_loopback, joined
from gpubench.errors import UsageError
from gpubench.makers import VISIBILITY_VARIABLES

Source = Literal["TF_CONFIG", "torchrun", "Slurm", "--local-workers"]  # what described the cluster

MAX_PROCESSES = 65536
TORCHRUN_VARIABLES = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
# Below Linux's ephemeral range, so that no outgoing connection is using them, and below torchrun's 29400 and 29500.
_PORTS = range(15000, 29000)
_SPAN = r"([0-9]{1,18})(?:-([0-9]{1,18}))?"  # in a Slurm host list: 7, or 01-04
_ADDRESS = re.compile(rf"({HOST}|\[[0-9A-Fa-f:.]{{2,45}}\]):([0-9]{{1,5}})")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Endpoint:
    """Where a host process listens."""

    host: str  # an IP address
    interface: str | None = None
    confined: bool = True  # to that interface

    @property
    def only_on(self) -> str | None:
        return self.interface if self.confined else None


@dataclass(frozen=True)
class Cluster:
    addresses: tuple[str, ...]  # host:port, the chief first. torchrun gives only the chief's host
    index: int
    local_index: int = 0  # this process's place among the `local_count` on its host
    local_count: int = 1
    source: Source = "TF_CONFIG"
    endpoint: Endpoint = Endpoint("127.0.0.1")  # this process's, once `ports.locate` has found it
    found: tuple[str, ...] = ()  # `addresses` with each host process's IP address, once they have met

    @property
    def key(self) -> str:
        """An id that is the same for all host processes of one cluster."""
        return hashlib.sha256(" ".join(self.addresses).lower().encode()).hexdigest()[:16]

    def tf_config(self) -> str:
        task = {"type": "worker", "index": self.index}
        return json.dumps({"cluster": {"worker": list(self.found or self.addresses)}, "task": task})

    def name(self, index: int) -> str:
        """Return a host process's name for use in messages."""
        known = [each[index] for each in (self.addresses, self.found) if each and not each[index].startswith(":")]
        return f"worker {index} ({known[0]})" if known else f"worker {index}"


def from_environment(env: Mapping[str, str]) -> Cluster | None:
    """Return the cluster that a launcher describes. None for a single process.

    torchrun comes before Slurm because under `srun torchrun` the step's tasks are the torchruns.
    """
    cluster = _from_tf_config(env) or _from_torchrun(env) or _from_slurm(env)
    return cluster if cluster and len(cluster.addresses) > 1 else None


def local_cluster(workers: int) -> list[Cluster]:
    """Return a Cluster for each of `workers` processes on this host, on loopback ports that are free now."""
    with ExitStack() as held:  # all at once, or the system could give out one port twice
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)]
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    return [_cluster_for(addresses, index, "--local-workers") for index in range(workers)]


def _cluster_for(addresses: Sequence[str], index: int, source: Source) -> Cluster:
    hosts = ["localhost" if is_loopback(host) else host for host, _ in map(host_and_port, addresses)]
    mine = hosts[index]
    return Cluster(tuple(addresses), index, hosts[:index].count(mine), hosts.count(mine), source)


class _TfConfigTask(msgspec.Struct):
    type: str = ""
    index: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _TfConfig(msgspec.Struct):
    """These types keep values out of msgspec's errors, which would quote a wrong Literal or an unknown field."""

    cluster: dict[str, list[str] | None] | None = None
    task: _TfConfigTask | None = None
    worker: object = None  # a job that was written outside "cluster"
    chief: object = None


def _bad_tf_config(problem: str) -> UsageError:
    # Never quote the value: platforms also put job arguments and credentials in it.
    return UsageError(f"TF_CONFIG {problem}. Unset it to run on one host, or write it like {_EXAMPLE}")


def _from_tf_config(env: Mapping[str, str]) -> Cluster | None:
    text = env.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = msgspec.json.decode(text, type=_TfConfig, strict=False)  # TensorFlow takes "1" for 1
    except msgspec.ValidationError as error:
        raise _bad_tf_config(f"has the wrong form ({error})") from None
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise _bad_tf_config("is not JSON") from None
    if config == _TfConfig():
        return None
    jobs = {job: tasks for job, tasks in (config.cluster or {}).items() if tasks}
    if not jobs or jobs.keys() - {"chief", "worker"} or len(jobs.get("chief", [])) > 1:
        raise _bad_tf_config('needs a "cluster" of at most one "chief" and any "worker" tasks, and no other job')
    addresses = jobs.get("chief", []) + jobs.get("worker", [])
    for place, address in enumerate(addresses):
        if not _ADDRESS.fullmatch(address) or not 0 < host_and_port(address)[1] < 65536:
            raise _bad_tf_config(f"does not give worker {place} as host:port, with a port from 1 to 65535")
    if len(set(map(host_and_port, addresses))) < len(addresses):
        raise _bad_tf_config("lists one address twice, and each task needs its own port")
    task = config.task or _TfConfigTask()
    if len(addresses) == 1 and task == _TfConfigTask():
        return _cluster_for(addresses, 0, "TF_CONFIG")
    peers = jobs.get(task.type, [])
    index = 0 if task.index is None and len(peers) == 1 else task.index
    if index is None or index >= len(peers):
        raise _bad_tf_config('needs a "task" with the "type" and the "index" of one of its tasks')
    return _cluster_for(addresses, addresses.index(peers[index]), "TF_CONFIG")


def _from_torchrun(env: Mapping[str, str]) -> Cluster | None:
    if not env.get("RANK") or not env.get("WORLD_SIZE"):
        return None
    world_size = _whole_number(env, "WORLD_SIZE", MAX_PROCESSES + 1)
    rank = _whole_number(env, "RANK", world_size)
    chief, local_index, local_count = env.get("MASTER_ADDR", "").strip("[]"), 0, 1
    if env.get("LOCAL_WORLD_SIZE"):
        local_count = _whole_number(env, "LOCAL_WORLD_SIZE", world_size + 1)
        local_index = _whole_number(env, "LOCAL_RANK", local_count)
    elif is_loopback(chief):
        local_index, local_count = rank, world_size
    if local_count == world_size:
        hosts = ["127.0.0.1"] * world_size
    elif re.fullmatch(rf"{HOST}|[0-9A-Fa-f:.]{{2,45}}", chief):
        hosts = [chief] + [""] * (world_size - 1)
    else:
        raise _bad_variable("MASTER_ADDR must be the name or address of rank 0's host")
    # torchrun's own store holds MASTER_PORT. Each rank gets its own port, as two nodes may be one host.
    port = _first_port(env, world_size, env.get("MASTER_PORT", ""))
    addresses = tuple(joined(host, port + index) for index, host in enumerate(hosts))
    return Cluster(addresses, rank, local_index, local_count, "torchrun")


def _bad_variable(problem: str) -> UsageError:
    return UsageError(f"{problem}. Start the command with torchrun or srun, or unset their variables to run alone.")


def _whole_number(env: Mapping[str, str], name: str, below: int) -> int:
    text = env.get(name, "").strip()
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) >= below:
        raise _bad_variable(f"{name} must be a whole number below {below}")
    return int(text)


def in_slurm_shell(env: Mapping[str, str]) -> bool:
    """Return whether this command was typed into the shell of an `srun --pty` step of several tasks.

    Only task 0 has that terminal, so the others never run the command. A step that is started from such a
    shell inherits SLURM_PTY_PORT, but its tasks have no terminal.
    """
    several = env.get("SLURM_STEP_NUM_TASKS", "1") not in ("", "1")
    if not (several and env.get("SLURM_PTY_PORT") and env.get("SLURM_PROCID") == "0"):
        return False
    try:
        task = psutil.Process(int(env.get("SLURM_TASK_PID", "")))
        return task.pid != os.getpid() and task.terminal() is not None
    except (ValueError, psutil.Error):
        return True


def tasks_sharing_gpus(cluster: Cluster, visible: int, env: Mapping[str, str]) -> int:
    """Return how many of this host's processes see the same `visible` GPUs as this one, itself included.

    Slurm says how many GPUs the host's tasks have in all: a task that sees fewer has been bound to its part.
    """
    if cluster.source == "torchrun":  # it gives all its processes one CUDA_VISIBLE_DEVICES
        return cluster.local_count
    if cluster.source != "Slurm":
        return 1 if env.keys() & set(VISIBILITY_VARIABLES) else cluster.local_count

    def count(name: str, pattern: str = r"^(?:[^:,]+:)?([0-9]{1,4})$") -> int:  # 4, or a100:4
        match = re.search(pattern, env.get(name, ""))
        return int(match[1]) if match else 0

    per_task = max(
        count("SLURM_GPUS_PER_TASK"),
        count("SLURM_TRES_PER_TASK", r"gpu(?::[^:=,]+)?[:=]([0-9]{1,4})(?:,|$)"),
        count("SLURM_GPU_BIND", r"per_task:([0-9]{1,4})"),
        count("SLURM_TRES_BIND", r"gpu:(?:verbose,)?per_task:([0-9]{1,4})"),
    )
    on_host = max(count("SLURM_GPUS_ON_NODE"), count("SLURM_GPUS_PER_NODE"))
    return max(1, cluster.local_count * visible // max(visible, on_host, per_task * cluster.local_count))


def _from_slurm(env: Mapping[str, str]) -> Cluster | None:
    # A batch script has SLURM_PROCID too, but is one process until it calls srun.
    if not env.get("SLURM_PROCID") or not env.get("SLURM_STEP_NUM_TASKS") or in_slurm_shell(env):
        return None
    tasks = _whole_number(env, "SLURM_STEP_NUM_TASKS", MAX_PROCESSES + 1)
    if tasks == 1:
        return None
    hosts = expand_hosts(env.get("SLURM_STEP_NODELIST", ""))
    counts = _tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if len(counts) != len(hosts) or sum(counts) != tasks:
        raise _bad_variable(
            f"Slurm's step has {tasks} tasks on {len(hosts)} hosts, but SLURM_STEP_TASKS_PER_NODE "
            f"gives {sum(counts)} on {len(counts)}"
        )
    port = _first_port(env, max(counts), f"{env.get('SLURM_JOB_ID', '')}.{env.get('SLURM_STEP_ID', '')}")
    addresses = [f"{host}:{port + i}" for host, count in zip(hosts, counts, strict=True) for i in range(count)]
    if env.get("SLURM_NODEID") and env.get("SLURM_LOCALID"):
        # With --distribution=cyclic, ranks are not grouped by host, so prefer the node id and the local id.
        node = _whole_number(env, "SLURM_NODEID", len(hosts))
        index = sum(counts[:node]) + _whole_number(env, "SLURM_LOCALID", counts[node])
    else:
        index = _whole_number(env, "SLURM_PROCID", tasks)
    return _cluster_for(addresses, index, "Slurm")


def _first_port(env: Mapping[str, str], per_host: int, job: str) -> int:
    if chosen := env.get("GPUBENCH_PORT", "").strip():
        if not re.fullmatch(r"[0-9]{1,5}", chosen) or not 0 < int(chosen) <= 65536 - per_host:
            raise UsageError(
                f"GPUBENCH_PORT must be a number from 1 to {65536 - per_host}: the first of the "
                f"{per_host} ports that the processes use. Unset it to have them chosen."
            )
        return int(chosen)
    # Hashed, because jobs that share a host often have neighbouring ids.
    return _PORTS[zlib.crc32(os.fsencode(job)) % len(_PORTS)]


def _tasks_per_node(text: str) -> list[int]:
    """Expand Slurm's task counts: `2(x3),1` gives 2, 2, 2, 1."""
    parts = re.findall(r"([0-9]{1,4})(?:\(x([0-9]{1,5})\))?", text)
    counts = (int(count) for count, hosts in parts for _ in range(int(hosts or 1)))
    return list(itertools.islice(counts, MAX_PROCESSES + 1))


def expand_hosts(text: str) -> list[str]:
    """Return the names in a Slurm host list such as `n[9-10],rack[1-2]gpu[01,03]-ib`, in order."""
    names = (name for entry in re.split(r",(?![^\[\]]*\])", text.strip()) for name in _expanded(entry))
    hosts = list(itertools.islice(names, MAX_PROCESSES + 1))
    if len(hosts) > MAX_PROCESSES or not all(re.fullmatch(HOST, host) for host in hosts):
        raise _bad_variable(f"SLURM_STEP_NODELIST is not a list of up to {MAX_PROCESSES:,} hosts such as node[01-04]")
    if len(set(hosts)) < len(hosts):
        raise _bad_variable("SLURM_STEP_NODELIST names a host twice")
    return hosts


def _expanded(entry: str) -> Iterator[str]:
    """Yield the names that one entry stands for. A bracket that is not a list of rising ranges stays as it is."""
    bracket = re.search(rf"\[{_SPAN}(,{_SPAN})*\]", entry)
    spans = [(first, last or first) for first, last in re.findall(_SPAN, bracket[0])] if bracket else []
    if not bracket or any(int(first) > int(last) for first, last in spans):
        yield entry
        return
    for first, last in spans:
        for number in range(int(first), int(last) + 1):
            yield from _expanded(entry.replace(bracket[0], str(number).zfill(len(first)), 1))
