"""Start a job's workers, pass on their events, and make sure that none outlives the job."""

import itertools
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from msgspec import structs

from gpubench.cluster import ports
from gpubench.cluster.interfaces import loopback_interface
from gpubench.cluster.membership import Cluster, local_cluster
from gpubench.cluster.peers import Peers
from gpubench.cluster.private_network import private_network
from gpubench.engine_specs import ENGINES
from gpubench.execution.launch.process import State, Worker, suspects
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.launch.signals import Caught, suspending_too
from gpubench.protocol import AnyEvent, Failed, Finished, Job, Phase, ProcessJob, Recorded, Warned
from gpubench.result import Failure, Notice
from gpubench.storage.scrubbing import scrub
from gpubench.system.monitor.sampler import Sampler

OnEvent = Callable[[AnyEvent], None]

_POLL_SECONDS = 0.2
_LONGEST_POLL_SECONDS = 1.0  # a longer poll means that this process was suspended; the excess is not counted
_CHECKPOINT_GRACE_SECONDS = 10.0  # time allowed for saving a checkpoint after a timeout
_CAUSE_SECONDS = 2.0  # wait this long for the root cause: a peer's death is often reported after its effects
# After a hang, wait this long for another host to report a likelier cause.
_OTHER_HOSTS_SECONDS = {State.FROZEN: 0.0, State.STUCK: 5.0, State.WAITING: 10.0}
_OPEN_PORTS = Notice("open-ports", "With --open-ports, anyone who can reach this host can use the cluster's ports.")


@dataclass(frozen=True)
class Ending:
    """How a job's workers ended. With the defaults, they finished normally."""

    failure: Failure | None = None
    interrupted: bool = False
    abrupt: bool = False  # the workers were killed instead of stopping at the end of a block
    log_tail: str = ""


def supervise(
    job: ProcessJob,
    caught: Caught,
    on_event: OnEvent,
    *,
    peers: Peers | None = None,
    sampler: Sampler | None = None,
    started: float | None = None,
) -> Ending:
    """Run a job's workers to their end, and return how they ended.

    `on_event` gets the first local worker's events. --timeout counts from `started`, a `time.monotonic()` value.
    """
    with ExitStack() as stack:
        workers = _start(job, peers.cluster if peers else None, stack, on_event)

        def signal_workers(number: int) -> None:
            for worker in workers:
                worker.signal_group(number)

        stack.enter_context(suspending_too(signal_workers))
        for worker in workers:
            if sampler:
                sampler.watch(worker.process.pid)
        deadline = (started or time.monotonic()) + (job.config.timeout or float("inf"))
        ending = _Supervisor(job, workers, caught, on_event, peers, deadline).wait()
        if sampler:
            sampler.note_peaks()
        return replace(ending, log_tail=workers[0].log_tail())


def _start(job: ProcessJob, cluster: Cluster | None, stack: ExitStack, on_event: OnEvent) -> list[Worker]:
    """Start this host's workers, with an equal share of the GPUs each. `stack` kills them when it closes."""
    count, uuids = 1 if cluster else job.devices.workers, job.devices.uuids
    members: Sequence[Cluster | None] = local_cluster(count) if count > 1 else [cluster]
    scratch = stack.enter_context(scratch_folder(keep_after=()))
    job = structs.replace(job, scratch_dir=str(scratch), interface=cluster.endpoint.only_on if cluster else None)
    processes, exposed = 1, bool(cluster and not cluster.endpoint.confined)
    prefix: Sequence[str] | None = ()
    if ENGINES[job.config.engine].process_per_replica:
        processes = job.devices.replicas // job.devices.workers
        # The replicas' processes meet at the chief's address, or on one host in a private file.
        rendezvous = f"tcp://{cluster.found[0]}" if cluster else f"file://{scratch}/rendezvous"
        job = structs.replace(job, rendezvous=rendezvous if job.devices.replicas > 1 else None)
    elif count > 1:
        prefix = stack.enter_context(private_network())
        exposed = prefix is None and job.config.open_ports
        if prefix is None and not exposed:
            ports.require_binding(loopback_interface())
            job = structs.replace(job, interface=loopback_interface())
    if exposed:
        on_event(Warned(notice=_OPEN_PORTS))
    workers, gpus_each = [], len(uuids) // count
    for (number, member), process in itertools.product(enumerate(members), range(processes)):
        worker_job = structs.replace(job, worker_index=(member.index if member else 0) * processes + process)
        workers.append(Worker(worker_job, uuids[number * gpus_each :][:gpus_each], member, prefix or ()))
        stack.callback(workers[-1].end)
    return workers


@dataclass
class _Supervisor:
    """Polls the workers until they finish, fail, hang, time out or are interrupted."""

    _job: ProcessJob
    _workers: list[Worker]
    _caught: Caught
    _on_event: OnEvent
    _peers: Peers | None
    _deadline: float  # of --timeout

    def __post_init__(self) -> None:
        self._running = {worker.events: worker for worker in self._workers}
        # Only --timeout uses the wall clock. The other limits use this clock, which stops while suspended.
        self._awake_seconds, self._polled_at = 0.0, time.monotonic()
        self._last_event_at = dict.fromkeys(self._workers, 0.0)
        self._phase = dict.fromkeys(self._workers, Phase(name="Starting"))
        self._failures: list[Failure] = []
        self._give_up_at = float("inf")
        self._training = self._stop_requested = self._interrupted = False

    def wait(self) -> Ending:
        while self._awake_seconds < self._give_up_at and (self._running or (self._failures and self._peers)):
            ready = select.select(list(self._running), [], [], _POLL_SECONDS)[0]
            before, self._polled_at = self._polled_at, time.monotonic()
            self._awake_seconds += min(self._polled_at - before, _LONGEST_POLL_SECONDS)
            for descriptor in ready:
                self._read_events(self._running[descriptor])
            if self._caught.count and self._running and not self._failures:
                # Kill at once on a second signal, or if no training loop has a checkpoint to save.
                if self._caught.count > 1 or not self._training:
                    return Ending(interrupted=True, abrupt=True)
                self._ask_to_stop()
            self._check_peers_and_timeouts()
        # Prefer a specific failure: a hang or a "worker-error" is often only the effect of another worker's failure.
        causes = sorted(self._failures, key=lambda failure: {"hang": 1, "worker-error": 2}.get(failure.kind, 0))
        return Ending(failure=causes[0]) if causes else Ending(interrupted=self._interrupted)

    def _read_events(self, worker: Worker) -> None:
        events = worker.read()
        if events is None:
            del self._running[worker.events]
            self._fail(worker.cause_of_death())
        for event in events or []:
            self._last_event_at[worker] = self._awake_seconds
            self._phase[worker] = event if isinstance(event, Phase) else Phase(name="working")
            self._training |= isinstance(event, Recorded)
            if worker is self._workers[0] and not isinstance(event, Failed):
                self._on_event(event)
            if isinstance(event, Finished | Failed):
                del self._running[worker.events]
            if isinstance(event, Finished):
                self._interrupted |= event.interrupted
            elif isinstance(event, Failed) and event.kind == "worker-error":
                message = f"{worker.name} failed: {event.message}"
                self._fail(Failure.with_log(event.kind, message, worker.log), _CAUSE_SECONDS)
            elif isinstance(event, Failed):
                self._fail(Failure(event.kind, event.message, event.cause))

    def _fail(self, failure: Failure, wait_seconds: float = 0) -> None:
        """Record a failure, and stop waiting for the workers after at most `wait_seconds`."""
        # Scrubbed here, since it goes on to other hosts, which do not know this one's secrets.
        self._failures.append(structs.replace(failure, message=scrub(failure.message)))
        self._give_up_at = min(self._give_up_at, self._awake_seconds + wait_seconds)

    def _ask_to_stop(self) -> None:
        if not self._stop_requested:
            self._stop_requested = True
            self._on_event(Phase(name="Stopping after this block"))
            for worker in self._running.values():
                worker.process.send_signal(signal.SIGTERM)

    def _check_peers_and_timeouts(self) -> None:
        config = self._job.config
        if self._peers and (self._running or self._failures) and (failure := self._peers.failure()):
            self._fail(failure)
        if self._failures:
            return
        if time.monotonic() > self._deadline and self._running:
            saves = self._training and isinstance(self._job, Job) and self._job.config.mode == "train"
            message = f"The run passed its --timeout of {config.timeout:g} s."
            self._fail(Failure("timeout", message), _CHECKPOINT_GRACE_SECONDS if saves else 0)
            self._ask_to_stop()
        for worker in self._running.values():
            phase = self._phase[worker]
            # A phase with its own limit waits for all workers, so time it from the last one to reach it.
            since = max(self._last_event_at.values()) if phase.limit_seconds else self._last_event_at[worker]
            if self._awake_seconds - since > (limit := phase.limit_seconds or config.hang_timeout):
                return self._fail_as_hung(limit, "--peer-timeout" if phase.limit_seconds else "--hang-timeout")

    def _fail_as_hung(self, limit: float, flag: str) -> None:
        """Name the worker that holds the others up, or all that may be the one."""
        state, workers = suspects(list(self._running.values()))
        names, phase = " or ".join(worker.name for worker in workers).capitalize(), self._phase[workers[0]].name.lower()
        message = f"{names} made no progress for {limit:g} s while {phase}, and was ended."
        if state is State.FROZEN:
            message += " Its process was frozen."
        elif state is State.WAITING and self._peers:
            message += " It may have been waiting for another host."
        if isinstance(self._job, Job):  # other jobs' limits have no flag
            message += f" The limit is {flag}."
        failure = Failure.with_log("hang", message, workers[0].log)
        self._fail(failure, _OTHER_HOSTS_SECONDS[state] if self._peers else 0)
