"""`gpubench compare A B`: say whether B is faster or slower than A."""

import sys
from typing import Any

import click

from gpubench.cli import flags
from gpubench.cli.help import Command
from gpubench.options import Thresholds


@click.command("compare", Command)
@click.argument("a")
@click.argument("b")
@click.option("--strict", is_flag=True, help="Also fail for a lost workload, or a drop that noise could explain.")
@flags.threshold_option
@flags.quality_threshold_option
@flags.option("runs_dir")
@flags.output_options()
@flags.quiet_option
def command(
    a: str,
    b: str,
    strict: bool,
    threshold: float,
    quality_threshold: float,
    runs_dir: str | None,
    quiet: bool,
    **to: Any,
) -> None:
    """Say whether B is faster or slower than A, the baseline.

    Each is a result file, a run (folder or id), a group's id, a folder of runs, latest, latest~1 or tag:NAME.
    Exits 3 if a workload is slower, or its quality or one class is worse, and 1 if one side has only failed runs of it.
    An undecided result exits 0. Multi-label runs that scored the same examples also get a paired test of their AUCs.
    Two hardware reports, such as hardware~1 and hardware, are set side by side.
    """
    from gpubench.analysis.compare.sides import Compared
    from gpubench.cli.handlers.hardware import compare_files
    from gpubench.cli.output import choose_output
    from gpubench.report.files.compare import to_csv, to_json
    from gpubench.report.sections.compare import caveats, comparison_part
    from gpubench.report.terminal.console import warn
    from gpubench.storage import folders
    from gpubench.storage.runs.store import RunStore

    target = choose_output(**to)
    folder, thresholds = folders.runs_dir(runs_dir), Thresholds(threshold, quality_threshold)
    if files := RunStore(folder).hardware_files([a, b]):
        sys.exit(compare_files(files, target, threshold, strict=strict, quiet=quiet))
    found = Compared(a, b, folder, thresholds, strict=strict, warn=warn)
    if quiet and target.is_console and not found.exit_code:
        for caveat in caveats(found):
            warn(caveat)
    else:
        exports = {"json": lambda: to_json(found) + "\n", "csv": lambda: to_csv(found)}
        target.emit(lambda: [comparison_part(found, target.kind)], exports, found.inputs, found.skipped)
    sys.exit(found.exit_code)
