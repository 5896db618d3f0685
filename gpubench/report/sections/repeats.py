"""Sections for the repeats of one configuration."""

from collections.abc import Sequence
from statistics import fmean

from gpubench.analysis.rates import Estimate, estimate, geometric_mean, rate_of, rates_of
from gpubench.analysis.time_to_quality import mlperf_score
from gpubench.metrics import METRICS, metric_value
from gpubench.report import style
from gpubench.report.sections.quality import heading, metrics_of, scope
from gpubench.report.sections.run import inference_name
from gpubench.report.style import Headline, Section
from gpubench.result import Result


def rate_across(results: Sequence[Result]) -> Estimate | None:
    """Return the mean rate of the successful runs, with its interval."""
    return estimate(rates) if (rates := rates_of(results)) else None


def rate_unit(results: Sequence[Result]) -> tuple[str, int]:
    """Return the unit in which one workload's rate is shown, and how many of it an example has."""
    tokens = next((run.sequence_length for run in results if run.model), None)
    return ("tokens/s", tokens) if tokens else ("examples/s", 1)


def scores_across(results: Sequence[Result]) -> dict[str, list[float]]:
    """Return the successful runs' values of each metric that sums up their quality."""
    found: dict[str, list[float]] = {metric: [] for metric in METRICS}
    for result in results:
        for metric in metrics_of(result):
            if result.status == "ok" and (value := metric_value(result.quality, metric)) is not None:
                found[metric].append(value)
    return {metric: values for metric, values in found.items() if values}


def outcome(result: Result) -> str:
    if result.status == "ok":
        return "ok" if all(gate.passed for gate in result.gates) else "gate failed"
    return f"{result.status}: {result.error.kind}" if result.status == "failed" and result.error else result.status


def repeat_sections(results: Sequence[Result]) -> list[Section]:
    """Return the table of the runs, and their figures together."""
    metrics = scores_across(results)
    has_target = any(result.target for result in results)
    rows = [
        {
            "Run": str(place),
            "Seed": str(result.config.get("seed", style.MISSING)),
            **style.rate_cells(rate_of(result), result.sequence_length),
            **{heading(name): style.score(metric_value(result.quality, name)) for name in metrics},
            "To target": _to_target(result) if has_target else None,
            "Status": outcome(result),
        }
        for place, result in enumerate(results, 1)
    ]
    return [style.shortened(style.table("Repeats", rows)), _together(results)]


def _to_target(result: Result) -> str:
    return style.duration(result.target.seconds) if result.target and result.target.reached else "missed"


def _together(results: Sequence[Result]) -> Section:
    succeeded = [result for result in results if result.status == "ok"]
    found, notes = [], []
    if rate := rate_across(results):
        unit, scale = rate_unit(results)
        shown, name = rate.times(scale), inference_name(results[0]) if results[0].mode == "eval" else "Training"
        detail = "geometric mean" + (f", {style.measure(rate.value, 'examples/s')}" if scale > 1 else "")
        if rate.low is not None:
            detail += f"; 95%: {style.span(shown.low, shown.high)}, between processes"
            notes.append("The interval leaves out day-to-day noise, which is usually larger.")
        found.append(Headline(name, style.measure(shown.value, unit), f"({detail})"))
    if mfus := [run.throughput.mfu for run in succeeded if run.throughput and run.throughput.mfu]:
        found.append(Headline("MFU", style.percent(geometric_mean(mfus)), "of the rated peak"))
    scored = next((f", on {scope(result, result.quality)}" for result in succeeded if result.quality), "")
    for metric, values in scores_across(results).items():
        detail = f"(mean; from {style.span(min(values), max(values), style.score)}{scored})"
        found.append(Headline(heading(metric), style.score(fmean(values)), detail))
        scored = ""  # only the first says what was scored
    if score := mlperf_score(results):
        detail = f"{score.missed} of {score.runs} runs missed the target; one may, and counts as the slowest"
        if score.steps is not None:
            detail = f"{style.number(score.steps)} steps; the mean without the fastest and the slowest run. {detail}"
        found.append(Headline("MLPerf score", style.duration(score.seconds), f"({detail})"))
    if unfinished := len(results) - len(succeeded):
        notes.append(f"Throughput and quality leave out {style.counted(unfinished, 'unfinished run')}.")
    return style.pairs(f"Across {style.counted(len(succeeded), 'process')}", {each.name: each for each in found}, notes)
