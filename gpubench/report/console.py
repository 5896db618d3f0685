"""The two consoles. Neither reads markup or emoji codes, so users' text stays text."""

import os
import re

from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Unheeded(Console):
    def on_broken_pipe(self) -> None:
        """Nobody reads the progress any more, which is no reason to end a run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def stdout() -> Console:
    """For results."""
    return Console(markup=False, emoji=False, highlight=False)


def stderr() -> Console:
    """For progress, warnings and errors."""
    return _Unheeded(stderr=True, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def say(message: str) -> None:
    """One line on stderr, unwrapped so that paths and commands can be copied."""
    stderr().print(printable(message), soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")
