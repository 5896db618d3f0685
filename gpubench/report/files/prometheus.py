"""What `check` found, as a text file for the textfile collector of Prometheus' node_exporter."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from gpubench.analysis.history.check import CheckResult
from gpubench.analysis.history.judgement import ENDED
from gpubench.analysis.history.series import model_name
from gpubench.hardware_report import HardwareReport
from gpubench.storage.runs.times import time_of

_HELP = {
    "check_passed": "1 if `gpubench check` exited 0.",
    "check_timestamp_seconds": "When this file was written.",
    "series_verdict": "Always 1. The label has the verdict on the newest night.",
    "series_passed": "0 if that verdict fails the check.",
    "series_age_seconds": "The age of the newest night, when this file was written.",
    "series_examples_per_second": "The newest night's throughput.",
    "series_baseline_examples_per_second": "The throughput that it was held against.",
    "card_verdict": "Always 1. The label has the verdict of the newest hardware report that tested the card.",
    "card_age_seconds": "The age of that report, when this file was written.",
}

_Sample = tuple[str, dict[str, str], float]  # a key of _HELP, labels and a value


def to_prometheus(checked: CheckResult, reports: Iterable[HardwareReport], now: datetime) -> str:
    """`reports` come newest first."""
    families = {name: GaugeMetricFamily(f"gpubench_{name}", text) for name, text in _HELP.items()}
    whole: list[_Sample] = [("check_passed", {}, checked.passed), ("check_timestamp_seconds", {}, now.timestamp())]
    for name, labels, value in (*whole, *_series(checked, now), *_cards(reports, now)):
        families[name].add_sample(families[name].name, labels, float(value))
    return generate_latest(SimpleNamespace(collect=families.values)).decode()


def _series(checked: CheckResult, now: datetime) -> Iterator[_Sample]:
    for judged in (row for whole in checked.judgements if whole.verdict not in ENDED for row in whole.rows):
        series, night = judged.series, judged.point.night
        labels = {
            "series": series.id,
            "strand": judged.strand,
            "host": night.runs[-1].machine.host,
            "model": model_name(series.newest_run) or "",
            "tag": series.tag or "",
        }
        yield "series_verdict", labels | {"verdict": judged.verdict}, 1
        yield "series_passed", labels, not checked.fails(judged)
        yield "series_age_seconds", labels, (now - night.time).total_seconds()
        if rate := judged.point.throughput:
            yield "series_examples_per_second", labels, rate.value
            if rate.baseline:
                yield "series_baseline_examples_per_second", labels, rate.baseline


def _cards(reports: Iterable[HardwareReport], now: datetime) -> Iterator[_Sample]:
    seen: set[str | None] = {None}  # a CPU has no UUID
    for report in reports:
        for device in (device for device in report.devices if device.uuid not in seen):
            seen.add(device.uuid)
            labels = {"host": report.machine_of(device).host, "card": device.name, "uuid": str(device.uuid)}
            yield "card_verdict", labels | {"verdict": device.verdict}, 1
            yield "card_age_seconds", labels, (now - time_of(report.started_at)).total_seconds()
