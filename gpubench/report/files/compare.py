"""What `compare` found, for other programs: one JSON object, or CSV rows."""

from collections.abc import Iterator
from typing import Any

from gpubench.analysis.alignment import Variant
from gpubench.analysis.compare.sides import Compared
from gpubench.analysis.compare.verdicts import Comparison, PairedAucs, QualityChange
from gpubench.analysis.rates import Estimate
from gpubench.report.files.exports import csv_text, json_text
from gpubench.report.sections.compare import SCOPE
from gpubench.scoring.classification.paired import AucChange

_COLUMNS = (
    "a_label", "b_label", "figure", "class", "verdict",
    "a", "b", "ratio", "change", "low", "high", "p", "p_adjusted", "notes",
)  # fmt: skip


def _tokens(rate: Estimate | None, side: Variant) -> Estimate | None:
    return rate.times(side.sequence_length) if rate and side.sequence_length else None


def _side_json(side: Variant, rate: Estimate | None) -> dict[str, Any]:
    runs = [run.id for run in side.runs]
    return {"label": side.label, "runs": runs, "examples_per_second": rate, "tokens_per_second": _tokens(rate, side)}


def _quality_json(quality: QualityChange) -> dict[str, Any]:
    figures = {name: value for name, value in vars(quality).items() if name != "scoring"}
    return quality.scoring._asdict() | figures


def _auc_json(auc: AucChange) -> dict[str, Any]:
    return {**vars(auc), "verdict": auc.verdict}


def _paired_json(paired: PairedAucs) -> dict[str, Any]:
    classes = [{"name": name, **_auc_json(auc)} for name, auc in paired.classes.items()]
    return {**vars(paired), "mean": _auc_json(paired.mean), "classes": classes, "scope": SCOPE}


def _comparison_json(pair: Comparison) -> dict[str, Any]:
    return {
        "verdict": pair.verdict,
        "ratio": pair.ratio,
        "unit": pair.unit,
        "repeats_needed": pair.repeats_needed,
        "a": _side_json(pair.a, pair.a_rate),
        "b": _side_json(pair.b, pair.b_rate),
        "quality": [_quality_json(change) for change in pair.quality],
        "paired_auc": pair.paired and _paired_json(pair.paired),
        "differences": [change.shown() for change in pair.differences],
        "notes": pair.notes,
        "likely_cause": pair.cause,
    }


def to_json(found: Compared) -> str:
    return json_text(
        passed=not found.exit_code,
        outcome=found.outcome,
        thresholds={"rate": found.thresholds.rate, "quality": found.thresholds.quality},
        comparisons=[_comparison_json(pair) for pair in found.comparisons],
        only_a=[side.label for side in found.only_a],
        only_b=[side.label for side in found.only_b],
        quality_failures=found.worse,
        strict_failures=found.strict_failures,
        undecided=found.doubts,
    )


def _figure_rows(pair: Comparison) -> Iterator[dict[str, Any]]:
    a, b, figure = pair.a_rate, pair.b_rate, "examples_per_second"
    if pair.a.sequence_length and pair.b.sequence_length:
        a, b, figure = _tokens(a, pair.a), _tokens(b, pair.b), "tokens_per_second"
    ratio = {"ratio": pair.ratio.value, "low": pair.ratio.low, "high": pair.ratio.high} if pair.ratio else {}
    notes = " ".join([*filter(None, [pair.cause]), *pair.notes])
    yield {"figure": figure, "verdict": pair.verdict, "a": a and a.value, "b": b and b.value, **ratio, "notes": notes}
    for quality in pair.quality:
        change = {"change": quality.change.value, "low": quality.change.low, "high": quality.change.high}
        yield _quality_json(quality) | change | {"figure": quality.scoring.metric, "notes": str(quality.scoring)}
    if pair.paired:
        yield {"figure": "paired_mean_auc", **_auc_json(pair.paired.mean), "notes": SCOPE}
        for name, auc in pair.paired.classes.items():
            yield {"figure": "paired_auc", "class": name, **_auc_json(auc)}


def to_csv(found: Compared) -> str:
    """Return a row for each figure of each pair, each workload without a partner, and each failure or doubt."""
    rows = [
        {"a_label": pair.a.label, "b_label": pair.b.label, **row}
        for pair in found.comparisons
        for row in _figure_rows(pair)
    ]
    rows += [{"a_label": side.label, "verdict": "unmatched"} for side in found.only_a]
    rows += [{"b_label": side.label, "verdict": "unmatched"} for side in found.only_b]
    sentences = {"quality-failure": found.worse, "strict-failure": found.strict_failures, "undecided": found.doubts}
    rows += [{"verdict": verdict, "notes": line} for verdict, lines in sentences.items() for line in lines]
    return csv_text(rows, _COLUMNS)
