"""The flags that commands share, made from the table of settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import click

from gpubench.config import SETTINGS, Is, RunConfig, flag, settings_where
from gpubench.options import Percent, Thresholds, settings_of

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

FORMATS = ("table", "json", "csv", "markdown", "html")
TWO_WAY = settings_where(Is.TWO_WAY)


def option(name: str) -> Decorator:
    """Return one setting's flag. Its value is text, a bool, or None when absent; `check_setting` parses it later."""
    setting = SETTINGS[name]
    text = setting.help
    if setting.choices:
        text += f" One of: {', '.join(map(str, setting.choices))}."
    if Is.SHOWN_DEFAULT in setting.traits:
        default = getattr(RunConfig, name)
        text += f" Default: {default:g}." if isinstance(default, float) else f" Default: {default}."
    if setting.kind is bool:
        spelling = f"{flag(name)}/{flag('no_' + name)}" if name in TWO_WAY else flag(name)
        return click.option(spelling, name, is_flag=True, default=None, help=text)
    metavar = setting.metavar or ("NAME" if setting.kind is str else "N")
    return click.option(flag(name), name, metavar=metavar, help=text)


def settings_for(command: str, without: Collection[str] = ()) -> Decorator:
    """Return a decorator that adds the flag of each of the command's settings."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(settings_of(command)):
            if name not in without:
                function = option(name)(function)
        return function

    return decorate


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return only the flags that the user typed."""
    return {name: value for name, value in flags.items() if value is not None}


def _threshold(name: str, default: float, text: str) -> Decorator:
    return click.option(name, type=Percent(), default=f"{default:.0%}", help=f"{text} Default: {default:.0%}.")


def output_options(formats: Sequence[str] = FORMATS) -> Decorator:
    """Return a decorator that adds the flags that `output.choose_output` takes."""
    choice = click.Choice(formats, case_sensitive=False)
    format_ = click.option("--format", "format_", type=choice, help="Default: by the ending of --output, else table.")
    output = click.option("--output", "-o", metavar="FILE", help="Write here instead of to stdout.")
    return lambda function: format_(output(json_option(function)))


threshold_option = _threshold("--threshold", Thresholds.rate, "The smallest change in throughput that counts.")
quality_threshold_option = _threshold(
    "--quality-threshold", Thresholds.quality, "The smallest change in a loss, or in points of a score, that counts."
)
memory_threshold_option = _threshold(
    "--memory-threshold", Thresholds.memory, "The smallest rise in peak memory that counts."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout.")
quiet_option = click.option("--quiet", is_flag=True, help="No tables or progress unless something is wrong.")
