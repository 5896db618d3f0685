"""Take one reading of the workers, the host and the GPUs. A metric that fails is None, and its reason is kept."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Self, TypeVar

import psutil

from gpubench.machine_info import Gpu, GpuSample
from gpubench.system import cgroups
from gpubench.system.driver import Card, optional
from gpubench.system.gpus import open_card
from gpubench.system.machine import allowed_cores

T = TypeVar("T")

IN_USE_BYTES = 2**30  # above what the driver and a desktop keep for themselves
IN_USE_PERCENT = 20
# Finding the workers' children reads all of /proc, and weighing a fork all its pages. Each gets this share of one core.
_SCAN_SHARE = 0.003
_STOP_SECONDS = 5.0  # a call into a failing driver may never return


def guarded(reasons: dict[str, str], metric: str, read: Callable[[], T]) -> T | None:
    """Return `read()`. If it raises, store the reason under `metric` and return None."""
    try:
        return read()
    except Exception as error:  # a monitoring error must never fail the run
        reasons.setdefault(metric, str(error) or type(error).__name__)
        return None


class Workers:
    """The watched processes and their descendants. Safe to call from two threads."""

    def __init__(self) -> None:
        self.peak_rss_bytes: int | None = None
        self.peak_heap_bytes: int | None = None
        self._roots: list[psutil.Process] = []
        self._cpu_seconds: dict[psutil.Process, float] = {}
        self._forks: dict[psutil.Process, int] = {}  # with the bytes that each shares with no other process
        self._next_scan = self._next_weighing = 0.0
        self._last_call = time.time()
        self._lock = threading.Lock()

    def add(self, pid: int) -> None:
        with self._lock, suppress(psutil.Error):
            process = psutil.Process(pid)
            if process not in self._roots:
                self._cpu_seconds[process] = sum(process.cpu_times()[:2])
                self._roots.append(process)

    def cpu_seconds(self) -> float | None:
        """Return the CPU seconds used since the last call. None if there is no worker, or one has just exited."""
        with self._lock:
            self._find_children()
            used, complete, self._last_call = 0.0, bool(self._roots), time.time()
            for process, before in list(self._cpu_seconds.items()):
                try:
                    self._cpu_seconds[process] = sum(process.cpu_times()[:2])
                    used += self._cpu_seconds[process] - before
                except psutil.NoSuchProcess:
                    del self._cpu_seconds[process]
                    self._forks.pop(process, None)
                    if process in self._roots:
                        self._roots.remove(process)
                        complete = False
            return used if complete else None

    def _find_children(self) -> None:
        if not self._roots or time.monotonic() < self._next_scan:
            return
        began = time.thread_time()
        for root in self._roots:
            with suppress(psutil.Error):
                for child in root.children(recursive=True):
                    # Count all the CPU time of a new child. Start times are accurate to a second.
                    is_new = child.create_time() > self._last_call - 1
                    self._cpu_seconds.setdefault(child, 0.0 if is_new else sum(child.cpu_times()[:2]))
                    if (parent := child.parent()) and child.cmdline() == parent.cmdline():
                        self._forks.setdefault(child, 0)
                    else:  # a fork may since have started another program
                        self._forks.pop(child, None)
        self._next_scan = time.monotonic() + (time.thread_time() - began) / _SCAN_SHARE

    def _weigh_forks(self) -> None:
        if not self._forks or time.monotonic() < self._next_weighing:
            return
        began = time.thread_time()
        for fork in self._forks:
            with suppress(psutil.Error):
                self._forks[fork] = fork.memory_full_info().uss
        self._next_weighing = time.monotonic() + (time.thread_time() - began) / _SCAN_SHARE

    def memory_bytes(self) -> tuple[int | None, int | None]:
        """Return the current resident and heap bytes, and update the peaks.

        A fork, such as a DataLoader's worker, shows all its parent's pages as resident. Only its private ones count.
        """
        with self._lock:
            self._weigh_forks()
            sizes = [size for process in self._cpu_seconds if process not in self._forks and (size := _memory(process))]
            sizes += [(own, own, own) for own in self._forks.values()]
            if not sizes:
                return None, None
            rss, peak, heap = (sum(column) for column in zip(*sizes, strict=True))
            self.peak_rss_bytes = max(self.peak_rss_bytes or 0, peak, rss)
            self.peak_heap_bytes = max(self.peak_heap_bytes or 0, heap) or None
            return rss, heap or None


def _memory(process: psutil.Process) -> tuple[int, int, int] | None:
    """Return the resident bytes, their peak, and the heap bytes (0 if the system does not report them)."""
    status = cgroups.read_text(cgroups.PROC / str(process.pid) / "status")
    sizes = {name: int(kb) * 1024 for name, kb in re.findall(r"(VmRSS|VmHWM|RssAnon):\s*(\d+)", status)}
    rss = sizes.get("VmRSS") or optional(lambda: process.memory_info().rss)
    return (rss, sizes.get("VmHWM", rss), sizes.get("RssAnon", 0)) if rss else None


def host_load() -> tuple[float, float] | None:
    """Return the mean busy percentage of all cores, and the sum of ours, since this thread's last call.

    Time stolen by other virtual machines counts as busy. None if the counters stand still, as in some sandboxes.
    """
    busy, allowed = psutil.cpu_percent(percpu=True), allowed_cores()
    # A container may list only its own cores, numbered afresh.
    ours = [busy[core] for core in allowed] if max(allowed) < len(busy) else busy
    return (sum(busy) / len(busy), sum(ours)) if any(busy) else None


class GpuReader:
    """Reads one GPU until `sessions` closes. Make it before the workers start, so that it sees only others' use."""

    def __init__(self, gpu: Gpu, sessions: ExitStack) -> None:
        self.gpu = gpu
        self.reasons: dict[str, str] = {}
        self.card = guarded(self.reasons, "driver", lambda: open_card(gpu.uuid, sessions)) or Card()
        self.other_use = self._signs_of_use()
        self._counter: tuple[float, float] | None = None  # monotonic seconds, joules

    def read(self) -> GpuSample:
        values = {metric: guarded(self.reasons, metric, read) for metric, read in self.card.meters().items()}
        return GpuSample(uuid=self.gpu.uuid, mean_power_watts=self._watts(values.get("energy_joules")), **values)

    def _signs_of_use(self) -> str | None:
        """Return evidence that a process is using this GPU, or None."""
        processes, meters = optional(self.card.process_ids), self.card.meters()
        signs = [f"process {pid}" for pid in (processes or [])[:5]]
        if (used := optional(lambda: meters["memory_bytes"]()) or 0) > IN_USE_BYTES:
            signs.append(f"{used / 2**30:.1f} GiB taken")
        # Utilisation lags and may still show the previous run, so use it only if processes cannot be listed.
        if processes is None and (busy := optional(meters["utilization_percent"]) or 0) >= IN_USE_PERCENT:
            signs.append(f"{busy}% busy")
        return ", ".join(signs) or None

    def _watts(self, joules: float | None) -> float | None:
        """Return the mean power since the last call, from the driver's energy counter."""
        now = time.monotonic()
        before, self._counter = self._counter, None if joules is None else (now, joules)
        if before is None or joules is None or joules < before[1]:  # the counter resets when the driver reloads
            return None
        return (joules - before[1]) / (now - before[0])


class Poller:
    """A context manager that opens GPUs, and runs `_poll` on a thread until it is left."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._sessions, self._stop = ExitStack(), threading.Event()
        self._readers = [GpuReader(gpu, self._sessions) for gpu in gpus]
        self._thread = threading.Thread(target=self._poll, name=type(self).__name__, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join(_STOP_SECONDS)
        if self._thread.is_alive():
            for reader in self._readers:
                reader.reasons.setdefault("driver", "the driver stopped answering")
        else:
            self._sessions.close()

    def _poll(self) -> None:
        raise NotImplementedError
