"""Print a sweep's plan, or run it and print its table, and choose the exit code."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from gpubench import operations
from gpubench.analysis.sweep.cells import SweepRow
from gpubench.cli.flags import TWO_WAY
from gpubench.cli.run_and_print import ROUTINE_NOTICES, Terminal, exit_code
from gpubench.config import Is, as_flags, settings_where
from gpubench.errors import EXIT_FAILED, EXIT_GATE, DeviceError
from gpubench.execution.sweep.estimate import PlannedRun
from gpubench.execution.sweep.runner import no_cell_had_its_device
from gpubench.execution.sweep.state import LARGEST, Sweep, SweepCell
from gpubench.report.sections.sweep import sweep_sections
from gpubench.report.style import Section, counted, duration, print_line, print_section
from gpubench.report.terminal.console import say, stderr, stdout, warn
from gpubench.result import Result
from gpubench.storage import folders
from gpubench.storage.runs.results import to_json

# On most nights one run among many is disturbed. `check` repeats these warnings if the figures suffered.
_HIDDEN_WHEN_QUIET = (*ROUTINE_NOTICES, "shared-cpu", "rate-drift", "busy-host")
_ESTIMATE_NOTE = (
    "It scales stored runs of the same model and data. Without any, it has only the engine's start-up and --seconds, "
    "so run the sweep briefly first. It leaves out downloads, packing, and the trials of --batch-size max."
)


class _SweepTerminal(Terminal):
    """Shows single results only as JSON: the table at the end covers them all."""

    def sweep_started(self, group: str, runs: int, runs_dir: Path) -> None:
        if not self.quiet:
            say(f"Sweep {group}: {counted(runs, 'run')} to do, in {runs_dir}")

    def finished(self, result: Result) -> None:
        if self.as_json:
            click.echo(to_json(result))


def run_and_print(sweep: Sweep, runs_dir: Path, *, resume: bool, as_json: bool, quiet: bool) -> int:
    """Run what is left of the sweep, print its table, and return the exit code."""
    outcome = operations.sweep(sweep, runs_dir, _SweepTerminal(as_json, quiet), resume=resume)
    code, summary = _exit_code(outcome), outcome.summary
    if outcome.results and (code or not (quiet or as_json)):
        console = stderr() if as_json else stdout()
        if outcome.runs_left:
            summary.recommendations = []
        for section in sweep_sections(summary):
            print_section(console, section)
        for best in filter(None, (recommendation.best for recommendation in summary.recommendations)):
            print_line(console, f"  {_command(best, sweep)}")
    else:
        for notice in summary.notices:
            if not quiet or notice.code not in _HIDDEN_WHEN_QUIET:
                warn(notice.message)
    if outcome.runs_left:
        again = shlex.join(["gpubench", "sweep", "--resume", sweep.group, "--runs-dir", str(runs_dir)])
        say(f"{counted(outcome.runs_left, 'run')} left. Finish with: {again}")
    return code


def _exit_code(outcome: operations.SweepOutcome) -> int:
    """Return 1 for a failed cell, whatever the reason. If no cell had its GPU, return 2, as every command does."""
    if outcome.signal:
        return 128 + outcome.signal
    if not outcome.runs_left and no_cell_had_its_device(outcome.results):
        return DeviceError.exit_code
    if outcome.runs_left or any(row.status == "failed" for row in outcome.summary.rows):
        return EXIT_FAILED
    slow = any(card.slow for card in outcome.summary.cards)
    return EXIT_GATE if slow else exit_code([result for result in outcome.results if result.status == "ok"])


def _command(row: SweepRow, sweep: Sweep) -> str:
    """Return the command that runs a row's cell once. It has no tag, so that it stays out of the sweep's series."""
    cell = next(cell for cell in sweep.cells if cell.axes == row.cell)
    flags = {name: value for name, value in cell.flags.items() if name not in ("repeats", "tag")}
    if cell.seeks_batch:
        flags["batch_size"] = row.example.config["batch_size"]
    implied = {"cache_dir": str(folders.cache_dir()), "seed": None if "config" in flags else 0}
    implied |= {name: False for name in flags if flags[name] is False and name not in TWO_WAY}
    needed = {name: value for name, value in flags.items() if value != implied.get(name)}
    return f"gpubench {cell.mode} {as_flags(needed)}".strip()


def print_plan(sweep: Sweep, runs: Sequence[PlannedRun], as_json: bool) -> None:
    """Print the runs still to do: a line of JSON for each, or a row for each cell."""
    if as_json:
        click.echo(msgspec.json.Encoder().encode_lines(runs).decode(), nl=False)
        return
    rows = [_plan_row(cell, [run for run in runs if run.cell == cell.axes]) for cell in sweep.cells]
    notes = [f"{cell.label} will fail: {cell.problem}" for cell in sweep.cells if cell.problem]
    title = f"Plan: {counted(len(rows), 'cell')}, {counted(len(runs), 'run')}"
    print_section(stdout(), Section(title, rows, ("Cell", "Workload", "Batch", "Runs", "Time"), notes))
    if total := _time(runs):
        print_section(stdout(), Section(f"Estimated time: {total}", notes=[_ESTIMATE_NOTE]))


def _plan_row(cell: SweepCell, runs: Sequence[PlannedRun]) -> tuple[str, ...]:
    if not (settings := cell.resolved):
        return cell.label, "cannot run", "", str(len(runs)), ""
    lengths = [f"{settings[unit]:g} {unit}" for unit in settings_where(Is.LENGTH) if settings[unit]]
    workload = f"{cell.mode} {settings['model']} on {settings['dataset']}, {' or '.join(lengths)}"
    batch = LARGEST if cell.seeks_batch else f"{settings['batch_size']}/{settings['global_batch_size']}"
    return cell.label, f"{workload}; {settings['devices']}", batch, str(len(runs)), _time(runs)


def _time(runs: Sequence[PlannedRun]) -> str:
    estimates = [run.estimate for run in runs if run.estimate]
    prefix = "at least " if any(each.is_lower_bound for each in estimates) else "about "
    return prefix + duration(sum(each.seconds for each in estimates)) if estimates else ""
