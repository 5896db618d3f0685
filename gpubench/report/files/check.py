"""What `check` found, for other programs: one JSON object, or CSV rows."""

from collections.abc import Iterator
from typing import Any

from gpubench.analysis.history.check import CheckResult
from gpubench.analysis.history.judgement import Judgement
from gpubench.report.files.exports import csv_text, json_text
from gpubench.report.sections.check import reasons

_COLUMNS = (
    "series", "label", "tag", "strand", "verdict", "passed", "group",
    "metric", "name", "state", "value", "baseline", "limit", "baseline_nights", "tokens_per_second", "reasons",
)  # fmt: skip


def _tokens_per_second(judged: Judgement) -> float | None:
    rate, length = judged.point.throughput, judged.series.newest_run.sequence_length
    return rate.value * length if rate and length else None


def _verdict_json(judged: Judgement) -> dict[str, Any]:
    """Return the keys that a series and a strand both have."""
    point, changes = judged.point, [change.shown() for change in judged.changes]
    return {"verdict": judged.verdict, "group": point.night.group, "figures": point.findings, "changes": changes}


def _judgement_json(judged: Judgement, checked: CheckResult, runs_dir: str | None) -> dict[str, Any]:
    return {
        "id": judged.series.id,
        "label": judged.series.label,
        "tag": judged.series.tag,
        **_verdict_json(judged),
        "passed": not checked.fails(judged),
        "reasons": reasons(judged, runs_dir),
        "started_at": judged.point.night.started_at,
        "runs": [run.id for run in judged.point.night.runs],
        "nights": len(judged.series.nights),
        "tokens_per_second": _tokens_per_second(judged),
        "last_good_group": judged.last_good and judged.last_good.group,
        "likely_cause": judged.cause,
        "strands": [{"name": strand.strand, **_verdict_json(strand)} for strand in judged.strands],
        "caveats": judged.caveats,
    }


def to_json(checked: CheckResult, runs_dir: str | None) -> str:
    unreadable = [
        {"file": str(file.file), "message": file.message, "may_be_newest": file in checked.hiding}
        for file in checked.unreadable
    ]
    return json_text(
        passed=checked.passed,
        outcome=checked.outcome,
        thresholds=checked.rules.thresholds,
        series=[_judgement_json(judged, checked, runs_dir) for judged in checked.judgements],
        unreadable=unreadable,
    )


def _series_rows(whole: Judgement, checked: CheckResult, runs_dir: str | None) -> Iterator[dict[str, Any]]:
    series = _judgement_json(whole, checked, runs_dir)
    series |= {"series": whole.series.id, "reasons": " ".join(series["reasons"])}
    for judged in whole.rows:
        strand = {**_verdict_json(judged), "strand": judged.strand, "passed": not checked.fails(judged)}
        for figure in [vars(finding) for finding in judged.point.findings] or [{}]:
            tokens = _tokens_per_second(judged) if figure.get("metric") == "rate" else None
            yield {**series, **strand, **figure, "tokens_per_second": tokens}


def to_csv(checked: CheckResult, runs_dir: str | None) -> str:
    """Return a row for each figure of each series or strand, and one for each file that could not be read."""
    rows = [row for judged in checked.judgements for row in _series_rows(judged, checked, runs_dir)]
    for file in checked.unreadable:
        rows.append({"verdict": "unreadable", "passed": file not in checked.hiding, "reasons": file.message})
    return csv_text(rows, _COLUMNS)
