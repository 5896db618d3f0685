"""`gpubench prune`: delete old weights and checkpoints, and keep every result."""

import sys
from datetime import UTC, datetime, timedelta

import click

from gpubench.cli.flags import json_option, option, quiet_option
from gpubench.cli.help import Command
from gpubench.errors import EXIT_FAILED, UsageError
from gpubench.options import AGE

_STATES = {"would-delete": "would go", "running": "running: spared"}


@click.command("prune", Command)
@click.option("--keep", type=click.IntRange(min=0), metavar="N", help="Keep the newest N of each set of repeats.")
@click.option("--older-than", type=AGE, help="Keep runs younger than this, such as 30d.")
@click.option("--tag", metavar="NAME", help="Prune only the runs with this tag.")
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
@option("runs_dir")
@json_option
@quiet_option
def command(
    keep: int | None,
    older_than: timedelta | None,
    tag: str | None,
    dry_run: bool,
    runs_dir: str | None,
    as_json: bool,
    quiet: bool,
) -> None:
    """Delete old weights and checkpoints. Results, logs and predictions stay.

    Runs are repeats if they differ in no setting that changes learning, other than the seed. The best of each set
    stays too, except with --keep 0. A live run is never touched.

    With both --keep and --older-than, a run is kept if either keeps it.
    """
    from gpubench.execution.prune import prunable, prune
    from gpubench.report.files.exports import json_text
    from gpubench.report.style import Section, counted, print_line, print_section, size
    from gpubench.report.terminal.console import say, stdout, warn
    from gpubench.storage import folders
    from gpubench.storage.runs.store import RunStore

    if keep is None and older_than is None:
        raise UsageError("Say what to spare: --keep N (the newest repeats), --older-than 30d, or both.")
    folder, now = folders.runs_dir(runs_dir), datetime.now(UTC)
    runs, before = RunStore(folder).past(now, tag, warn).results, None if older_than is None else now - older_than
    pruned = [prune(run, dry_run=dry_run) for run in prunable(runs, folder, tag, keep, before)]
    freed = [entry.bytes for entry in pruned if entry.state in ("deleted", "would-delete")]
    if as_json:
        click.echo(json_text(dry_run=dry_run, bytes=sum(freed), runs=pruned))
    elif not quiet:
        rows = [(entry.id, _STATES.get(entry.state, entry.state), size(entry.bytes or None)) for entry in pruned]
        print_section(stdout(), Section("", rows, ("run", "weights and checkpoints", "size")))
        total = f"{'Would free' if dry_run else 'Freed'} {size(sum(freed))} in {counted(len(freed), 'run')}."
        print_line(stdout(), f"{total} Every result stays." if pruned else "Nothing to prune.")
    errors = [outcome.error for outcome in pruned if outcome.error]
    for error in errors:
        say(f"Error: {error}")
    sys.exit(EXIT_FAILED if errors else 0)
