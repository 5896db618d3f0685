"""The flags that commands share, made from the table of settings."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import click

from gpubench.config import SETTINGS, RunConfig, flag

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_TWO_WAY = ("augment", "tf32", "xla", "onednn", "fused")
# The others' defaults come from a preset or a rule, so showing the dataclass's would mislead.
_SHOWN_DEFAULTS = (
    "precision", "seed", "prefetch", "split_scheme", "split", "eval_every", "warmup_steps", "all_reduce",
    "peer_timeout", "lock_timeout", "hang_timeout", "checkpoint_every", "keep_checkpoints",
)  # fmt: skip


class GroupedCommand(click.Command):
    """Shows flags under their settings' groups, everyday ones first."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Everyday": []}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                setting = SETTINGS.get(param.name or "")
                groups.setdefault(setting.group if setting else "Everyday", []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def option(name: str) -> Decorator:
    """One setting's flag. Its value is text, or a bool, or None when absent; `check_setting` parses it."""
    setting = SETTINGS[name]
    text = setting.help
    if setting.choices:
        text += f" One of: {', '.join(map(str, setting.choices))}."
    if name in _SHOWN_DEFAULTS:
        default = getattr(RunConfig, name)
        text += f" Default: {default:g}." if isinstance(default, float) else f" Default: {default}."
    if setting.kind is bool:
        spelling = f"{flag(name)}/{flag('no_' + name)}" if name in _TWO_WAY else flag(name)
        return click.option(spelling, name, is_flag=True, default=None, help=text)
    metavar = setting.metavar or ("NAME" if setting.kind is str else "N")
    return click.option(flag(name), name, metavar=metavar, help=text)


def settings_for(*modes: str, without: Collection[str] = ()) -> Decorator:
    """The flag of every setting that one of `modes` has."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for name, setting in reversed(SETTINGS.items()):
            if name not in without and set(modes) & set(setting.modes):
                function = option(name)(function)
        return function

    return decorate


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that the user typed."""
    return {name: value for name, value in flags.items() if value is not None}


json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout.")
quiet_option = click.option("--quiet", is_flag=True, help="No tables or progress unless something is wrong.")
