"""The `gpubench` command. Each subcommand is imported only when it is called, so help is instant."""

import importlib
import signal
import sys
from typing import Any

import click

from gpubench import __version__
from gpubench.cli.streams import guarded_streams
from gpubench.errors import StoppedBySignal, explained, unknown_name

# Each command's line of help. The command itself is `command` in the module gpubench.cli.commands.<name>.
COMMANDS = {
    "train": "Train on real data; print throughput, then quality.",
    "synthetic": "Time the training step alone. Needs no data.",
    "eval": "Score a trained run, or a file of predictions.",
    "download": "Fetch, verify and prepare a data set.",
    "sweep": "Run many configurations; print one table.",
    "diagnose": "Say what limits a run, and what to try.",
    "compare": "Say whether B is faster or slower than A.",
    "check": "Judge the newest runs against their history.",
    "report": "Show stored results as tables, HTML, CSV or JSON.",
    "estimate": "Estimate a model's memory, speed and cost on each card.",
    "export": "Save a trained run as a SavedModel.",
    "prune": "Delete old weights and checkpoints; keep every result.",
    "list": "Show data sets, models, presets and suites.",
    "doctor": "Say whether this machine is ready.",
    "hardware": "Say whether this machine delivers what it is sold as.",
}


class _Commands(click.Group):
    """Imports commands on demand, and turns any exception into one line and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing or cmd_name.startswith("-"):
                return None
            raise unknown_name("command", cmd_name, COMMANDS)
        command: click.Command = importlib.import_module(f"gpubench.cli.commands.{cmd_name}").command
        if ctx.resilient_parsing:  # the shell is asking for completions
            from gpubench.cli.completion import with_suggestions

            return with_suggestions(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with guarded_streams():
            return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as raised:
            from gpubench.report.terminal.console import say

            error = explained(raised)
            if sys.flags.dev_mode and error is not raised:
                raise
            say(f"Error: {error}")
            sys.exit(error.exit_code)
        except StoppedBySignal as stop:
            sys.exit(stop.exit_code)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, name="gpubench", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpubench")
def main() -> None:
    """Benchmark deep-learning training with TensorFlow or PyTorch, and learn whether to believe the number."""
