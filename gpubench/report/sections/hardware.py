"""Lay out a hardware report, from its hosts and devices to its training runs, and a comparison of two reports."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpubench.analysis.hardware.changes import HardwareComparison
from gpubench.analysis.history.series import grouped
from gpubench.engine_specs import ENGINES
from gpubench.hardware_report import (
    COPIES,
    FAILING,
    BurnIn,
    Cause,
    DeviceReport,
    Figure,
    HardwareReport,
    TrainingRun,
)
from gpubench.report import style
from gpubench.report.sections.hosts import all_reduce_section, disk_section, host_name, hosts_section
from gpubench.report.style import Alert, Headline, ReportPart, Section, number, percent

_TESTS = {
    "matmul": "Matmul",
    "memory": "Memory bandwidth",
    "host_to_device": "To device",
    "device_to_host": "To host",
}
_MEANINGS = {
    "ok": "every device delivers what it should",
    "slow": "something delivers less than it should",
    "faulty": "a result was wrong, or the driver or the disk reports a fault that puts results at risk",
    "unknown": "nothing failed, but a device, the disk or the network has no rating, is in other use, or is missing",
}


def hardware_part(report: HardwareReport) -> ReportPart:
    verdict = "could not be judged" if report.verdict == "unknown" else report.verdict
    tested = f"{len(report.hosts)} hosts" if len(report.hosts) > 1 else report.machine.host or "this machine"
    sections = [
        hosts_section(report),
        all_reduce_section(report, between_hosts=True),
        _devices(report),
        *_figures(report),
        all_reduce_section(report, between_hosts=False),
        *([disk_section(report.disk)] if report.disk else []),
        *([_burn_in(report.burn_in)] if report.burn_in else []),
        _training(report),
        _scaling(report),
    ]
    return ReportPart(
        title=f"Hardware test of {tested}: {verdict}",
        subtitle=_subtitle(report),
        problems=list(problems(report)),
        headlines=list(_headlines(report)),
        sections=[section for section in sections if section.rows],
        subject=report,
    )


def figure_name(figure: Figure) -> str:
    detail = figure.precision or ("(unpinned)" if figure.pinned is False else "")
    return f"{_TESTS[figure.test]} {detail}".strip()


def meaning(report: HardwareReport) -> str:
    """Return the verdict in plain words."""
    is_cut_short = report.verdict == "unknown" and report.status != "ok"
    return "the tests did not run to their end" if is_cut_short else _MEANINGS[report.verdict]


def _subtitle(report: HardwareReport) -> str:
    title = ENGINES[report.engine].title if report.engine in ENGINES else report.engine
    engine = f"{title} {report.machine.versions.get(report.engine, '')}".strip()
    driver = report.machine.driver and f"driver {report.machine.driver}"
    return " · ".join(filter(None, [engine, driver, f"{report.started_at[:16].replace('T', ' ')} UTC", report.id]))


def _causes(report: HardwareReport) -> Iterator[tuple[str, str, Sequence[Cause]]]:
    """Yield each thing that was judged, with its verdict and causes. Devices that share a cause are named together."""
    found = [(at, device.verdict, cause) for at, device in enumerate(report.devices) for cause in device.causes]
    for (verdict, cause), alike in grouped(found, lambda hit: hit[1:]).items():
        places = [at for at, _, _ in alike]
        where = f" at {bus_id}" if (bus_id := report.devices[places[0]].bus_id) else ""
        who = f"Devices {', '.join(map(str, places))}" if places[1:] else f"Device {places[0]}{where}"
        if len(report.hosts) > 1:
            who += f" of {', '.join(dict.fromkeys(host_name(report, report.devices[at].host) for at in places))}"
        yield who, verdict, [cause]
    for place, host in enumerate(report.hosts if len(report.hosts) > 1 else ()):
        causes = [*host.causes, *(host.disk.causes if host.disk and place else ())]  # the first's disk is the report's
        yield f"Host {place}, {host_name(report, place)}", host.verdict, causes
    yield "The cluster" if len(report.hosts) > 1 else "The machine", report.verdict, report.causes
    if report.disk:
        yield f"Disk at {report.disk.path}", report.disk.verdict, report.disk.causes


def problems(report: HardwareReport) -> Iterator[Alert]:
    """Yield the causes, those of failures first, and whatever else a reader must not miss."""
    for who, verdict, causes in sorted(_causes(report), key=lambda judged: judged[1] not in FAILING):
        for cause in causes:
            yield Alert("error" if verdict in FAILING else "warning", f"{who} ({verdict}): {cause.seen} {cause.fix}")
    if report.error:
        yield Alert("error", f"Error: {report.error.message}")
    for run in report.training:
        if run.error:
            yield Alert("error", f"Error: {run.model} on {style.counted(run.replicas, 'device')}: {run.error}")
    if report.status == "interrupted":
        yield Alert("warning", "Interrupted: this is what had been measured by then.")
    if report.status == "running":
        yield Alert("error", "The burn-in has not ended. If it is not running, it was killed or the host went down.")
    yield from (Alert("warning", f"Warning: {notice.message}") for notice in report.warnings)


def _headlines(report: HardwareReport) -> Iterator[Headline]:
    yield Headline("Verdict", report.verdict, meaning(report))
    figures = [figure for device in report.devices for figure in device.tests]
    products = [figure for figure in figures if figure.test == "matmul"]
    fastest = max(products, key=lambda figure: figure.value).precision if products else None
    for test, precision in (("matmul", fastest), ("memory", None)):
        if alike := [figure for figure in figures if (figure.test, figure.precision) == (test, precision)]:
            least = min(alike, key=lambda figure: figure.value)
            detail = f"the slowest of {len(alike)} devices" if alike[1:] else ""
            yield Headline(figure_name(least), style.measure(least.value, least.unit), detail)
    if burn_in := report.burn_in:
        detail = f"of {burn_in.checked_results:,} checked in {style.duration(burn_in.seconds)}"
        yield Headline("Wrong results", style.count(burn_in.wrong_results), detail)


def _devices(report: HardwareReport) -> Section:
    on_cards, rows, notes = bool(report.devices[0].uuid), [], []
    for at, device in enumerate(report.devices):
        state = device.state
        card = {
            "Card": device.name,
            "PCIe": f"{state.pcie_generation or '?'} x{state.pcie_width}" if state.pcie_width else style.MISSING,
            "Power limit": style.whole(state.power_limit_watts, " W"),
            "Hottest": style.whole(state.peak_temperature_celsius, " °C"),
        }
        rows.append({"#": str(at), **(card if on_cards else {"CPU": device.name}), "Verdict": device.verdict})
        notes += [f"{at}: {device.uuid} {device.bus_id or ''}".strip()] if device.uuid else []
    return style.table("Devices", rows, notes)


def _figures(report: HardwareReport) -> Iterator[Section]:
    """Yield a table for each kind of card, with a row for each device, and one of the figures that failed."""
    tested = [(at, device) for at, device in enumerate(report.devices) if device.tests]
    for name, devices in grouped(tested, lambda pair: pair[1].name).items():
        yield _grid(name, dict(devices))
    rows = [
        {
            "#": str(at),
            "Test": figure_name(figure),
            "Measured": style.measure(figure.value, figure.unit),
            "Healthy minimum": number(figure.expected_low),
            "% of same model": percent(figure.of_siblings, digits=0),
            "Verdict": figure.verdict,
        }
        for at, device in tested
        for figure in device.tests
        if figure.verdict in FAILING
    ]
    yield style.table("What failed", rows)


def _grid(name: str, devices: dict[int, DeviceReport]) -> Section:
    columns = {(figure.test, figure.precision): figure for device in devices.values() for figure in device.tests}
    rows = []
    for at, device in devices.items():
        cells = {(figure.test, figure.precision): _marked(figure) for figure in device.tests}
        rows.append([f"Device {at}", *(cells.get(key, style.MISSING) for key in columns)])
    if any(figure.rated for figure in columns.values()):
        rows.append(["Healthy minimum", *(number(figure.expected_low) for figure in columns.values())])
        rows.append(["Rated", *(number(figure.rated) for figure in columns.values())])
    notes = ["Matrix products in TFLOP/s; memory bandwidth and copies in GB/s."]
    if any(figure.of_siblings and not figure.rated for figure in columns.values()):
        notes.append("An unrated figure can be slow beside cards of the same model, but never ok: all may be slow.")
    if any(figure.pinned is False for figure in columns.values() if figure.test in COPIES):
        notes.append("These copies are unpinned and may fall short on a healthy link; --engine torch pins them.")
    names = _TESTS | {"memory": "Memory GB/s"}  # the full name is too wide for a column
    return Section(name, rows, ["", *(figure.precision or names[figure.test] for figure in columns.values())], notes)


def _marked(figure: Figure) -> str:
    return ("! " if figure.verdict in FAILING else "") + number(figure.value)


def _burn_in(burn_in: BurnIn) -> Section:
    rows, notes = [], []
    for at, burnt in enumerate(burn_in.devices):
        heat = [moment.temperature_celsius for moment in burnt.trend if moment.temperature_celsius is not None]
        watts = [moment.power_watts for moment in burnt.trend if moment.power_watts is not None]
        rates = number(burnt.first_tflops), number(burnt.last_tflops)
        peaks = style.whole(max(heat, default=None), " °C"), style.whole(max(watts, default=None), " W")
        rows.append((str(at), *rates, *peaks, f"{burnt.wrong_results:,} of {burnt.checked_results:,}", burnt.verdict))
        if reasons := [reason for reason in burnt.last_throttle_reasons if reason != "power-cap"]:  # usual at full load
            notes.append(f"Device {at} ended throttled: {', '.join(reasons)}.")
    if burn_in.memory_share is not None:
        notes.append(f"It wrote and checked {percent(burn_in.memory_share)} of the free memory.")
    headers = ("#", "First TFLOP/s", "Last", "Hottest", "Peak power", "Wrong", "Verdict")
    return Section(f"Burn-in, {style.duration(burn_in.seconds)}", rows, headers, notes)


def share_of_measured(run: TrainingRun, device: DeviceReport) -> float | None:
    """Return a run's model FLOP/s for each device, over the matrix rate that `device` reached in the same precision."""
    rate = next((figure.value for figure in device.tests if figure.precision == run.precision), None)
    return run.flops_per_second / run.replicas / 1e12 / rate if run.flops_per_second and rate else None


def _rate(run: TrainingRun) -> str:
    unit = "tokens/s" if run.tokens_per_second else "examples/s"
    return style.measure(run.tokens_per_second or run.examples_per_second, unit)


def _training(report: HardwareReport) -> Section:
    rows = [
        {
            "Model": f"{run.model} {run.precision}",
            "Batch": f"{run.replicas} x {run.batch_per_replica}",
            "Throughput": _rate(run),
            "TFLOP/s": number(run.flops_per_second and run.flops_per_second / 1e12),
            "% of measured": percent(share_of_measured(run, report.devices[0]), digits=0),
            "% of rated": percent(run.mfu, digits=0),
        }
        for run in report.training
    ]
    notes = ["A batch is devices x examples. The shares are of measured matmul throughput and of the rated peak (MFU)."]
    if (spec := ENGINES.get(report.engine)) and spec.compile_setting == "compile":  # it is off unless asked for
        notes.append(f"{spec.title} ran without --compile, which may reach more. A Llama is sharded over the devices.")
    for run in report.training:
        if run.replicas > 1 and run.tokens_per_second:
            notes.append(f"{run.model}: {number(run.tokens_per_second / run.replicas)} tokens/s for each device.")
    return style.table("Training", rows, notes=notes)


def speed_ups(runs: Sequence[TrainingRun]) -> Iterator[tuple[TrainingRun, float]]:
    """Yield each run on several devices with its rate over that of the same model on one."""
    alone = {run.model: run.examples_per_second for run in runs if run.replicas == 1}
    for run in runs:
        if run.replicas > 1 and run.examples_per_second and (base := alone.get(run.model)):
            yield run, run.examples_per_second / base


def _scaling(report: HardwareReport) -> Section:
    rows = [
        (run.model, str(run.replicas), _rate(run), f"{gain:.2f}x", percent(gain / run.replicas, digits=0))
        for run, gain in speed_ups(report.training)
    ]
    notes = [] if report.devices[0].uuid else ["Replicas that share one CPU show overhead, not scaling."]
    return Section("Scaling", rows, ("Model", "Devices", "Throughput", "Speed-up", "Efficiency"), notes=notes)


def _side(name: str, report: HardwareReport) -> Section:
    models = Counter(device.name for device in report.devices)
    facts = {
        "Host": report.machine.host,
        "Devices": ", ".join(f"{count} x {model}" for model, count in models.items()),
        "Disk": report.disk and f"{report.disk.path} ({report.disk.verdict})",
        "Verdict": report.verdict,
    }
    return style.pairs(name, facts, [_subtitle(report)])


def comparison_part(a: HardwareReport, b: HardwareReport, compared: HardwareComparison) -> ReportPart:
    rows = [
        (item.where, item.figure, item.unit, number(item.a), number(item.b), percent(item.change, signed=True))
        for item in compared.figures
    ]
    figures = Section("Figures", rows, ("Where", "Figure", "Unit", "A", "B", "Change"))
    failures = [Alert("error", f"Fails: {failure}") for failure in compared.failures]
    return ReportPart(
        title="Hardware, B against A",
        subtitle="Each figure is one measurement, with no interval.",
        problems=[*failures, *(Alert(item.severity, f"B: {item.text}") for item in problems(b))],
        sections=[_side("A", a), _side("B", b), figures],
    )
