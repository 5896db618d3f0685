"""Show a running benchmark's progress and results, and choose the exit code."""

import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click
from rich.console import Console

from gpubench.errors import EXIT_GATE, exit_code_of
from gpubench.execution.launch.supervise import OnEvent
from gpubench.execution.observer import Observer
from gpubench.operations import RunOutcome
from gpubench.report.sections.repeats import repeat_sections
from gpubench.report.sections.run import errors, run_sections, run_title
from gpubench.report.style import ReportPart, print_line, print_section
from gpubench.report.terminal.console import print_part, say, stdout, warn
from gpubench.report.terminal.progress import ProgressDisplay
from gpubench.result import LOG_FILE, Result
from gpubench.storage.progress import Progress
from gpubench.storage.runs.results import to_json

# Warnings that --quiet hides. They describe the set-up, so cron would mail them every night.
ROUTINE_NOTICES = (
    "cpu-fallback", "gpus-unused", "subset", "no-validation", "label-base", "short-run", "cpu-quota",
    "emulated-precision", "xla-off",
)  # fmt: skip


@dataclass
class Terminal(Observer):
    """Shows progress while a benchmark runs, and each result as it arrives."""

    as_json: bool = False
    quiet: bool = False

    @contextmanager
    def watch(self, title: str) -> Iterator[tuple[OnEvent, Progress]]:
        with ProgressDisplay(title, self.quiet) as display:
            yield display.on_event, display.on_files

    def warn(self, message: str) -> None:
        warn(message)

    def finished(self, result: Result) -> None:
        """Print a result to stdout, and its warnings and errors to stderr."""
        trouble = exit_code([result]) != 0
        if self.as_json:
            click.echo(to_json(result))
        elif (result.throughput or result.quality or result.script) and (trouble or not self.quiet):
            print_run(stdout(), result)
            click.echo()
        for notice in result.warnings:
            if trouble or not self.quiet or notice.code not in ROUTINE_NOTICES:
                warn(notice.message)
        if result.config.get("log_placement") and result.model:
            say(f"Each operation's device is in {Path(result.run_dir) / LOG_FILE}")
        for error in errors(result):
            say(error)
        if result.status == "interrupted" and not result.error:
            hint = f" Resume it with `gpubench train --resume {shlex.quote(result.run_dir)}`."
            say("Interrupted." + (hint if result.mode == "train" else ""))

    def exit(self, outcome: RunOutcome) -> NoReturn:
        """Summarise the repeats, and exit with their code."""
        if outcome.is_chief and len(outcome.results) > 1 and not (self.as_json or self.quiet):
            print_repeats(stdout(), outcome.results)
        if not outcome.is_chief and (failure := outcome.results[-1].error):
            say(f"Error: {failure.message}")
        sys.exit(128 + outcome.signal if outcome.signal else exit_code(outcome.results))


def exit_code(results: Sequence[Result]) -> int:
    """Return the exit code of these results. A failed run comes before bad input, and both before a failed gate."""
    codes = {exit_code_of(result.error.kind) for result in results if result.error}
    if codes:
        return min(codes)
    if any(result.status == "interrupted" for result in results):
        return 128 + signal.SIGTERM  # the signal went to a worker, or to another host
    return EXIT_GATE if any(not gate.passed for result in results for gate in result.gates) else 0


def print_run(console: Console, result: Result) -> None:
    print_part(console, ReportPart(title=run_title(result), subtitle="", sections=run_sections(result), subject=result))


def print_repeats(console: Console, results: Sequence[Result]) -> None:
    for section in repeat_sections(results):
        print_section(console, section)
    print_line(console, f"Group: {results[0].group}")
