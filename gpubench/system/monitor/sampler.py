"""Sample the workers, the host and the GPUs during a run, from a thread of the parent process."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpubench.machine_info import Gpu, GpuSample, Resources, Sample
from gpubench.result import Notice
from gpubench.storage.atomic import append_lines
from gpubench.system import cgroups
from gpubench.system.machine import allowed_cores
from gpubench.system.monitor import summary as usage
from gpubench.system.monitor.readings import Poller, Workers, guarded, host_load

S = TypeVar("S", Sample, GpuSample)

CAPACITY = 2048  # even, as samples merge in pairs
_PEAKS = ("rss_bytes", "heap_bytes", "memory_bytes", "temperature_celsius")
_LATEST = ("format", "time", "seconds", "gpus", "uuid", "energy_joules")
_SHORTEST_SECONDS = 0.1  # the kernel counts CPU time in ticks of 10 ms
_CPU_SHARE = 0.015  # of one core; sampling slows down to stay within this, as it must with many GPUs
_CPU_METRICS = ("cpu_percent", "host_cpu_percent", "other_cpu_percent")


class Sampler(Poller):
    """A context manager that samples while it is open. Make it before the workers start, to detect busy GPUs."""

    def __init__(self, path: Path, gpus: Sequence[Gpu], *, interval: float = 0.5) -> None:
        super().__init__(gpus)
        self._path, self._interval = path, interval
        self._workers, self._buffer = Workers(), SampleBuffer()
        self._reasons: dict[str, str] = {}
        self._cpu_percent: float | None = None
        self._last = (time.monotonic(), time.process_time())

    def watch(self, pid: int) -> None:
        """Count this process and its descendants as workers."""
        self._workers.add(pid)
        self.note_peaks()

    def note_peaks(self) -> None:
        """Read the workers' memory now. The kernel forgets a peak when its process ends."""
        guarded(self._reasons, "peak_rss_bytes", self._workers.memory_bytes)

    def _poll(self) -> None:
        began = time.monotonic()
        self._read()  # only sets the counters that rates start from
        stopped, cost = False, 0.0
        while not stopped:
            stopped = self._stop.wait(max(self._interval, cost / _CPU_SHARE))
            spent = time.thread_time()
            if stopped and time.monotonic() - self._last[0] < min(self._interval, _SHORTEST_SECONDS):
                self.note_peaks()
            else:
                self._save(self._buffer.add(self._read()))
            cost = time.thread_time() - spent
        self._save(self._buffer.unfinished())
        if (seconds := time.monotonic() - began) >= self._interval:
            self._cpu_percent = 100 * time.thread_time() / seconds

    def _read(self) -> Sample:
        now, before, self._last = time.time(), self._last, (time.monotonic(), time.process_time())
        seconds, own = self._last[0] - before[0], self._last[1] - before[1]
        load = guarded(self._reasons, "host_cpu_percent", host_load)
        used = guarded(self._reasons, "cpu_percent", self._workers.cpu_seconds)
        rss, heap = guarded(self._reasons, "peak_rss_bytes", self._workers.memory_bytes) or (None, None)
        others = None if load is None or used is None else max(0.0, load[1] - 100 * (used + own) / seconds)
        return Sample(
            time=now,
            seconds=seconds,
            cpu_percent=None if used is None else round(100 * used / seconds, 1),
            host_cpu_percent=None if load is None else round(load[0], 1),
            other_cpu_percent=None if others is None else round(others, 1),
            rss_bytes=rss,
            heap_bytes=heap,
            gpus=[reader.read() for reader in self._readers],
        )

    def _save(self, sample: Sample | None) -> None:
        if sample is not None:
            guarded(self._reasons, "file", lambda: append_lines(self._path, msgspec.json.encode(sample) + b"\n"))

    def keep_only(self, gpus: Sequence[Gpu]) -> None:
        """Leave the other GPUs out of the summary, for a script whose choice is known only once it has run."""
        self._readers = [reader for reader in self._readers if reader.gpu.uuid in {gpu.uuid for gpu in gpus}]

    def summary(self, stretches: Sequence[tuple[float, float]], examples: int | None) -> tuple[Resources, list[Notice]]:
        """Return the resources used and any warnings. Call it after sampling has stopped.

        `stretches` are the timed intervals in Unix seconds, and `examples` is how many this host processed in them.
        """
        timed = usage.TimedIntervals(stretches)
        spots, spans = timed.weigh(self._buffer.spots), timed.weigh(self._buffer.spans)
        gpus = [usage.gpu_usage(r.gpu, spots, spans, timed.seconds, r.reasons) for r in self._readers]
        values: dict[str, Any] = {
            "peak_rss_bytes": self._workers.peak_rss_bytes,
            "peak_heap_bytes": self._workers.peak_heap_bytes,
            **{metric: usage.host_mean(spots, metric) for metric in _CPU_METRICS},
            "examples_per_joule": usage.examples_per_joule(gpus, examples),
            "sampler_cpu_percent": self._cpu_percent,
        }
        why = {"examples_per_joule": "it needs timed examples, and every device's energy"} | self._reasons
        unavailable = {name: why.get(name, "no sample has it") for name, value in values.items() if value is None}
        notices = []
        for reader, used in zip(self._readers, gpus, strict=True):
            if reader.other_use:
                message = f"{usage.label(reader.gpu)} was already in use before the run: {reader.other_use}."
                notices.append(Notice("gpu-in-use", f"{message} Free it, or use --gpu-ids."))
            notices += usage.throttle_notices(reader.gpu, used, spots)
        notices += usage.host_notices(values["other_cpu_percent"], len(allowed_cores()), cgroups.cpu_quota())
        if "file" in self._reasons:
            message = f"{self._path.name} is incomplete ({self._reasons['file']}). The summary is whole."
            notices.append(Notice("monitor-unsaved", message))
        return Resources(gpus=gpus, unavailable=unavailable, **values), notices


class SampleBuffer:
    """A bounded list of samples. When it fills, neighbours merge in pairs and later samples cover twice as long.

    `spans` are the merged samples. They cover the whole run, so peaks come from them. A long span mixes training with
    pauses, so means come from `spots`, the last single reading of each span.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.spans: list[Sample] = []
        self.spots: list[Sample] = []
        self._capacity = capacity
        self._readings_per_span = 1
        self._readings_in_last = 0  # 0 when the last span is complete

    def add(self, reading: Sample) -> Sample | None:
        """Add a reading. Return the span that it completes, if any."""
        if self._readings_in_last:
            self.spans[-1], self.spots[-1] = merge(self.spans[-1], reading), reading
        else:
            if len(self.spans) == self._capacity:
                self.spans = list(map(merge, self.spans[::2], self.spans[1::2]))
                self.spots = self.spots[1::2]
                self._readings_per_span *= 2
            self.spans.append(reading)
            self.spots.append(reading)
        self._readings_in_last = (self._readings_in_last + 1) % self._readings_per_span
        return None if self._readings_in_last else self.spans[-1]

    def unfinished(self) -> Sample | None:
        return self.spans[-1] if self._readings_in_last else None


def merge(first: Sample, second: Sample) -> Sample:
    """Merge two adjacent samples: rates are averaged, levels take the maximum, and throttle reasons are combined."""
    seconds = first.seconds + second.seconds
    share = second.seconds / seconds if seconds else 0.5
    gpus = [_merged(a, b, share) for a, b in zip(first.gpus, second.gpus, strict=True)]
    return replace(_merged(first, second, share), seconds=seconds, gpus=gpus)


def _merged(first: S, second: S, share: float) -> S:
    values: dict[str, Any] = {}
    for name in first.__struct_fields__:
        a: Any = getattr(first, name)
        b: Any = getattr(second, name)
        if name in _LATEST or a is None:
            continue
        if b is None:
            values[name] = a
        elif isinstance(a, list):
            values[name] = sorted({*a, *b})
        else:
            values[name] = max(a, b) if name in _PEAKS else a + (b - a) * share
    return replace(second, **values)
