"""Sections for a sweep: one row for each cell, then scaling, real against synthetic data, GPUs and what to use."""

from collections.abc import Callable, Iterator, Sequence

from gpubench.analysis.rates import Estimate
from gpubench.analysis.sweep.cells import CARD, SweepRow, label_of, setup_of
from gpubench.analysis.sweep.scaling import Gap, Scaling
from gpubench.analysis.sweep.slow_gpus import JudgedGpu
from gpubench.analysis.sweep.summary import Recommendation, SweepSummary
from gpubench.metrics import METRICS
from gpubench.report import style
from gpubench.report.sections.quality import is_partial
from gpubench.report.style import MISSING, Headline, Section, counted, duration, number, percent, score, size, span
from gpubench.result import Batch, Result

_HELD = {
    "per-replica": "The per-replica batch is held, so the global batch grows with the replicas.",
    "global": "The global batch is held, so each replica's share shrinks.",
    "neither": "Neither the per-replica nor the global batch is held.",
}
_TIMES: dict[str, Callable[[Result], float | None]] = {
    "Start-up": lambda run: run.time.startup_seconds and run.time.startup_seconds + (run.time.warmup_seconds or 0),
    "Training": lambda run: run.time.train_seconds,
    "Wall clock": lambda run: run.time.wall_seconds,
}


def sweep_sections(summary: SweepSummary) -> list[Section]:
    """Return the sections that have something to show. The recommendations come last."""
    reasons = [(row.label, failure.message) for row in summary.rows for failure in dict.fromkeys(row.failures)]
    sections = [
        _cells(summary),
        *map(_scaling, summary.scaling),
        _gaps(summary.gaps),
        _card_rates(summary.cards),
        _card_facts(summary.cards),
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


def _cells(summary: SweepSummary) -> Section:
    rows = summary.rows
    repeats = max((len(row.runs) for row in rows), default=0)
    in_tokens = {bool(row.example.sequence_length) for row in rows if row.rate} == {True}
    cells = [_cell(row, repeats, in_tokens=in_tokens) for row in rows]
    return style.table(f"Sweep {summary.group}", cells, notes=list(_legend(rows, repeats)))


def _cell(row: SweepRow, repeats: int, *, in_tokens: bool) -> dict[str, str | None]:
    remarks = [counted(len(row.runs), "run")] if 0 < len(row.runs) < repeats else []
    if row.failures:
        kinds = ", ".join(dict.fromkeys(failure.kind for failure in row.failures))
        remarks.append(f"{len(row.failures)} failed: {kinds}" if row.runs else kinds)
    rate, tokens, unmeasured = row.rate, row.example.sequence_length, MISSING if row.status == "ok" else row.status
    mfu = row.mean_of(lambda run: run.throughput.mfu if run.throughput else None)
    return {
        "Cell": f"{row.label} ({'; '.join(remarks)})" if remarks else row.label,
        "Batch": _batch(row.example.batch),
        "Examples/s": None if in_tokens else number(rate.value) if rate else unmeasured,
        "Tokens/s": number(rate.value * tokens) if rate and tokens else unmeasured if in_tokens else None,
        "Noise": _noise(rate) if rate else "",
        "Ratio": "base" if row.is_baseline else _ratio(row.ratio) if rate else "",
        "MFU": None if mfu is None else percent(mfu),
        "Memory": size(row.peak_bytes) if rate else "",
        "Quality": score(row.quality) + ("*" if _is_partial(row) else "") if row.metric else None,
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


def _is_partial(row: SweepRow) -> bool:
    return any(run.quality and is_partial(run.quality) for run in row.runs)


def _legend(rows: Sequence[SweepRow], repeats: int) -> Iterator[str]:
    runs = [row.example for row in rows if row.rate]
    if not runs:
        return
    devices = dict.fromkeys(run.devices.name for run in runs if run.devices)
    shared = [
        each for values in ({run.mode for run in runs}, set(map(setup_of, runs))) if len(values) == 1 for each in values
    ]
    yield "; ".join([*shared, *devices]) + "."
    yield "Batch is per replica/global."
    if repeats > 1:
        yield f"Noise is the 95% interval across {repeats} repeats, each a fresh process."
    else:
        yield "Noise cannot be told from one repeat."
    if any(row.ratio for row in rows):
        yield "Ratios are to the base row above; ~ marks one that noise could explain."
    yield "Memory is the peak: the host's on the CPU, else the engine's on the fullest GPU."
    names = {"accuracy": "accuracy", "mean_auc": "mean AUC for multi-label data", "loss": "loss (lower is better)"}
    if metrics := [text for metric, text in names.items() if any(row.metric == metric for row in rows)]:
        partial = "; * marks a partial score" if any(map(_is_partial, rows)) else ""
        yield f"Quality is {', or '.join(metrics)}{partial}."


def _recommendation(advice: Recommendation) -> Section:
    title = f"Recommended for {advice.label}" if advice.label else "Recommended"
    values = {
        "Fastest": advice.best.label if advice.best else "none: no cell kept its quality",
        "Level with it": "; ".join(row.label for row in advice.level),
        "Lost quality": "; ".join(row.label for row in advice.worse),
    }
    if advice.best is None:
        return style.pairs(title, values)
    notes = ["Quality was not measured, so this is by speed alone."]
    if advice.best.metric:
        metric = METRICS[advice.best.metric].label
        notes = [f"It is the fastest cell whose {metric} is level with the best, and that passed its gates."]
    if advice.untested:
        notes.append(f"Without repeats, noise could explain its lead over {counted(len(advice.untested), 'cell')}.")
    elif advice.level:
        notes.append("Level means that noise could explain the difference in throughput.")
    return style.pairs(title, values, notes)


def _scaling(scaling: Scaling) -> Section:
    rows = [
        (
            label_of({scaling.axis: point.row.cell[scaling.axis]}),
            _batch(point.row.example.batch),
            "base" if point is scaling.points[0] else _ratio(point.speed_up),
            percent(point.efficiency, digits=0),
            *(duration(point.row.mean_of(seconds)) for seconds in _TIMES.values()),
        )
        for point in scaling.points
    ]
    title = "Overhead of replicas on one CPU" if scaling.shared_cpu else "Scaling"
    headers = ("Devices", "Batch", "Speed-up", "Efficiency", *_TIMES)
    notes = [_HELD[scaling.held], "Start-up includes the warm-up and any compiling."]
    return Section(f"{title}: {scaling.label}" if scaling.label else title, rows, headers, notes=notes)


def _gaps(gaps: Sequence[Gap]) -> Section:
    def lost(ratio: float | None) -> str:
        return percent(None if ratio is None else 1 - ratio, digits=0)

    rows = [
        (
            label_of(gap.real.cell, ["mode"]) or "train",
            *(number(row.rate.value if row.rate else None) for row in (gap.real, gap.synthetic)),
            lost(gap.ratio.value),
            span(lost(gap.ratio.high), lost(gap.ratio.low)),
        )
        for gap in gaps
    ]
    note = "The gap is the share of the synthetic throughput that is lost. `gpubench diagnose` says why."
    headers = ("Cell", "Real", "Synthetic", "Gap", "95% interval")
    return Section("Real data against synthetic", rows, headers, notes=[note])


def _card_rates(cards: Sequence[JudgedGpu]) -> Section:
    rows = [
        (
            card.row.label,
            card.gpu.name,
            number(card.row.rate.value) if card.row.rate else card.row.status,
            percent(card.ratio),
            style.whole(card.peak_temperature_celsius, "°C"),
            "SLOW" if card.slow else "",
        )
        for card in cards
    ]
    headers = ("Card", "Name", "Examples/s", "Share of median", "Hottest", "")
    return Section("Cards against the median for their model", rows, headers, text_columns=(0, 1, 5))


def _card_facts(cards: Sequence[JudgedGpu]) -> Section:
    rows = [
        (
            uuid,
            gpu.bus_id or MISSING,
            f"gen{gpu.pcie_generation} x{gpu.pcie_width}" if gpu.pcie_generation and gpu.pcie_width else MISSING,
            style.whole(gpu.power_limit_watts, " W"),
        )
        for uuid, gpu in {card.row.cell[CARD]: card.gpu for card in cards}.items()
    ]
    return Section("Cards", rows, ("UUID", "Bus id", "PCIe", "Limit"), text_columns=(0, 1, 2))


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
