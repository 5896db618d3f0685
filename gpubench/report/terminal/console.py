"""Consoles for stdout and stderr. Markup and emoji codes are off, so that users' text is printed as it is."""

import re
import textwrap
from functools import partial

from rich.console import Console

from gpubench.report.style import ReportPart, print_line, print_section, printable
from gpubench.result import Result

_COMMAND = re.compile(r"`[^`]*`")

stdout = partial(Console, markup=False, emoji=False, highlight=False)  # makes the console for results
stderr = partial(stdout, stderr=True)  # makes the console for progress, warnings and errors


def wrapped(console: Console, text: str) -> str:
    """Wrap `text` between words on a terminal, which would break it mid-word. In a log it stays one line."""
    if not console.is_terminal:
        return text
    # A command in backquotes must stay whole, so its spaces are hidden meanwhile.
    text = _COMMAND.sub(lambda command: command.group().replace(" ", "\0"), text)
    return textwrap.fill(text, console.width, break_long_words=False, break_on_hyphens=False).replace("\0", " ")


def say(message: str) -> None:
    """Print one line on stderr, unwrapped so that paths and commands can be copied."""
    stderr().print(printable(message), soft_wrap=True)


def warn(message: str) -> None:
    say(wrapped(stderr(), printable(f"Warning: {message}")))


def print_part(console: Console, part: ReportPart) -> None:
    """Print a part of a report. Its errors and warnings, and a verdict, come last, so that they stay on the screen."""
    if not part.is_verdict:
        print_line(console, part.title + "\n", "bold underline")
    for section in part.sections:
        print_section(console, section)
    if isinstance(part.subject, Result):
        print_line(console, f"Run folder: {part.subject.run_dir}")
    if part.subtitle and not part.is_verdict:
        print_line(console, part.subtitle, "dim")
    for severity, line in part.first_problems():
        print_line(console, wrapped(console, line), "red" if severity == "error" else "yellow")
    if part.is_verdict:
        print_line(console, f"{part.title}.", "bold")
