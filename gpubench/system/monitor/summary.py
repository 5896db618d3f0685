"""Summarise the samples that fall in a run's timed intervals, and warn of throttling and a busy host."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpubench.machine_info import Gpu, GpuUsage, Sample
from gpubench.result import Notice

Weighted = list[tuple[Any, float]]  # samples, each with its timed seconds

MIN_GPU_SECONDS = 2.0  # the driver averages utilisation and power over up to a second
INSIDE = 0.9  # a sample counts as fully timed from this share up, since blocks have small gaps between them
COVERED = 0.9  # a GPU metric is null unless it was read for this share of the time
# Other load is reported only above both: less is normal background work and rounding in the kernel's counters.
BUSY_CORES, BUSY_SHARE = 0.3, 0.1
SLOWDOWN_SHARE = 0.1  # warn only above this share: the flag also appears briefly whenever the clocks change

QUOTA_FIX = "Raise the quota, or pin cores instead (a cpuset)."
TOO_SHORT = f"under {MIN_GPU_SECONDS:g} seconds of samples lie wholly within timed stretches"
_GPU_MEANS = ("utilization_percent", "power_watts", "sm_clock_mhz", "memory_clock_mhz")
_GPU_PEAKS = ("memory_bytes", "temperature_celsius")


class TimedIntervals:
    """The union of a run's timed intervals."""

    def __init__(self, stretches: Iterable[tuple[float, float]]) -> None:
        self.seconds = 0.0
        self._edges, self._timed = [0.0], [0.0]  # each start and end, and the timed seconds before it
        for start, end in sorted(stretches):
            if end > (start := max(start, self._edges[-1])):
                self._edges += [start, end]
                self._timed += [self.seconds, self.seconds + (end - start)]
                self.seconds = self._timed[-1]

    def weigh(self, samples: Sequence[Sample]) -> Weighted:
        """Return each sample that overlaps the intervals, with the seconds of overlap."""
        bounds = np.reshape([(sample.time - sample.seconds, sample.time) for sample in samples], (-1, 2))
        pairs = zip(samples, np.diff(np.interp(bounds, self._edges, self._timed)).ravel().tolist(), strict=True)
        return [(sample, seconds) for sample, seconds in pairs if seconds > 1e-6]


def _inside(samples: Weighted) -> Weighted:
    return [(sample, seconds) for sample, seconds in samples if seconds >= INSIDE * sample.seconds]


def _seconds(samples: Weighted) -> float:
    return sum(seconds for _, seconds in samples)


def _having(samples: Weighted, metric: str) -> Weighted:
    return [(value, seconds) for s, seconds in samples if (value := getattr(s, metric)) is not None]


def _mean(values: Weighted) -> float | None:
    return sum(value * seconds for value, seconds in values) / _seconds(values) if values else None


def _covered(samples: Weighted, metric: str) -> Weighted:
    values = _having(samples, metric)
    return values if _seconds(values) >= COVERED * _seconds(samples) else []


def _of_gpu(samples: Weighted, gpu: Gpu) -> Weighted:
    return [(part, seconds) for sample, seconds in samples for part in sample.gpus if part.uuid == gpu.uuid]


def _prefer_inside(samples: Weighted) -> Weighted:
    """Return the fully timed samples, or all of them if those make up less than half of the time."""
    inside = _inside(samples)
    return inside if _seconds(inside) >= _seconds(samples) / 2 else samples


def host_mean(spots: Weighted, metric: str) -> float | None:
    return _mean(_having(_prefer_inside(spots), metric))


def gpu_usage(gpu: Gpu, spots: Weighted, spans: Weighted, seconds: float, why: Mapping[str, str]) -> GpuUsage:
    """Summarise one GPU over `seconds` of timed work. `why` has the reason for each metric that could not be read."""
    inside, levels = _of_gpu(_inside(spots), gpu), _of_gpu(_prefer_inside(spans), gpu)
    if _seconds(inside) < MIN_GPU_SECONDS or _seconds(spans) < COVERED * seconds:
        inside = []
    values: dict[str, Any] = {metric: _mean(_covered(inside, metric)) for metric in _GPU_MEANS}
    # The energy counter misses nothing between readings. Cards before Volta lack it.
    values["power_watts"] = _mean(_covered(inside, "mean_power_watts")) or values["power_watts"]
    values["energy_joules"] = values["power_watts"] * seconds if values["power_watts"] else None
    for metric in _GPU_PEAKS:
        values[f"peak_{metric}"] = max((value for value, _ in _covered(levels, metric)), default=None)
    missing = [name for name, value in values.items() if value is None]
    missing += [] if _covered(levels, "throttle_reasons") else ["throttle_reasons"]
    unavailable = {name: why.get(name.removeprefix("peak_")) or why.get("driver") or TOO_SHORT for name in missing}
    reasons = sorted({reason for listed, _ in _having(levels, "throttle_reasons") for reason in listed})
    return GpuUsage(uuid=gpu.uuid, name=gpu.name, throttle_reasons=reasons, unavailable=unavailable, **values)


def examples_per_joule(gpus: Sequence[GpuUsage], examples: int | None) -> float | None:
    """Return examples per joule, or None unless every GPU's energy is known: a partial sum would inflate it."""
    joules = [gpu.energy_joules for gpu in gpus if gpu.energy_joules]
    return examples / sum(joules) if examples and joules and len(joules) == len(gpus) else None


def label(gpu: Gpu) -> str:
    return f"{gpu.name} ({gpu.uuid[:12]})"


def throttle_notices(gpu: Gpu, usage: GpuUsage, spots: Weighted) -> list[Notice]:
    """Return a warning if heat or the power supply slowed the GPU. Reaching the power cap is normal."""
    seen = _having(_of_gpu(spots, gpu), "throttle_reasons")

    def share(reasons: set[str]) -> float:
        return _mean([(not reasons.isdisjoint(listed), seconds) for listed, seconds in seen]) or 0.0

    if thermal := {reason for reason in usage.throttle_reasons if reason.endswith("-thermal")}:
        peak = f", at up to {usage.peak_temperature_celsius:.0f} C" if usage.peak_temperature_celsius else ""
        when = f"during about {max(share(thermal), 0.01):.0%} of the timed work{peak}"
        return [Notice("thermal-throttling", f"{label(gpu)} slowed itself for heat {when}. Check its cooling.")]
    if "power-brake" in usage.throttle_reasons or share({"hardware-slowdown"}) > SLOWDOWN_SHARE:
        message = f"The hardware cut the clocks of {label(gpu)}. Check its power supply and cooling."
        return [Notice("hardware-slowdown", message)]
    return []


def host_notices(other_cpu_percent: float | None, cores: int, quota: float | None) -> list[Notice]:
    notices = []
    others = (other_cpu_percent or 0) / 100
    if others > max(BUSY_CORES, BUSY_SHARE * cores):
        message = f"Other work took {others:.1f} of the {cores} cores during the timed stretches"
        notices.append(Notice("busy-host", f"{message}, so the rate may be low. Rerun on a quiet machine."))
    if seen := quota_problem(cores, quota):
        notices.append(Notice("cpu-quota", f"{seen} {QUOTA_FIX}"))
    return notices


def quota_problem(cores: int, quota: float | None) -> str | None:
    """Return a sentence about a cgroup quota that allows fewer cores than are visible, or None."""
    if quota is None or quota >= cores:
        return None
    return f"A cgroup quota allows {quota:g} of the {cores} cores, so the run may stall in bursts."
