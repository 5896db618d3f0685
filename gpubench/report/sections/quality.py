"""Sections for one run's quality: validation cycles, time to quality, scores and gates."""

import math
from collections.abc import Sequence
from statistics import median

from gpubench.metrics import METRICS, main_metric, merit, metric_value
from gpubench.report import style
from gpubench.report.style import Headline, Section
from gpubench.result import ClassQuality, Gate, Quality, Result, Target

MOST_EPOCHS = 12
MOST_CLASSES = 20
_CLASSIFIER_METRICS = ("accuracy", "mean_auc")


def metrics_of(result: Result) -> Sequence[str]:
    """Return the metrics that can sum up the run's quality. A classifier is not judged by its loss."""
    return _CLASSIFIER_METRICS if result.data.task == "classification" else tuple(METRICS)


def heading(metric: str) -> str:
    return style.capital(METRICS[metric].label)


def example_noun(result: Result) -> str:
    return "windows" if result.data.task == "language" else "examples"


def validated_metrics(result: Result) -> list[str]:
    """Return the metrics, besides the loss, that some validation cycle measured."""
    names = (name for name in METRICS if name != "loss")
    return [name for name in names if any(metric_value(cycle, name) is not None for cycle in result.validation)]


def learning_sections(result: Result, *, in_full: bool) -> list[Section]:
    sections = [validation(result, in_full=in_full)]
    if result.target:
        sections.append(time_to_quality(result, result.target))
    if result.quality:
        sections += [quality(result, result.quality), classes(result.quality, in_full=in_full)]
    gates = [("passed" if gate.passed else "FAILED", gate_text(gate)) for gate in result.gates]
    return [*sections, Section("Gates", gates)]


def validation(result: Result, *, in_full: bool) -> Section:
    cycles = result.validation
    stride = 1 if in_full else math.ceil(len(cycles) / MOST_EPOCHS)
    metrics = validated_metrics(result)
    rows = [
        {
            "Epoch": f"{round(cycle.epoch, 2):g}{' *' if cycle.step == result.best_step else ''}",
            "Train loss": style.score(cycle.train_loss),
            "Valid loss": style.score(cycle.loss),
            **{heading(name): style.score(metric_value(cycle, name)) for name in metrics},
            "LR": f"{cycle.lr:.3g}",
            **style.rate_cells(cycle.examples_per_second, result.sequence_length),
        }
        for place, cycle in enumerate(cycles, 1)
        if place % stride == 0 or place in (1, len(cycles)) or cycle.step == result.best_step
    ]
    notes = []
    if any(cycle.step == result.best_step for cycle in cycles):
        notes.append("* The best by validation: these weights were kept.")
    limit, examples = result.config.get("eval_examples"), result.data.examples.valid
    if cycles and limit and examples and limit < examples:
        notes.append(f"Partial: scored on {limit:,} of {examples:,} validation {example_noun(result)}.")
    if len(rows) < len(cycles):
        notes.append(f"{len(rows)} of {len(cycles):,} cycles; result.json has them all.")
    return style.table("Validation", rows, notes)


def time_to_quality(result: Result, target: Target) -> Section:
    goal = f"validation {METRICS[target.metric].label} {target.value:g}"
    if target.reached:
        outcome, detail = style.duration(target.seconds), f"of training, at step {style.count(target.steps)}"
    else:
        cycle = max(result.validation, key=lambda cycle: merit(cycle, target.metric), default=None)
        outcome, detail = "not reached", f"(the best was {style.score(metric_value(cycle, target.metric))})"
    return style.pairs("Time to quality", {"Target": goal, "Time": Headline(f"Time to {goal}", outcome, detail)})


def is_partial(scores: Quality) -> bool:
    return scores.split_examples is not None and scores.split_examples > scores.examples


def scope(result: Result, scores: Quality) -> str:
    """Describe what a score covers, as in "500 of 10,000 test examples (partial)"."""
    labels = [label for label, holds in (("partial", is_partial(scores)), ("subset", result.data.subset)) if holds]
    total = f" of {scores.split_examples:,}" if is_partial(scores) else ""
    noun = example_noun(result).removesuffix("s" if scores.examples == 1 and not total else "")
    noun = f"{noun} in the file" if scores.split == "file" else f"{scores.split} {noun}"
    return f"{scores.examples:,}{total} {noun}" + (f" ({', '.join(labels)})" if labels else "")


def main_score(result: Result, value: float | None) -> str | None:
    """Format the score that runs like `result` are judged by, for a column that `main_score_notes` explain."""
    if value is None or result.quality is None:
        return None
    name = "loss " if main_metric(result.quality) == "loss" else ""  # named, because lower is better
    return name + style.score(value) + ("*" if is_partial(result.quality) or result.data.subset else "")


def main_score_notes(results: Sequence[Result]) -> list[str]:
    scored = [(result, result.quality) for result in results if result.quality]
    labels = dict.fromkeys(METRICS[main_metric(scores)].label for _, scores in scored)
    partial = any(is_partial(scores) or result.data.subset for result, scores in scored)
    return [f"Quality is {', or '.join(labels)}{'; * marks a partial score' if partial else ''}."] if scored else []


def _mean_auc_detail(scores: Quality) -> str:
    """Describe the mean AUC's interval, and how many classes it covers."""
    covered = sum(entry.auc is not None for entry in scores.classes)
    total = style.counted(len(scores.classes), "class")
    over = f"over {total}" if covered == len(scores.classes) else f"over {covered:,} of {total}"
    interval = style.span(scores.mean_auc_low, scores.mean_auc_high, style.score)
    return over if interval == style.MISSING else f"95%: {interval}, {over}"


def quality(result: Result, scores: Quality) -> Section:
    details = {
        "mean_auc": f"({_mean_auc_detail(scores)})" if scores.classes else "",
        "loss": "nats per token" if result.data.task == "language" else "",
    }
    rows: dict[str, object] = {}
    for metric in METRICS:
        if (value := metric_value(scores, metric)) is not None:
            name = heading(metric) if rows else f"{heading(metric)} on {scope(result, scores)}"
            figure = Headline(name, style.score(value), details.get(metric, ""))
            rows[heading(metric)] = figure if metric in metrics_of(result) else str(figure)
    rows["Top-5 accuracy"] = scores.top5_accuracy is not None and style.score(scores.top5_accuracy)
    aucs = [entry.auc for entry in scores.classes if entry.auc is not None]
    if len(scores.classes) > MOST_CLASSES and aucs:
        summary = {"lowest": min(aucs), "median": median(aucs), "highest": max(aucs)}
        rows["Class AUCs"] = ", ".join(f"{name} {style.score(value)}" for name, value in summary.items())
    rows["Weights"] = result.best_step is not None and f"the best by validation, from step {result.best_step:,}"
    return style.pairs(f"Quality on {scope(result, scores)}", rows)


def worst_classes(scores: Quality) -> list[ClassQuality]:
    scored = [entry for entry in scores.classes if entry.auc is not None]
    return sorted(scored, key=lambda entry: entry.auc or 0.0)[:MOST_CLASSES]


def classes(scores: Quality, *, in_full: bool) -> Section:
    shown, title, notes = scores.classes, "AUC by class", []
    if len(shown) > MOST_CLASSES and not in_full:
        shown = worst_classes(scores)
        title = f"The {len(shown)} lowest AUCs of {len(scores.classes):,}; result.json has them all"
    if missing := sum(entry.auc is None for entry in scores.classes):
        notes.append(f"n/a for {style.counted(missing, 'class')}: an AUC needs both positives and negatives.")
    if scores.interval_method:
        notes.append(f"Intervals: {scores.interval_method}.".replace("..", "."))
    rows = [
        (entry.name, f"{entry.positives:,}", style.score(entry.auc), style.span(entry.low, entry.high, style.score))
        for entry in shown
    ]
    return Section(title, rows, ("Class", "Positives", "AUC", "95% interval"), notes=notes if rows else ())


def gate_text(gate: Gate) -> str:
    """Return a sentence such as "loss is 2.1000; the maximum is 1.95."."""
    value = "not measurable" if gate.value is None else style.score(gate.value)
    kind, limit = ("maximum", gate.maximum) if gate.minimum is None else ("minimum", gate.minimum)
    return f"{METRICS[gate.metric].label} is {value}; the {kind} is {limit:g}."
