"""Lay out a report's parts and their charts as one HTML page."""

import json
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import msgspec

from gpubench import __version__
from gpubench.analysis.machines import MachineComparison
from gpubench.analysis.sweep.summary import SweepSummary
from gpubench.hardware_report import HardwareReport
from gpubench.machine_info import Machine
from gpubench.report.html.figure import Chart
from gpubench.report.html.group_charts import machine_charts, sweep_charts, trend_charts
from gpubench.report.html.hardware_charts import hardware_charts
from gpubench.report.html.run_charts import run_charts
from gpubench.report.style import ReportPart, Section, printable
from gpubench.result import Result


def html_page(parts: Sequence[ReportPart], skipped: Sequence[str] = ()) -> str:
    """Return the page. It names the unreadable files in `skipped`, because its readers do not see stderr."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    source = resources.files(__package__).joinpath("page.html.j2").read_text(encoding="utf-8")
    template = environment.from_string(source)
    laid_out = [_laid_out(part) for part in parts]
    return printable(template.render(title=parts[0].title, parts=laid_out, skipped=skipped, version=__version__))


def _laid_out(part: ReportPart) -> dict[str, Any]:
    """Return a part with its folded details, and its cards in reading order: summary tables, charts, long tables."""
    charts: Iterable[Chart | None] = ()
    leading, details = 1, []
    match subject := part.subject:
        case Result():
            settings = {**subject.config, **subject.tuning, "run_dir": subject.run_dir}
            leading, charts = 2, run_charts(subject)
            details = [_listing("Settings", settings), _machine(subject.machine)]
        case HardwareReport():
            leading, charts = len(part.sections), hardware_charts(subject)
            details = [_machine(subject.machine)]
        case MachineComparison():
            charts = machine_charts(subject)
        case SweepSummary():
            charts = sweep_charts(subject)
            details = [_machine(row.runs[0].machine) for row in subject.rows if row.runs][:1]
        case list():
            charts = trend_charts(subject)
    cards = [*part.sections[:leading], *filter(None, charts), *part.sections[leading:]]
    return {**vars(part), "cards": cards, "details": details}


def _machine(machine: Machine) -> Section:
    facts = msgspec.to_builtins(machine)
    cards = {f"gpu {place}": card for place, card in enumerate(facts.pop("gpus"))}
    versions, variables = facts.pop("versions"), facts.pop("environment")
    return _listing("Machine", {**facts, **cards, **versions, **variables})


def _listing(title: str, values: Mapping[str, Any]) -> Section:
    rows = [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in values.items()
        if value not in (None, "")
    ]
    return Section(title, rows)
