"""One worker process: start it, read its events, stop it, and explain why it died or fell silent."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum

import msgspec

from gpubench.cluster.interfaces import is_loopback, loopback_interface
from gpubench.cluster.membership import TORCHRUN_VARIABLES, Cluster
from gpubench.engine_specs import ENGINES
from gpubench.protocol import OUT_OF_MEMORY, AnyEvent, ProcessJob
from gpubench.result import Failure
from gpubench.storage.scrubbed_log import ScrubbedLog
from gpubench.system.cgroups import oom_kills
from gpubench.system.visibility import visible_only

COMMAND = (sys.executable, "-P", "-m", "gpubench.worker.serve")  # -P: keep the cwd off sys.path
# Left alone, glibc hands a step's freed tensors back to the kernel, and the next step faults every page in again.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_TOP_PAD_": str(2**26)}
_DECODER = msgspec.json.Decoder(AnyEvent)
_STACKS_SECONDS = 2.0  # for a worker to print them
_THREAD = re.compile(r"(?:Current t|T)hread 0x.*\n")  # as faulthandler heads each thread's stack
# The calls in which a replica waits for the others: a collective, a backward pass, a device or a whole graph.
_WAITING = re.compile(r"/torch/(distributed|autograd|nn/parallel|cuda)/|/tensorflow/python/")
_PYTHON_IN_GRAPH = "/tensorflow/python/ops/script_ops.py"  # a generator or a py_function, which the graph waits for


def environment(job: ProcessJob, uuids: Sequence[str], cluster: Cluster | None) -> dict[str, str]:
    """Return the environment variables for a worker on these GPUs."""
    env = ENGINES[job.config.engine].environment(visible_only(os.environ, uuids), job.config, uuids, cluster)
    # torchrun's variables describe host processes, not replicas. A library would use them to shard a second time.
    env = _with_interface({name: env[name] for name in env if not TORCHRUN_VARIABLES.fullmatch(name)}, cluster)
    if job.tuning.keep_memory:
        env = KEEP_MEMORY | env
    env["PYTHONUNBUFFERED"] = "1"  # a finished worker is killed, which would lose buffered output
    env["PYTHONUTF8"] = "1"  # cron sets no locale, and --summary prints non-ASCII text
    return env


def _with_interface(env: dict[str, str], cluster: Cluster | None) -> dict[str, str]:
    """Tell Gloo and NCCL where to listen. Across hosts the user may have chosen a faster network for them."""
    one_host = cluster is None or is_loopback(cluster.endpoint.host)
    interface = cluster.endpoint.interface if cluster and not one_host else loopback_interface()
    ours = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"} if interface else {}
    return env | {name: value for name, value in ours.items() if one_host or not env.get(name)}


class Worker:
    """A running worker. It reads its job from stdin, writes events to a pipe and prints to a log file."""

    def __init__(
        self, job: ProcessJob, uuids: Sequence[str], cluster: Cluster | None, prefix: Sequence[str] = ()
    ) -> None:
        self.name = f"Worker {job.worker_index}" if cluster or job.rendezvous else "The worker"
        self.log = job.log
        self._kills_before, self._unread = oom_kills(), b""
        self._output = ScrubbedLog(self.log)
        self.events, write_end = os.pipe()
        with self._output.pipe as log:
            self.process = subprocess.Popen(
                [*prefix, *COMMAND, str(write_end)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment(job, uuids, cluster),
                pass_fds=[write_end],
                start_new_session=True,  # so Ctrl-C reaches only the parent, which stops the workers in order
            )
        os.close(write_end)
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # it has already died, which the supervisor will report
            self.process.stdin.write(msgspec.json.encode(job) + b"\n")
            self.process.stdin.flush()

    def read(self) -> list[AnyEvent] | None:
        """Return the events that have arrived, or None once the pipe has closed."""
        data = os.read(self.events, 1 << 20)
        *lines, self._unread = (self._unread + data).split(b"\n")
        return list(map(_DECODER.decode, lines)) if data else None

    def signal_group(self, number: int) -> None:
        """Signal the worker and whatever it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def end(self) -> None:
        """Kill the worker and its children, and close its pipes."""
        self.signal_group(signal.SIGKILL)
        self.process.wait()
        self._output.close()
        os.close(self.events)
        if self.process.stdin:
            with suppress(BrokenPipeError):
                self.process.stdin.close()

    def log_bytes(self) -> int:
        self._output.catch_up()
        return self.log.stat().st_size if self.log.exists() else 0

    def log_tail(self, start: int | None = None) -> str:
        """Return the log from this byte on, or else its last lines."""
        last_lines = max(0, self.log_bytes() - 4000)
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(last_lines if start is None else start)
            return file.read().decode(errors="replace")
        return ""

    def cause_of_death(self) -> Failure:
        """Return the failure of a worker that closed its pipe without a final event."""
        try:
            code = self.process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return Failure.with_log("worker-died", f"{self.name} closed its pipe without finishing.", self.log)
        if code == -signal.SIGKILL and (oom_kills() or 0) > (self._kills_before or 0):
            return Failure("out-of-memory", f"{self.name} was killed because the host ran out of memory.")
        if code != -signal.SIGKILL and OUT_OF_MEMORY.search(self.log_tail()):
            return Failure("out-of-memory", f"{self.name} crashed when it ran out of memory.")
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return Failure.with_log("worker-died", f"{self.name} {how}.", self.log)


class State(IntEnum):
    """What a silent worker is doing. The lowest is the likeliest cause."""

    FROZEN = 0
    STUCK = 1
    WAITING = 2


def state_of(stacks: str) -> State:
    """Return a worker's state from what it printed when asked for its stacks."""
    threads = _THREAD.split(stacks)[1:]
    if not threads:
        return State.FROZEN
    innermost = threads[-1].partition("\n")[0]  # the main thread comes last
    return State.WAITING if _WAITING.search(innermost) and _PYTHON_IN_GRAPH not in stacks else State.STUCK


def suspects(workers: Sequence[Worker]) -> tuple[State, list[Worker]]:
    """Find which workers hold the others up: when one is stuck, all fall silent, as the rest wait for its gradients.

    Each prints its stacks to its log. Return the worst state that they show, and the workers that are in it.
    """
    starts = {worker: worker.log_bytes() for worker in workers}
    for worker in workers:
        worker.process.send_signal(signal.SIGURG)
    time.sleep(_STACKS_SECONDS)
    states = {worker: state_of(worker.log_tail(start)) for worker, start in starts.items()}
    worst = min(states.values())
    return worst, [worker for worker in workers if states[worker] == worst]
