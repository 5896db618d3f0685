"""The charts of a hardware report."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from gpubench.hardware_report import FAILING, HardwareReport
from gpubench.report import style
from gpubench.report.html.figure import BLUE, GREY, HALF, RED, WIDE, Chart, chart, from_zero, label, line_chart
from gpubench.report.sections.hardware import figure_name, share_of_measured, speed_ups
from gpubench.report.sections.hosts import pairs_of_hosts

_TRENDS = {
    "tflops": ("Throughput", "TFLOP/s"),
    "temperature_celsius": ("Temperature", "°C"),
    "power_watts": ("Power", "W"),
}


def hardware_charts(report: HardwareReport) -> Iterator[Chart | None]:
    if pairs_of_hosts(report):
        caption = "Each square is a pair's best bus GB/s. A slow host shows as a dark row; white pairs were not tried."
        yield chart("All-reduce between pairs of hosts", partial(_pair_map, report), caption, (HALF[0], 4.4))
    if any(figure.rated for device in report.devices for figure in device.tests):
        caption = "One bar for each device, red where it failed. A healthy card reaches the dark mark."
        yield chart("Share of the rated figures", partial(_shares, report), caption, WIDE)
    if report.all_reduce and len(report.hosts) < 2:
        yield chart("All-reduce over all devices", partial(_all_reduce, report), inches=WIDE)
    if report.burn_in:
        trends = {str(at): device.trend for at, device in enumerate(report.burn_in.devices)}
        for field, (title, unit) in _TRENDS.items():
            lines = {at: [(moment.seconds, getattr(moment, field)) for moment in trend] for at, trend in trends.items()}
            yield line_chart(f"{title} during the burn-in", lines, "seconds", unit)
    shares = {run.model: share_of_measured(run, report.devices[0]) or 0 for run in report.training if run.replicas == 1}
    if any(shares.values()):
        yield chart("Training's share of the measured matmul throughput", partial(_bars, shares, 1, "{x:.0%}"))
    if gains := {run.model: gain for run, gain in speed_ups(report.training)}:
        caption = "The dashed line is perfect scaling."
        yield chart("Speed-up on all devices", partial(_bars, gains, len(report.devices), "{x:g}x"), caption)


def _shares(report: HardwareReport, axes: Axes) -> None:
    rated = [(at, each, each.rated) for at, device in enumerate(report.devices) for each in device.tests if each.rated]
    names = list(dict.fromkeys(figure_name(figure) for _, figure, _ in rated))
    width = 0.8 / len(report.devices)
    for at, figure, rating in rated:
        x = names.index(figure_name(figure)) - 0.4 + (at + 0.5) * width
        axes.bar(x, figure.value / rating, width * 0.85, color=RED if figure.verdict in FAILING else BLUE)
        if figure.expected_low and figure.pinned is not False:
            axes.hlines(figure.expected_low / rating, x - width / 2, x + width / 2, color="#0f172a")
    axes.set_xticks(range(len(names)), names)
    axes.set_ylim(0, max(1.0, axes.dataLim.ymax * 1.05))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", visible=False)


def _all_reduce(report: HardwareReport, axes: Axes) -> None:
    whole = [summed for summed in report.all_reduce if len(summed.devices) == len(report.devices)]
    axes.plot([summed.bytes for summed in whole], [summed.bus_gb_per_second for summed in whole], "o-", color=BLUE)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: style.size(value)))
    axes.set_xlabel("message")
    from_zero(axes, "bus GB/s")


def _pair_map(report: HardwareReport, axes: Axes) -> None:
    rates = np.full((len(report.hosts),) * 2, np.nan)
    for pair in pairs_of_hosts(report):
        for square in (tuple(pair.hosts), tuple(pair.hosts[::-1])):
            rates[square] = np.fmax(rates[square], pair.bus_gb_per_second)
    axes.figure.colorbar(axes.imshow(rates, vmin=0, interpolation="none"), label="bus GB/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="host", ylabel="host")
    axes.grid(visible=False)


def _bars(by_model: dict[str, float], perfect: float, tick: str, axes: Axes) -> None:
    axes.barh([label(model) for model in by_model], list(by_model.values()), 0.5, color=BLUE)
    axes.axvline(perfect, color=GREY, linestyle="--")
    axes.xaxis.set_major_formatter(tick)
    axes.invert_yaxis()
