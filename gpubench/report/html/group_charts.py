"""Charts of many runs: a sweep's rates and scaling, machines side by side, and each series' nights."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import date2num

from gpubench.analysis.history.judgement import Judgement
from gpubench.analysis.history.trend import JudgedNight
from gpubench.analysis.machines import MachineComparison, WorkloadRow
from gpubench.analysis.rates import Estimate
from gpubench.analysis.sweep.scaling import Scaling
from gpubench.analysis.sweep.summary import SweepSummary
from gpubench.report import style
from gpubench.report.html import figure
from gpubench.report.html.figure import BLUE, GREEN, GREY, ORANGE, RED, WIDE, Chart, chart, label
from gpubench.report.sections.history import strand_label, verdict_word
from gpubench.report.sections.sweep import cell_rates

# These bound the file's size and the time to draw it, however long the history.
MOST_BARS = 60
MOST_SCALINGS = 8
MOST_TRENDS = 16
MOST_NIGHTS = 365
_Bars = dict[str, tuple[Estimate, str]]  # by machine: a bar's length, and the text beside it
_COLORS = (GREY, BLUE, ORANGE, GREEN, "#7c3aed", RED, "#0891b2", "#a16207")


def sweep_charts(summary: SweepSummary) -> list[Chart]:
    unit, rates = cell_rates(summary)
    scalings = map(_scaling, summary.scaling[:MOST_SCALINGS])
    cells = [(name, {"": (rate, style.number(rate.value))}) for name, rate in rates]
    return [_bars("Throughput", unit, cells, {"": BLUE}), *scalings] if rates else []


def _whiskers(estimates: Sequence[Estimate]) -> np.ndarray:
    ends = np.array([[each.low or each.value, each.high or each.value] for each in estimates]).T
    return np.abs(ends - [each.value for each in estimates])


def _scaling(scaling: Scaling) -> Chart:
    replicas = [point.row.replicas for point in scaling.points]
    speed_ups = [point.speed_up for point in scaling.points]

    def draw(axes: Axes) -> None:
        ideal = [count / replicas[0] for count in replicas]
        axes.plot(replicas, ideal, color=GREY, linestyle="--", linewidth=1, label="ideal")
        values = [speed_up.value for speed_up in speed_ups]
        axes.errorbar(replicas, values, _whiskers(speed_ups), color=BLUE, marker="o", label="measured")
        for point in scaling.points[1:]:
            text, at = style.percent(point.efficiency, digits=0), (point.row.replicas, point.speed_up.value)
            axes.annotate(text, at, xytext=(5, -13), textcoords="offset points")
        axes.set(xticks=replicas, xlabel="replicas on one CPU" if scaling.shared_cpu else "GPUs")
        axes.margins(x=0.1)
        figure.from_zero(axes, "speed-up")

    shared = " Replicas that share one CPU show overhead, not scaling." if scaling.shared_cpu else ""
    title = "Scaling against the ideal" + (scaling.label and f": {scaling.label}")
    return chart(title, draw, f"Percentages are efficiency.{shared}")


def machine_charts(machines: MachineComparison) -> Iterator[Chart]:
    """Chart each workload's speed against the first machine, and its cost, where two machines or more have them."""
    speeds, costs = [], []
    for row in machines.rows:
        ratios = {name: cell.ratio for name, cell in row.cells.items() if cell.ratio}
        if len(ratios) > 1:
            speeds.append((row.label, {name: (ratio, style.multiple(ratio.value)) for name, ratio in ratios.items()}))
        if len(bars := _cost_bars(row)) > 1:
            costs.append((f"{row.label} ({row.unit})", bars))
    colors = dict(zip(machines.names, itertools.cycle(_COLORS)))
    if speeds:
        yield _bars("Speed: longer is faster", f"ratio to {label(machines.names[0])}", speeds, colors)
    if costs:
        yield _bars("Cost of a million: shorter is cheaper", "cost relative to the most expensive", costs, colors)


def _cost_bars(row: WorkloadRow) -> _Bars:
    """Return bars scaled to the most expensive machine, because workloads' costs are orders of magnitude apart."""
    costs = {name: cell.cost_per_million for name, cell in row.cells.items() if cell.cost_per_million}
    highest = max(costs.values(), default=0)
    return {name: (Estimate(cost / highest, None, None, 1), style.money(cost)) for name, cost in costs.items()}


def _bars(title: str, axis: str, rows: Sequence[tuple[str, _Bars]], colors: Mapping[str, str]) -> Chart:
    """Draw a labelled group of bars for each row. The legend has the names in `colors` that are not empty."""
    names = [name for name in colors if any(name in bars for _, bars in rows)]
    groups, notes = style.first(rows, "rows", max(MOST_BARS // len(names), 1))
    height = 0.8 / len(names)

    def draw(axes: Axes) -> None:
        for order, name in enumerate(names):
            if placed := [(place, *bars[name]) for place, (_, bars) in enumerate(groups) if name in bars]:
                places, estimates, texts = zip(*placed, strict=True)
                at, values = np.array(places) - 0.4 + (order + 0.5) * height, [each.value for each in estimates]
                drawn = axes.barh(at, values, 0.9 * height, xerr=_whiskers(estimates), color=colors[name], alpha=0.8)
                drawn.set_label(name and f" {label(name)}")  # matplotlib hides "_name"
                axes.bar_label(drawn, texts, padding=5)
        axes.set_yticks(range(len(groups)), [textwrap.fill(label(text, 100), 50) for text, _ in groups])
        axes.set(ylim=(len(groups) - 0.5, -0.5), xlabel=axis)
        axes.margins(x=0.08)
        axes.xaxis.set_major_formatter(figure.THOUSANDS)
        axes.grid(False, axis="y")

    if any(estimate.low for _, bars in groups for estimate, _ in bars.values()):
        notes.append("Whiskers are 95% intervals.")
    return chart(title, draw, " ".join(notes), (WIDE[0], 1.1 + len(groups) * (0.15 + 0.22 * len(names))))


def trend_charts(series: Sequence[Judgement]) -> list[Chart]:
    """Chart the first MOST_TRENDS series that have a rate on two nights or more."""
    drawable = [row for row in series if sum(bool(point.night.rate) for point in row.points[-MOST_NIGHTS:]) > 1]
    cut = f" Only {MOST_TRENDS} of {len(drawable):,} series are drawn." if len(drawable) > MOST_TRENDS else ""
    return [_trend(row, cut) for row in drawable[:MOST_TRENDS]]


def _trend(judgement: Judgement, note: str) -> Chart:
    points, tokens = judgement.points[-MOST_NIGHTS:], judgement.series.newest_run.sequence_length
    days = date2num([point.night.time for point in points])
    rate = np.array([point.night.rate for point in points], dtype=float) * (tokens or 1)
    center, low, high, limit = (
        np.array([getattr(point.throughput, name, None) for point in points], dtype=float) * (tokens or 1)
        for name in ("baseline", "low", "high", "limit")
    )

    def draw(axes: Axes) -> None:
        if np.isfinite(center).any():
            axes.fill_between(days, low, high, color=GREEN, alpha=0.13, linewidth=0, label="noise band")
            axes.plot(days, center, color=GREEN, linewidth=1, label="baseline")
            axes.plot(days, limit, color=RED, linewidth=0.8, linestyle=":", label="alarm below")
        axes.plot(days, rate, color=BLUE, marker="o" if len(points) <= 90 else "", markersize=3, linewidth=1)
        _mark_nights(axes, days, rate, points)
        axes.xaxis_date()
        axes.margins(x=0.015, y=0.2)
        axes.set_ylabel("tokens/s" if tokens else "examples/s")
        axes.yaxis.set_major_formatter(figure.THOUSANDS)

    if len(judgement.points) > MOST_NIGHTS:
        note = f" The newest {MOST_NIGHTS} of {len(judgement.points):,} nights.{note}"
    caption = f"Series {judgement.series.id}; verdict: {verdict_word(judgement)}. The axis does not start at zero."
    return chart(strand_label(judgement), draw, caption + note, (WIDE[0], 2.6))


def _mark_nights(axes: Axes, days: np.ndarray, rates: np.ndarray, points: Sequence[JudgedNight]) -> None:
    kinds = (
        ("regression", ("slower",), "v", RED),
        ("quality or memory", ("worse", "more-memory"), "s", ORANGE),
    )
    for name, verdicts, marker, color in kinds:
        if hits := [i for i, point in enumerate(points) if point.verdict in verdicts and point.night.rate]:
            axes.plot(days[hits], rates[hits], marker, color=color, markersize=6.5, label=name)
    along = axes.get_xaxis_transform()  # a failed night may have no rate, so it is marked at the bottom
    if failed := [i for i, point in enumerate(points) if point.verdict == "failed"]:
        axes.plot(days[failed], [0.05] * len(failed), "X", color=RED, markersize=7, transform=along, label="failed")
    if restarts := [i for i, point in enumerate(points) if point.restarted]:
        axes.vlines(days[restarts], 0, 1, GREY, "dashed", label="new baseline", linewidth=1, transform=along)
