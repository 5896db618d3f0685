"""`gpubench sweep`: many configurations, one table."""

import sys
from collections.abc import Callable
from typing import Any

import click

from gpubench.cli.flags import TWO_WAY, given, json_option, quiet_option, settings_for
from gpubench.cli.help import Command
from gpubench.config import SETTINGS, flag
from gpubench.errors import UsageError


def _switches(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add each two-way switch in its three forms: --xla, --no-xla and --xla on,off."""
    for name in reversed(TWO_WAY):
        text = f"{SETTINGS[name].help} Bare, it is on; {flag('no_' + name)} is off."
        function = click.option(flag(name), is_flag=False, flag_value="on", metavar="[on,off]", help=text)(function)
        function = click.option(flag(f"no_{name}"), is_flag=True, hidden=True)(function)
    return function


@click.command("sweep", Command)
@click.option("--suite", metavar="NAME", help="smoke, nightly, server, or a TOML file of sweeps.")
@click.option("--mode", metavar="LIST", help="synthetic (default), train, or both.")
@click.option("--each-gpu", is_flag=True, default=None, help="Run every visible card alone; exit 3 if one is slow.")
@click.option("--resume", metavar="GROUP", help="Finish an interrupted sweep: its id, or latest.")
@click.option("--dry-run", is_flag=True, help="Show the plan and estimate its time; run nothing.")
@settings_for("sweep", without=TWO_WAY)
@_switches
@json_option
@quiet_option
def command(dry_run: bool, as_json: bool, quiet: bool, **flags: Any) -> None:
    """Run many configurations, each 3 times in fresh processes; print one table, and which to use.

    A list with commas makes an axis. --batch-size also takes max: the largest that fits on the GPU.
    """
    from gpubench.cli.handlers.sweep import print_plan, run_and_print
    from gpubench.execution.sweep import estimate
    from gpubench.execution.sweep.plan import open_sweep
    from gpubench.report.terminal.console import warn

    sweep, runs_dir = open_sweep(_typed(flags), warn)
    resume = flags["resume"] is not None
    if dry_run:
        print_plan(sweep, estimate.dry_run(sweep, runs_dir, resume=resume), as_json)
    else:
        sys.exit(run_and_print(sweep, runs_dir, resume=resume, as_json=as_json, quiet=quiet))


def _typed(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that the user typed, with each --no-NAME turned into NAME=off."""
    for name in TWO_WAY:
        if flags.pop(f"no_{name}"):
            if flags[name] is not None:
                raise UsageError(f"{flag(name)} contradicts {flag('no_' + name)}. For both: {flag(name)} on,off.")
            flags[name] = "off"
    return given(flags)
