"""Set the figures of two hardware reports side by side."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from gpubench.analysis.hardware.healthy import SIBLING_LOW
from gpubench.hardware_report import FAILING, HardwareReport, Verdict

_Key = tuple[str, str, str]  # where, what, unit
CLEAR_DROP = 1 - SIBLING_LOW  # a card differs less from itself than healthy cards do from one another
CPU_DROP = 0.5  # a CPU's figures follow whatever else its host is doing


class Change(Struct, frozen=True):
    where: str
    figure: str
    unit: str
    a: float | None
    b: float | None
    change: float | None  # B over A, less one


class HardwareComparison(Struct, frozen=True, kw_only=True):
    format: int = 1
    kind: Literal["hardware"] = "hardware"
    a: str
    b: str
    a_verdict: str
    b_verdict: str
    threshold: float
    figures: list[Change]
    failures: list[str]


def compare_reports(a: HardwareReport, b: HardwareReport, threshold: float, *, strict: bool) -> HardwareComparison:
    """Pair the devices by UUID, and those that only one report has by their order. Devices have A's numbers."""
    places = _places_in(a, b)
    before, after = _figures(a, list(range(len(a.devices)))), _figures(b, places)
    figures, failures = [], [*_worse_verdicts(a, b, places), *_gone(a, b, places)]
    if strict and (lost := before.keys() - after.keys()):
        failures.append(f"B lacks {len(lost)} of A's figures.")
    # Each figure is one measurement with no interval, so only --strict fails a drop within the healthy range.
    least = threshold if all(device.uuid for device in b.devices) else max(threshold, CPU_DROP)
    for key in before | after:
        (old, _), (new, verdict) = (side.get(key, (None, "unknown")) for side in (before, after))
        change = new / old - 1 if old and new is not None else None
        figures.append(Change(*key, old, new, change))
        drop = -(change or 0)
        is_slower = a.verdict in FAILING and drop > max(threshold, CLEAR_DROP) and verdict == "slow"
        if is_slower or (strict and drop > least):
            failures.append(f"{key[1]} on {key[0]} fell by {drop:.1%}.")
    return HardwareComparison(
        a=a.id,
        b=b.id,
        a_verdict=a.verdict,
        b_verdict=b.verdict,
        threshold=threshold,
        figures=figures,
        failures=failures,
    )


def _worse_verdicts(a: HardwareReport, b: HardwareReport, places: list[int]) -> Iterator[str]:
    """Yield the machine, and each device, if it has begun to fail."""
    verdicts = {"The machine": (a.verdict, b.verdict)}
    for place, device in zip(places, b.devices, strict=True):
        if place < len(a.devices):
            verdicts[f"Device {place}"] = a.devices[place].verdict, device.verdict
    for what, (old, new) in verdicts.items():
        if new in FAILING and old not in (new, "faulty"):
            yield f"{what} is {new} in B, and was {old} in A."


def _gone(a: HardwareReport, b: HardwareReport, places: list[int]) -> Iterator[str]:
    """Yield the cards that the same machine no longer lists, and that no other has replaced."""
    machines = [host.machine for host in b.hosts] or [b.machine]
    listed = {gpu.uuid for machine in machines for gpu in machine.gpus} | {device.uuid for device in b.devices}
    kept = {device.host for device in a.devices if device.uuid and device.uuid in listed}
    for at, device in enumerate(a.devices):
        is_same_host = device.host in kept or a.machine_of(device).host in {machine.host for machine in machines}
        is_replaced = at in places and b.devices[places.index(at)].uuid
        if device.uuid and is_same_host and device.uuid not in listed and not is_replaced:
            yield f"Device {at} is gone: {', '.join(filter(None, [device.name, device.uuid, device.bus_id]))}."


def _places_in(a: HardwareReport, b: HardwareReport) -> list[int]:
    known = {device.uuid: at for at, device in enumerate(a.devices) if device.uuid}
    taken = {known[device.uuid] for device in b.devices if device.uuid in known}
    free = (at for at in range(len(a.devices) + len(b.devices)) if at not in taken)
    return [known[device.uuid] if device.uuid in known else next(free) for device in b.devices]


def _figures(report: HardwareReport, places: list[int]) -> dict[_Key, tuple[float, Verdict]]:
    found: dict[_Key, tuple[float, Verdict]] = {}
    for at, device in enumerate(report.devices):
        where = f"device {places[at]}"
        for figure in device.tests:
            detail = figure.precision or ("unpinned" if figure.pinned is False else "")
            found[where, f"{figure.test} {detail}".strip(), figure.unit] = figure.value, figure.verdict
        if report.burn_in and (rate := report.burn_in.devices[at].last_tflops):
            found[where, "burn-in", "TFLOP/s"] = rate, report.burn_in.devices[at].verdict
    for summed in report.all_reduce:
        where = "devices " + ",".join(map(str, sorted(places[at] for at in summed.devices)))
        found[where, f"all-reduce of {summed.bytes:,} bytes", "GB/s"] = summed.bus_gb_per_second, summed.verdict
    for name, unit, rate, needed in report.disk.figures if report.disk else ():
        if rate is not None:
            found["disk", name, unit] = rate, "slow" if needed and rate < needed else "unknown"
    for run in report.training:
        if run.examples_per_second:
            name = f"{run.model} {run.precision}, batch {run.batch_per_replica}"
            where = f"{run.replicas} device{'s' if run.replicas > 1 else ''}"
            found[where, name, "examples/s"] = run.examples_per_second, "unknown"
    return found
