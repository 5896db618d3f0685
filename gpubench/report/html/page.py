"""Lay out a report's parts and their charts as one HTML page."""

import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import msgspec

from gpubench import __version__
from gpubench.machine_info import Machine
from gpubench.report.html.figure import Chart
from gpubench.report.html.group_charts import machine_charts, sweep_charts, trend_charts
from gpubench.report.html.hardware_charts import hardware_cards
from gpubench.report.html.run_charts import run_charts
from gpubench.report.sections.outline import ReportPart
from gpubench.report.style import Section, printable


def html_page(parts: Sequence[ReportPart], skipped: Sequence[str] = ()) -> str:
    """Return the page. It names the unreadable files in `skipped`, because its readers do not see stderr."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    source = resources.files(__package__).joinpath("page.html.j2").read_text(encoding="utf-8")
    laid_out = [{**vars(part), "cards": _cards(part), "details": _details(part)} for part in parts]
    page = environment.from_string(source).render(
        title=parts[0].title, parts=laid_out, skipped=skipped, version=__version__
    )
    return printable(page)


def _cards(part: ReportPart) -> list[Chart | Section]:
    """Return a part's tables and charts in reading order: the summary tables, the charts, the long tables."""
    sections = part.sections
    if part.run:
        return [*sections[:2], *run_charts(part.run), *sections[2:]]
    if part.hardware:
        return list(hardware_cards(part.hardware))
    if part.machines:
        charts = list(machine_charts(part.machines))
    else:
        charts = sweep_charts(part.sweep) if part.sweep else trend_charts(part.series)
    return [*sections[:1], *charts, *sections[1:]]


def _details(part: ReportPart) -> list[Section]:
    if part.sweep:
        return [_machine(row.runs[0].machine) for row in part.sweep.rows if row.runs][:1]
    if run := part.run:
        settings = {**run.config, **run.tuning, "run_dir": run.run_dir}
        return [_listing("Settings", settings), _machine(run.machine)]
    return [_machine(part.hardware.machine)] if part.hardware else []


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
