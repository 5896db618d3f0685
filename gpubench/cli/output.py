"""`--format` and `--output`: choose a command's format, and write its text to stdout or to a file."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
from rich.console import Console

from gpubench.cli.flags import FORMATS
from gpubench.errors import UsageError
from gpubench.report.files.markdown import markdown
from gpubench.report.style import ReportPart
from gpubench.report.terminal.console import print_part, say, stdout
from gpubench.result import LOG_FILE, MONITOR_FILE, PREDICTIONS_FILE, RESULT_FILE, ROC_FILE, WEIGHTS_FILE
from gpubench.storage import folders
from gpubench.storage.atomic import write_bytes, writing
from gpubench.storage.runs.baseline_marks import MARKS_FILE
from gpubench.storage.scrubbing import scrub_names

_BY_SUFFIX = {
    ".json": "json",
    ".jsonl": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
    ".markdown": "markdown",
    ".prom": "prometheus",
    ".txt": "table",
    ".log": "table",
    ".out": "table",
}
_RUN_FILES = (RESULT_FILE, LOG_FILE, MONITOR_FILE, PREDICTIONS_FILE, ROC_FILE, WEIGHTS_FILE)
_TEXT_FILE_COLUMNS = 100


@dataclass(frozen=True)
class Output:
    kind: str  # the format
    path: Path | None  # None for stdout

    @property
    def is_console(self) -> bool:
        """Whether tables go to stdout, where they take the terminal's width and colours."""
        return self.kind == "table" and self.path is None

    def emit(
        self,
        parts: Callable[[], Sequence[ReportPart]],
        exports: Mapping[str, Callable[[], str]],
        inputs: Iterable[Path] = (),
        skipped: Sequence[str] = (),
    ) -> None:
        """Write a report, without secrets: its `parts` for a reader, or the one of `exports` that has this format.

        Neither stored results nor `inputs` are ever replaced. Readers are told of the files in `skipped`.
        """
        if self.is_console:
            _print_parts(stdout(), parts())
            return
        if self.kind not in (known := dict.fromkeys([*FORMATS, *exports])):
            raise UsageError(f"This report has no {self.kind} format. Choose from: {', '.join(known)}.")
        text = exports[self.kind]() if self.kind in exports else self._laid_out(parts, skipped)
        contents = scrub_names(text).encode(errors="backslashreplace")
        if self.path is None:
            click.echo(contents, nl=False)
            return
        _write_file(self.path, contents, inputs)
        if sys.stderr.isatty():  # cron mails whatever a job prints
            say(f"Wrote {self.path}")

    def _laid_out(self, parts: Callable[[], Sequence[ReportPart]], skipped: Sequence[str]) -> str:
        if self.kind == "html":
            from gpubench.report.html.page import html_page  # only this format needs matplotlib

            return html_page(parts(), skipped)
        if self.kind == "markdown":
            return markdown(parts(), skipped)
        buffer = io.StringIO()
        _print_parts(Console(file=buffer, width=_TEXT_FILE_COLUMNS, color_system=None), parts())
        return buffer.getvalue()


def _print_parts(console: Console, parts: Sequence[ReportPart]) -> None:
    for place, part in enumerate(parts):
        if place:
            console.print()
        print_part(console, part)


def choose_output(format_: str | None, output: str | None, as_json: bool) -> Output:
    """Return the format and the file that `--format`, `--output` and `--json` ask for."""
    path = None if output in (None, "-") else folders.user_path(str(output))
    if as_json and format_ not in (None, "json"):
        raise UsageError(f"--json contradicts --format {format_}. Give one of them.")
    kind = "json" if as_json else format_ or (_format_of(path) if path else "table")
    if kind == "html" and output is None and sys.stdout.isatty():
        raise UsageError("HTML is not for a terminal. Add --output report.html.")
    return Output(kind, path)


def _format_of(path: Path) -> str:
    """Return the format that a file's suffix implies. With no suffix, or a numeric one such as a date, a table."""
    suffix = path.suffix.lower()
    if suffix not in _BY_SUFFIX and suffix[1:2].isalpha():
        raise UsageError(
            f"--output {path}: gpubench writes no {suffix} files. End the name in one of {', '.join(_BY_SUFFIX)}, "
            f"or give --format: {', '.join(FORMATS)}."
        )
    return _BY_SUFFIX.get(suffix, "table")


def _write_file(path: Path, contents: bytes, inputs: Iterable[Path]) -> None:
    real = Path(os.path.realpath(path))  # write through a link, not over it
    with writing(path):
        in_a_run = real.name in _RUN_FILES and (real.parent / RESULT_FILE).is_file()
        was_read = real in {named.resolve() for named in inputs}
        if in_a_run or was_read or (real.name == MARKS_FILE and real.exists()):
            raise UsageError(f"--output {path} would replace stored results. Choose another name.")
        if real.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(contents)  # a pipe or a device must be written to, not replaced
        else:
            write_bytes(real, contents)
