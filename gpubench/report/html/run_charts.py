"""Charts of one run: its rate, its learning curves, its ROC curves and AUCs, and the monitor's samples."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from matplotlib.axes import Axes

from gpubench.analysis.history.series import grouped
from gpubench.errors import DataError
from gpubench.machine_info import Sample
from gpubench.metrics import METRICS, metric_value
from gpubench.report import style
from gpubench.report.html import figure
from gpubench.report.html.figure import BLUE, GREEN, GREY, HALF, ORANGE, RED, WIDE, Chart, chart, label, line_chart
from gpubench.report.sections.quality import MOST_CLASSES, validated_metrics, worst_classes
from gpubench.report.sections.repeats import rate_unit
from gpubench.report.sections.run import gpu_label
from gpubench.result import MONITOR_FILE, ROC_FILE, ClassQuality, Quality, Result, RocCurves
from gpubench.script_result import Script
from gpubench.storage.versioned import read_versioned

_LOSS_NAMES = {"classification": "cross-entropy", "language": "nats per token"}
# By title and unit: the field of a Sample for each line, or the field of a GpuSample, which has a line for each card.
_HOST_TRACES = {
    ("CPU", "%"): {"this run (100 is one core)": "cpu_percent", "host (100 is every core)": "host_cpu_percent"},
    ("Memory", "GiB"): {"resident": "rss_bytes", "without mapped files": "heap_bytes"},
}
_GPU_TRACES = {
    ("GPU utilisation", "%"): "utilization_percent",
    ("GPU memory", "GiB"): "memory_bytes",
    ("GPU power", "W"): "power_watts",
    ("GPU temperature", "°C"): "temperature_celsius",
    ("GPU clock", "MHz"): "sm_clock_mhz",
}
_PART_COLORS = {
    "input": ORANGE,
    "forward": BLUE,
    "backward": "#60a5fa",
    "optimizer": "#bfdbfe",
    "compute": BLUE,
    "communication": "#7c3aed",
    "evaluation": GREEN,
    "checkpoint": GREY,
    "other": RED,
}


def run_charts(result: Result) -> list[Chart | None]:
    """Return the run's charts, ordered so that those of one height are side by side."""
    if result.script:
        return [*_script(result.script), _rate(result), *_traces(result)]
    return [_rate(result), _loss(result), *_class_charts(result), *_validation(result), *_traces(result)]


def _script(script: Script) -> Iterator[Chart]:
    """Chart the parts of a watched script's step, over time and by rank."""

    def stack(axes: Axes, steps: Sequence[tuple[float, Mapping[str, float]]], edges: np.ndarray) -> None:
        below = np.zeros(len(steps))
        for part in script.shares:
            own = np.array([1000 * seconds * shares.get(part, 0) for seconds, shares in steps])
            if own.any():
                axes.stairs(below + own, edges, baseline=below, fill=True, color=_PART_COLORS[part], label=part)
            below = below + own
        axes.margins(x=0)
        figure.from_zero(axes, "ms in a step")

    def over_time(axes: Axes) -> None:
        steps = [(period.seconds / period.steps, period.shares) for period in script.periods]
        stack(axes, steps, np.cumsum([0, *(period.seconds for period in script.periods)]))
        axes.set_xlabel("timed seconds")

    def by_rank(axes: Axes) -> None:
        stack(axes, [(rank.step_seconds, rank.shares) for rank in script.ranks], np.arange(len(script.ranks) + 1) - 0.5)
        axes.set(xlabel="rank", xticks=range(len(script.ranks)), xticklabels=[rank.rank for rank in script.ranks])

    if script.periods:
        yield chart("The parts of a step, over time", over_time, inches=WIDE)
    if len(script.ranks) > 1:
        caption = "A rank that holds the others back has the least communication: the others wait for it there."
        yield chart("The parts of a step, by rank", by_rank, caption, WIDE)


def _class_charts(result: Result) -> list[Chart | None]:
    scores = result.quality
    if scores is None or not (shown := worst_classes(scores)[::-1]):
        return []
    lowest = len(scores.classes) > MOST_CLASSES
    note = f" The {len(shown)} lowest of {len(scores.classes):,} classes." if lowest else ""
    inches = (HALF[0], max(3.4, 0.9 + 0.2 * len(shown)))
    return [_roc(result, shown, note, inches), _intervals(scores, shown, note, inches)]


def _rate(result: Result) -> Chart | None:
    if result.throughput is None:
        return None
    unit, scale = rate_unit([result])
    blocks = [block for block in result.blocks if block.seconds > 0]
    ends = itertools.accumulate(block.seconds for block in blocks)
    rates = [(end, block.examples * scale / block.seconds) for end, block in zip(ends, blocks, strict=True)]
    whole = result.throughput.examples_per_second * scale
    off_the_clock = "Warm-up and compiling" if result.script else "Warm-up, evaluation and checkpoints"
    caption, levels = f"{off_the_clock} are off this clock.", {f"whole run: {style.number(whole)}": whole}
    return line_chart("Throughput over time", {"each block": rates}, "timed seconds", unit, caption, levels)


def _loss(result: Result) -> Chart | None:
    lines: dict[str, list[tuple[float, float | None]]] = {
        "training": [(block.first_step + block.steps / 2, block.loss) for block in result.blocks],
        "validation": [(cycle.step, cycle.loss) for cycle in result.validation],
    }
    name = "loss" if result.config.get("loss") else _LOSS_NAMES.get(result.data.task, "loss")
    caption = "On one random batch: it says nothing about quality." if result.mode == "synthetic" else ""
    return line_chart("Loss", lines, "step", name, caption, _target(result, ["loss"]))


def _target(result: Result, metrics: Sequence[str]) -> dict[str, float]:
    return {"target": result.target.value} if result.target and result.target.metric in metrics else {}


def _validation(result: Result) -> Iterator[Chart | None]:
    """Chart the validation metrics. Scores that end at 1 and errors differ in scale, so each kind has a chart."""
    cycles = result.validation if len(result.validation) > 1 else []
    kept = next(({"weights kept": cycle.epoch} for cycle in cycles if cycle.step == result.best_step), None)
    for title, larger_is_better in (("Validation quality", True), ("Validation quality: lower is better", False)):
        names = [name for name in validated_metrics(result) if METRICS[name].larger_is_better == larger_is_better]
        lines = {METRICS[name].label: [(cycle.epoch, metric_value(cycle, name)) for cycle in cycles] for name in names}
        yield line_chart(title, lines, "epoch", levels=_target(result, names), moments=kept)


def _traces(result: Result) -> Iterator[Chart | None]:
    """Chart the monitor's samples of the CPU, the memory and each GPU."""
    samples = _read_samples(Path(result.run_dir) / MONITOR_FILE)
    if len(samples) < 2:
        return
    host = [(sample.time - samples[0].time, sample) for sample in samples]
    cards = grouped(((time, gpu) for time, sample in host for gpu in sample.gpus), lambda timed: timed[1].uuid)
    for (title, unit), fields in _HOST_TRACES.items():
        lines = {name: _trace(host, field) for name, field in fields.items()}
        yield line_chart(title, lines, "seconds since the run began", unit)
    for (title, unit), field in _GPU_TRACES.items():
        lines = {gpu_label(result, uuid): _trace(readings, field) for uuid, readings in cards.items()}
        yield line_chart(title, lines, "seconds since the run began", unit)


def _trace(readings: Sequence[tuple[float, object]], field: str) -> list[tuple[float, float | None]]:
    """Return one field of the timed readings, with bytes as GiB."""
    divisor = 2**30 if field.endswith("_bytes") else 1
    return [(time, (value := getattr(reading, field)) and value / divisor) for time, reading in readings]


def _read_samples(path: Path) -> list[Sample]:
    """Return the samples that can be decoded. A killed run leaves an incomplete last line."""
    decoder, samples = msgspec.json.Decoder(Sample), []
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, msgspec.DecodeError):
                samples.append(decoder.decode(line))
    return [sample for sample in samples if sample.format == 1]


def _roc(result: Result, shown: list[ClassQuality], note: str, inches: tuple[float, float]) -> Chart | None:
    """Draw the curves stored beside the result, unless their file is missing or damaged."""
    try:
        stored = read_versioned(Path(result.run_dir) / ROC_FILE, RocCurves, 1, "a file of ROC curves")
    except DataError:
        return None
    curves = {name: curve for name, curve in stored.curves.items() if len(curve[0]) == len(curve[1])}

    def draw(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.8)
        for entry in (entry for entry in shown if entry.name in curves):
            # The AUC comes first, as matplotlib hides a label that starts with an underscore.
            axes.plot(*curves[entry.name], linewidth=1.1, label=f"{entry.auc:.4f} · {label(entry.name, 18)}")
        axes.set(xlim=(-0.01, 1), ylim=(0, 1.01), xlabel="false-positive rate", ylabel="true-positive rate")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1, labelspacing=0.35, borderaxespad=0.5)

    return chart("ROC curves", draw, f"Each class against the rest; the diagonal is chance.{note}", inches)


def _intervals(scores: Quality, shown: list[ClassQuality], note: str, inches: tuple[float, float]) -> Chart:
    def draw(axes: Axes) -> None:
        if scores.mean_auc_low is not None and scores.mean_auc_high is not None:
            axes.axvspan(scores.mean_auc_low, scores.mean_auc_high, color=ORANGE, alpha=0.12, linewidth=0)
        if scores.mean_auc is not None:
            mean = f"mean: {style.score(scores.mean_auc)}"
            axes.axvline(scores.mean_auc, color=ORANGE, linestyle="--", linewidth=1, label=mean)
        for row, entry in enumerate(shown):
            if entry.low is not None and entry.high is not None:
                axes.plot([entry.low, entry.high], [row, row], color=BLUE, alpha=0.45, linewidth=2.5)
        axes.plot([entry.auc or 0.0 for entry in shown], range(len(shown)), "o", color=BLUE)
        axes.set_yticks(range(len(shown)), [label(entry.name) for entry in shown])
        axes.set(ylim=(len(shown) - 0.4, -0.6), xlabel="AUC")
        axes.locator_params(axis="x", nbins=5)

    return chart("AUC by class", draw, f"Bars are 95% intervals.{note}", inches)
