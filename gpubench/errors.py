"""The errors that users see. Each carries its exit code."""

import difflib
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_GATE = 3


class GpubenchError(Exception):
    """An error whose message is the whole story: it is shown without a traceback."""

    exit_code = EXIT_FAILED
    kind = "error"

    def __init__(self, message: str, *, kind: str | None = None) -> None:
        super().__init__(message)
        if kind is not None:
            self.kind = kind


class UsageError(GpubenchError):
    """Bad flags or bad input."""

    exit_code = EXIT_USAGE
    kind = "usage"


class DataError(UsageError):
    """Data that is missing, damaged or past a stated limit."""

    kind = "data"


class DeviceError(UsageError):
    """A device that was asked for is absent or unusable."""

    kind = "device"


class RunError(GpubenchError):
    """A run that started and could not finish."""


class DownloadError(GpubenchError):
    """No source gave a verified copy of a file."""

    kind = "download"


def exit_code_of(kind: str) -> int:
    """The exit code for a failure that is known only by its kind, as in a stored result."""
    return EXIT_USAGE if kind in (UsageError.kind, DataError.kind, DeviceError.kind) else EXIT_FAILED


def unknown_name(what: str, name: str, known: Iterable[str]) -> UsageError:
    """An error for a misspelt name, with the nearest known one or else all of them."""
    choices = sorted(known)
    close = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
    return UsageError(f"Unknown {what} {name!r}. {hint}")
