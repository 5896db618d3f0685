"""Print a run, a set of repeats or a whole report on the terminal."""

from collections.abc import Sequence

from rich.console import Console

from gpubench.report.sections.outline import ReportPart
from gpubench.report.sections.repeats import repeat_sections
from gpubench.report.sections.run import run_sections, run_title
from gpubench.report.style import print_line, print_section
from gpubench.report.terminal.console import wrapped
from gpubench.result import Result


def print_run(console: Console, result: Result) -> None:
    print_line(console, run_title(result), "bold underline")
    console.print()
    for section in run_sections(result):
        print_section(console, section)
    print_line(console, f"Run folder: {result.run_dir}")


def print_repeats(console: Console, results: Sequence[Result]) -> None:
    """Print the summary of the runs of one `--repeats`, if there are several."""
    if len(results) < 2:
        return
    for section in repeat_sections(results):
        print_section(console, section)
    print_line(console, f"Group: {results[0].group}")


def print_parts(console: Console, parts: Sequence[ReportPart]) -> None:
    """Print each part. Its errors and warnings come last, so that they stay on the screen."""
    for place, part in enumerate(parts):
        if place:
            console.print()
        if part.run:
            print_run(console, part.run)
        else:
            if not part.is_verdict:
                print_line(console, part.title, "bold underline")
                console.print()
            for section in part.sections:
                print_section(console, section)
        if not part.is_verdict:
            print_line(console, part.subtitle, "dim")
        for severity, line in part.problems:
            print_line(console, wrapped(console, line), "red" if severity == "error" else "yellow")
        if part.is_verdict:
            print_line(console, f"{part.title}.", "bold")
