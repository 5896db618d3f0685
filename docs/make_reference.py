"""Write docs/flags.md from the command line's own definitions. `make reference` runs this."""

from collections import defaultdict
from pathlib import Path

import click

from gpubench.cli.main import main
from gpubench.config import SETTINGS, HelpGroup

PAGE = Path(__file__).with_name("flags.md")
INTRODUCTION = """\
# Commands and flags

`make reference` generates this page from the code. `gpubench COMMAND --help` shows examples and the common flags, and
`--help-all` shows every flag. Results go to stdout, and progress and warnings to stderr. Each command is listed with
the flags that only it has, and the [shared flags](#shared-flags) follow by topic.
"""

Flags = dict[str, str]  # from a flag's spelling to its help


def commands() -> dict[str, click.Command]:
    context = click.Context(main)
    return {name: main.get_command(context, name) for name in main.list_commands(context)}


def flags_of(command: click.Command) -> Flags:
    records = (param.get_help_record(click.Context(command)) for param in command.params)
    return dict(record for record in records if record and record[0].startswith("-"))


def without_sweep_variants(by_command: dict[str, Flags]) -> dict[str, Flags]:
    """A sweep's switches also take a list such as `on,off`. List them with the plain switch, which they extend."""
    switches = {spelling.split()[0]: spelling for spelling in by_command["train"] if " / " in spelling}
    sweep = {}
    for spelling, text in by_command["sweep"].items():
        switch = switches.get(spelling.split()[0])
        sweep[switch or spelling] = by_command["train"][switch] if switch else text
    return by_command | {"sweep": sweep}


def topic_of(spelling: str) -> HelpGroup:
    setting = SETTINGS.get(spelling.split()[0].removeprefix("--").replace("-", "_"))
    return setting.group if setting else HelpGroup.EVERYDAY


def page() -> str:
    known = commands()
    users = defaultdict(list)
    for name, flags in without_sweep_variants({name: flags_of(command) for name, command in known.items()}).items():
        for flag in flags.items():
            users[flag].append(name)
    lines = defaultdict(str)  # by command or, for flags that several share, by topic
    for (spelling, text), names in users.items():
        line = f"- `{spelling.replace(' / ', '/')}`: {text}"
        if len(names) == 1:
            lines[names[0]] += f"{line}\n"
        else:
            lines[topic_of(spelling)] += f"{line} *({', '.join(names)})*\n"

    parts = [INTRODUCTION, "## Commands\n"]
    for name, command in known.items():
        usage = " ".join(["gpubench", name, *command.collect_usage_pieces(click.Context(command))[1:]])
        parts += [f"### {usage}\n", f"{command.get_short_help_str(limit=200)}\n", lines[name]]
    parts.append("## Shared flags\n")
    for topic in HelpGroup:
        parts += [f"### {topic}\n", lines[topic]]
    keys = "".join(f"- `{name}`: {setting.help}\n" for name, setting in SETTINGS.items() if not setting.modes)
    parts += ["## Preset keys\n", "A preset's keys are the flags' names, with underscores. These have no flag:\n", keys]
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(page())
