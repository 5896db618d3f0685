"""Show stored results again, or convert them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpubench.analysis.machines import MachineComparison, are_several_machines, namesakes_apart
from gpubench.cli.handlers.hardware import show_reports
from gpubench.cli.output import Output
from gpubench.errors import DataError
from gpubench.report.files import exports
from gpubench.report.sections.history import active_series
from gpubench.report.sections.machines import machines_part
from gpubench.report.sections.outline import outline
from gpubench.report.style import ReportPart
from gpubench.report.terminal.console import warn
from gpubench.storage import folders, hardware_reports
from gpubench.storage.runs.baseline_marks import Mark, load_marks
from gpubench.storage.runs.store import RunStore, Selection


def report(to: Output, targets: Sequence[str], tag: str | None, prices: dict[str, float], runs_dir: str | None) -> None:
    store = RunStore(folders.runs_dir(runs_dir), brief=False)
    if not (tag or prices) and (files := store.hardware_files(targets)):
        show_reports([hardware_reports.load_report(file) for file in files], to, files)
        return
    selection = store.select(targets, warn, tag)
    results, marks, machines = selection.results, _marks(selection), None
    if prices or are_several_machines(results, selection.folders):
        machines = MachineComparison(results, selection.folders, prices)

    def parts() -> list[ReportPart]:
        """Put the machines' table first in a file, and last on a terminal, where it then stays on the screen."""
        as_history = bool(selection.folders) or not targets
        each = [
            replace(part, title=f"{folder}: {part.title}") if folder else part
            for folder, runs in namesakes_apart(results, selection.folders).items()
            for part in outline(runs, marks, as_history=as_history, in_full=to.kind == "html")
        ]
        compared = [machines_part(machines)] if machines else []
        return each + compared if to.kind == "table" else compared + each

    for_programs = {
        "json": lambda: exports.json_lines(results, machines),
        "csv": lambda: exports.csv_table(results, machines),
        "github-action-benchmark": lambda: _action_json(selection, marks, machines),
    }
    to.emit(parts, for_programs, selection.paths, selection.skipped)


def _marks(selection: Selection) -> list[Mark]:
    """Return the baseline marks of every folder that the selected runs came from."""
    parents = {Path(result.run_dir).parent for result in selection.results}
    marks = []
    for folder in sorted({folder.absolute() for folder in (*parents, *selection.folders)}):
        try:
            marks += load_marks(folder)
        except DataError as error:
            warn(f"Verdicts ignore --accept and --retire: {error}")
    return marks


def _action_json(selection: Selection, marks: list[Mark], machines: MachineComparison | None) -> str:
    entries = []
    for folder, runs in namesakes_apart(selection.results, selection.folders).items():
        for series in active_series(runs, marks):
            found = list(exports.action_entries(series))
            if not found:
                warn(f"Left out {series.label}: its newest group, {series.nights[-1].group}, has no figures.")
            entries += [entry | {"name": f"{folder}: {entry['name']}"} if folder else entry for entry in found]
    entries += exports.score_entries(machines) if machines else ()
    return json.dumps(entries, indent=2) + "\n"
