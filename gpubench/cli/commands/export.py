"""`gpubench export`."""

from typing import Any

import click

from gpubench.cli.flags import given, option, quiet_option
from gpubench.cli.help import Command


@click.command("export", Command)
@click.argument("run")
@click.argument("folder", metavar="DIR")
@option("runs_dir")
@quiet_option
def command(run: str, folder: str, quiet: bool, **flags: Any) -> None:
    """Save a trained run as a SavedModel that takes raw images and loads with TensorFlow alone."""
    from gpubench.cli.run_and_print import Terminal
    from gpubench.execution.export import export
    from gpubench.planning.from_stored_run import resolve_eval
    from gpubench.report.style import printable
    from gpubench.storage.folders import user_path

    # Export plain fp32 operations, so that the model serves on any device.
    plan = resolve_eval(
        run, {**given(flags), "engine": "tensorflow", "gpus": "cpu", "precision": "fp32", "onednn": False}
    )
    target = user_path(folder).absolute()
    with Terminal(quiet=quiet).watch("Export") as (on_event, _):
        export(plan, target, on_event)
    if not quiet:
        click.echo(printable(f"Wrote a SavedModel to {target}"))
