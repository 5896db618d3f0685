"""Sections for a sweep: one row for each cell, then scaling, real against synthetic data, GPUs and what to use."""

from collections.abc import Sequence

from gpubench.analysis.rates import Estimate
from gpubench.analysis.sweep.cells import CARD, SweepRow, label_of, setup_of
from gpubench.analysis.sweep.scaling import Gap, Scaling
from gpubench.analysis.sweep.slow_gpus import JudgedGpu
from gpubench.analysis.sweep.summary import Recommendation, SweepSummary
from gpubench.report import style
from gpubench.report.sections.quality import main_score, main_score_notes
from gpubench.report.style import MISSING, Headline, Section, counted, duration, number, percent, size, span
from gpubench.result import Batch, Result

_HELD = {
    "per-replica": "The per-replica batch is held, so the global batch grows with the replicas.",
    "global": "The global batch is held, so each replica's share shrinks.",
    "neither": "Neither the per-replica nor the global batch is held.",
}


def sweep_sections(summary: SweepSummary) -> list[Section]:
    """Return the sections that have something to show. The recommendations come last."""
    repeats = max((len(row.runs) for row in summary.rows), default=0)
    cells = [_cell(row, repeats) for row in summary.rows]
    reasons = [(row.label, failure.message) for row in summary.rows for failure in dict.fromkeys(row.failures)]
    sections = [
        style.table(f"Sweep {summary.group}", cells, _legend(summary.rows, repeats)),
        *map(_scaling, summary.scaling),
        _gaps(summary.gaps),
        _cards(summary.cards),
        Section("Failures", reasons),
        Section("Notices", [(notice.code, notice.message) for notice in summary.notices]),
        *map(_recommendation, summary.recommendations),
    ]
    return [section for section in sections if section.rows]


def cell_rates(summary: SweepSummary) -> tuple[str, list[tuple[str, Estimate]]]:
    """Return a unit, and each measured cell's label and throughput: in tokens if every cell reads text."""
    measured = [(row, row.rate) for row in summary.rows if row.rate]
    if all(row.example.sequence_length for row, _ in measured):
        return "tokens/s", [(row.label, rate.times(row.example.sequence_length or 1)) for row, rate in measured]
    return "examples/s", [(row.label, rate) for row, rate in measured]


def _cell(row: SweepRow, repeats: int) -> dict[str, str | None]:
    remarks = [counted(len(row.runs), "run")] if 0 < len(row.runs) < repeats else []
    if row.failures:
        remarks.append(f"{len(row.failures)} failed: {', '.join(dict.fromkeys(each.kind for each in row.failures))}")
    elif not row.runs:
        remarks.append(row.status)
    mfu = row.mean_of(lambda run: run.throughput.mfu if run.throughput else None)
    return {
        "Cell": f"{row.label} ({'; '.join(remarks)})" if remarks else row.label,
        "Batch": _batch(row.example.batch),
        **style.rate_cells(row.rate.value if row.rate else None, row.example.sequence_length),
        "Noise": _noise(row.rate) if row.rate else "",
        "Ratio": "base" if row.is_baseline else _ratio(row.ratio) if row.rate else "",
        "MFU": None if mfu is None else percent(mfu),
        "Memory": size(row.peak_bytes) if row.rate else "",
        "Quality": main_score(row.example, row.quality),
    }


def _noise(rate: Estimate) -> str:
    """Format the interval as ± its upper side, which is the wider. Both ends would not fit beside the label."""
    if rate.high is None:
        return MISSING
    margin = rate.high / rate.value - 1
    return "±" + percent(margin, digits=int(margin < 0.1))


def _batch(batch: Batch | None) -> str:
    return MISSING if batch is None else f"{batch.per_replica}/{batch.global_}"


def _ratio(ratio: Estimate | None) -> str:
    if ratio is None:
        return MISSING
    may_be_noise = ratio.low is None or ratio.high is None or ratio.low <= 1 <= ratio.high
    return f"{'~' if may_be_noise else ''}{number(ratio.value)}x"


def _legend(rows: Sequence[SweepRow], repeats: int) -> list[str]:
    if not (runs := [row.example for row in rows if row.rate]):
        return []
    shared = [facts.pop() for facts in ({run.mode for run in runs}, set(map(setup_of, runs))) if len(facts) == 1]
    devices = dict.fromkeys(run.devices.name for run in runs if run.devices)
    return [
        "; ".join([*shared, *devices]) + ".",
        "Batch is per replica/global.",
        f"Noise is the 95% interval across {counted(repeats, 'repeat')}, each a fresh process.",
        "Ratios are to the base row above; ~ marks one that noise could explain.",
        "Memory is the peak: the host's on the CPU, else the engine's on the fullest GPU.",
        *main_score_notes(runs),
    ]


def _recommendation(advice: Recommendation) -> Section:
    title = f"Recommended for {advice.label}" if advice.label else "Recommended"
    values = {
        "Fastest": advice.best.label if advice.best else "none: no cell kept its quality",
        "Level, within the noise": "; ".join(row.label for row in advice.level),
        "Lost quality": "; ".join(row.label for row in advice.worse),
    }
    notes = ["It is the fastest cell whose quality is level with the best, and that passed its gates."]
    if advice.best and not advice.best.metric:
        notes = ["Quality was not measured, so this is by speed alone."]
    if advice.untested:
        notes.append(f"Without repeats, noise could explain its lead over {counted(len(advice.untested), 'cell')}.")
    return style.pairs(title, values, notes if advice.best else ())


def _scaling(scaling: Scaling) -> Section:
    rows = [
        {
            "Devices": label_of({scaling.axis: point.row.cell[scaling.axis]}),
            "Batch": _batch(point.row.example.batch),
            "Speed-up": "base" if point is scaling.points[0] else _ratio(point.speed_up),
            "Efficiency": percent(point.efficiency, digits=0),
            "Start-up": duration(point.row.mean_of(_startup_seconds)),
            "Training": duration(point.row.mean_of(lambda run: run.time.train_seconds)),
            "Wall clock": duration(point.row.mean_of(lambda run: run.time.wall_seconds)),
        }
        for point in scaling.points
    ]
    title = "Overhead of replicas on one CPU" if scaling.shared_cpu else "Scaling"
    notes = [_HELD[scaling.held], "Start-up includes the warm-up and any compiling."]
    return style.table(f"{title}: {scaling.label}" if scaling.label else title, rows, notes)


def _startup_seconds(run: Result) -> float | None:
    return run.time.startup_seconds and run.time.startup_seconds + (run.time.warmup_seconds or 0)


def _gaps(gaps: Sequence[Gap]) -> Section:
    rows = [
        {
            "Cell": label_of(gap.real.cell, ["mode"]) or "train",
            "Real": number(gap.real.rate.value if gap.real.rate else None),
            "Synthetic": number(gap.synthetic.rate.value if gap.synthetic.rate else None),
            "Gap": percent(1 - gap.ratio.value, digits=0),
            "95% interval": span(gap.ratio.high, gap.ratio.low, lambda ratio: percent(1 - ratio, digits=0)),
        }
        for gap in gaps
    ]
    note = "The gap is the share of the synthetic throughput that is lost. `gpubench diagnose` says why."
    return style.table("Real data against synthetic", rows, [note])


def _cards(cards: Sequence[JudgedGpu]) -> Section:
    """Return each card's state and its ratio to its siblings. Its throughput is in the table of cells."""
    rows = [
        {
            "Card": card.row.label,
            "Name": card.gpu.name,
            "PCIe": f"gen{card.gpu.pcie_generation or '?'} x{card.gpu.pcie_width}" if card.gpu.pcie_width else MISSING,
            "Limit": style.whole(card.gpu.power_limit_watts, " W"),
            "Hottest": style.whole(card.peak_temperature_celsius, "°C"),
            "Of median": percent(card.ratio),
            "": "SLOW" if card.slow else None,
        }
        for card in cards
    ]
    notes = {f"{card.row.cell[CARD]} is at bus id {card.gpu.bus_id or MISSING}.": None for card in cards}
    return style.table("Cards against the median for their model", rows, list(notes))


def sweep_headlines(summary: SweepSummary) -> list[Headline]:
    found = []
    unit, rates = cell_rates(summary)
    if rates:
        rate, cell = max((rate.value, cell) for cell, rate in rates)
        found.append(Headline(f"Fastest, in {unit}", style.number(rate), cell))
    for scaling in [scaling for scaling in summary.scaling if not scaling.shared_cpu][:1]:
        first, last = scaling.points[0], scaling.points[-1]
        detail = f"from {first.row.replicas} to {last.row.replicas} GPUs" + (scaling.label and f", {scaling.label}")
        found.append(Headline("Scaling efficiency", style.percent(last.efficiency, digits=0), detail))
    runs = sum(len(row.runs) + len(row.failures) for row in summary.rows)
    failed = sum(len(row.failures) for row in summary.rows)
    return [*found, Headline("Runs", style.count(runs), f"{failed:,} failed")]
