"""Format numbers and tables, the same way in every command. What was not measured reads "n/a"."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpubench.storage.scrubbing import scrub_names

MISSING = "n/a"
MOST_ROWS = 30  # of a table or a list that is shortened

# ASCII replacements for the symbols in tables, for consoles that cannot encode them.
_PLAIN = str.maketrans({"±": "+/-", "·": "|", "°": " ", "²": "2"})
_RULE = "    \n    \n -- \n    \n    \n -- \n    \n    \n"
_ASCII_BOX = Box(_RULE, ascii=True)
_LINE_BOX = Box(_RULE.replace("-", "─"))
_ROOM_BESIDE_IDS = 34
_LONGEST_FIGURE = 30
_FIGURE = re.compile(rf"[-+±~<! ]*\d|{MISSING}$")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_T = TypeVar("_T")


def number(value: float | None) -> str:
    """Format with three significant digits or more and no exponent: 21,843 or 145 or 1.42."""
    if value is None or not math.isfinite(value):
        return MISSING
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}")))) if value else 2
    return f"{value:,.{min(max(2 - magnitude, 0), 9)}f}"


def count(value: int | None) -> str:
    return MISSING if value is None else f"{value:,}"


def counted(value: int, noun: str) -> str:
    """Format a count with its noun: "1 step", "1,200 steps" or "3 classes"."""
    ending = "" if value == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{value:,} {noun}{ending}"


def capital(text: str) -> str:
    """Capitalise the first letter. Unlike `str.capitalize`, this keeps "AUC" in capitals."""
    return text[:1].upper() + text[1:]


def score(value: float | None) -> str:
    """Format a quality metric to four decimals. A loss can have any scale, so extremes get significant digits."""
    if value is None or not math.isfinite(value):
        return MISSING
    if 0 < abs(value) < 0.001 or abs(value) >= 1e9:
        return f"{value:.3g}"
    return f"{value:.4f}" if abs(value) < 1000 else number(value)


def money(amount: float | None) -> str:
    """Format with two decimals, or with more where three significant digits need them."""
    return f"{amount:,.2f}" if amount and amount >= 1 else number(amount)


def multiple(ratio: float | None) -> str:
    """Format a ratio: "1x", "2.5x" or "0.873x"."""
    if ratio is None:
        return MISSING
    digits = number(ratio)
    return (digits.rstrip("0").removesuffix(".") if "." in digits else digits) + "x"


def scaled(value: float | None, unit: str) -> str:
    """Format with a decimal prefix: "412 TFLOP/s"."""
    power = sum((value or 0) >= 1000**power for power in range(1, 6))
    return measure(value and value / 1000**power, (("", *"kMGTP")[power] + unit).strip())


def rate_text(examples_per_second: float | None, sequence_length: int | None) -> str:
    """Format a throughput with its unit: tokens/s for a language run, else examples/s."""
    unit = "tokens/s" if sequence_length else "examples/s"
    return measure(examples_per_second and examples_per_second * (sequence_length or 1), unit)


def rate_cells(examples_per_second: float | None, sequence_length: int | None) -> dict[str, str | None]:
    """Return a throughput for a row of `table`, in the column of its unit."""
    shown = number(examples_per_second and examples_per_second * (sequence_length or 1))
    return {"Examples/s": None if sequence_length else shown, "Tokens/s": shown if sequence_length else None}


def percent(fraction: float | None, *, digits: int = 1, signed: bool = False) -> str:
    if fraction is None or not math.isfinite(fraction):
        return MISSING
    return f"{fraction:{'+' if signed else ''}.{digits}%}"


def measure(value: float | None, unit: str) -> str:
    return MISSING if number(value) == MISSING else f"{number(value)} {unit}"


def whole(value: float | None, unit: str = "") -> str:
    return MISSING if value is None else f"{value:.0f}{unit}"


def duration(seconds: float | None) -> str:
    """Format a duration: "1.47 ms", "20.1 s", "12m 05s" or "3h 20m"."""
    if seconds is None or not math.isfinite(seconds):
        return MISSING
    if 0 < seconds < 0.9995:
        return measure(seconds * 1000, "ms")
    if seconds < 120:
        return measure(seconds, "s")
    if round(seconds) < 7200:
        return "{}m {:02}s".format(*divmod(round(seconds), 60))
    return "{}h {:02}m".format(*divmod(round(seconds / 60), 60))


def size(size_bytes: float | None) -> str:
    """Format a size in powers of 1,024, as nvidia-smi and free do."""
    if size_bytes is None:
        return MISSING
    power = next(power for power in range(5) if size_bytes < 1024 ** (power + 1) or power == 4)
    return measure(size_bytes / 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power])


def span(low: float | None, high: float | None, show: Callable[[float], str] = number) -> str:
    """Format an interval, with `show` for its ends."""
    return MISSING if low is None or high is None else f"{show(low)} to {show(high)}"


@dataclass(frozen=True)
class Headline:
    """A key figure, which opens a page. As a value of `pairs` it is also a row of that table."""

    name: str
    value: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.value} {self.detail}".rstrip()


@dataclass(frozen=True)
class Section:
    """A titled table of plain text, for every format alike. Without `headers`, the rows are (label, value) pairs."""

    title: str
    rows: Sequence[Sequence[str]] = ()
    headers: Sequence[str] = ()
    notes: Sequence[str] = ()
    headlines: Sequence[Headline] = ()  # the key figures among the rows

    @cached_property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds figures, which are aligned right. The first holds labels."""
        return [
            bool(place and self.headers) and any(map(_FIGURE.match, cells)) and max(map(len, cells)) <= _LONGEST_FIGURE
            for place, cells in enumerate(zip(*self.rows, strict=True))
        ]


class Alert(NamedTuple):
    """An error or a warning, as a report shows it. Formats order and colour it by `severity`."""

    severity: Literal["error", "warning"]
    text: str


@dataclass(frozen=True, kw_only=True)
class ReportPart:
    """The report on one thing, such as a run, a sweep or a comparison, which each output format then lays out."""

    title: str
    subtitle: str
    is_verdict: bool = False  # then a terminal prints the title last, and Markdown is short enough for a comment
    problems: Sequence[Alert] = ()
    headlines: Sequence[Headline] = ()
    sections: Sequence[Section] = ()
    subject: object = None  # what a page draws charts of

    def first_problems(self) -> list[Alert]:
        """Return the problems for a reader who cannot scroll past them: the first few, errors before warnings."""
        shown, more = first(sorted(self.problems, key=lambda alert: alert.severity != "error"), "problems")
        return shown + [Alert("warning", note) for note in more]


def table(title: str, rows: Sequence[Mapping[str, str | None]], notes: Sequence[str] = ()) -> Section:
    """Return a section of rows that map each header to its cell. A column that is None in every row is left out."""
    headers = [header for header in (rows[0] if rows else ()) if any(row[header] is not None for row in rows)]
    return Section(title, [[row[header] or "" for header in headers] for row in rows], headers, notes)


def pairs(title: str, values: Mapping[str, object], notes: Sequence[str] = ()) -> Section:
    """Return a section of labelled values, without those that are empty or None."""
    rows = [(label, str(value)) for label, value in values.items() if value]
    headlines = [value for value in values.values() if isinstance(value, Headline)]
    return Section(title, rows, notes=notes, headlines=headlines)


def first(items: Sequence[_T], noun: str, most: int = MOST_ROWS) -> tuple[list[_T], list[str]]:
    """Return the first `most` items, and a note if there were more."""
    note = f"The first {most} of {len(items):,} {noun}; --format json leaves nothing out."
    return list(items[:most]), [note] if len(items) > most else []


def shortened(section: Section, most: int = MOST_ROWS) -> Section:
    """Return the section with at most `most` rows and notes, saying what was left out."""
    rows, more_rows = first(section.rows, "rows", most)
    notes, more_notes = first(section.notes, "notes", most)
    return replace(section, rows=rows, notes=[*more_rows, *notes, *more_notes])


def printable(text: str) -> str:
    """Return `text` without secrets, and with control characters escaped, because a terminal would obey them."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", scrub_names(text))


def safe(console: Console, text: str) -> str:
    """Return `text` with control characters, and those that the console cannot encode, escaped."""
    if console.options.ascii_only:
        text = text.translate(_PLAIN)
    return printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)


def print_line(console: Console, text: str, style: str = "") -> None:
    """Print one line, unwrapped so that paths and commands can be copied."""
    console.print(Text(safe(console, text), style), soft_wrap=True)


def print_section(console: Console, section: Section) -> None:
    """Print the title, the table, its notes and an empty line. Long cells wrap, and are never cut."""
    if section.title:
        console.print(Text(safe(console, section.title), "bold"))
    if section.rows:
        _print_indented(console, _table(console, section))
    for note in section.notes:
        _print_indented(console, Text(safe(console, note), "dim"))
    console.print()


def _table(console: Console, section: Section) -> Table:
    box = _ASCII_BOX if console.options.ascii_only else _LINE_BOX
    grid = Table(box=box, show_header=bool(section.headers), show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for header, numeric in zip(section.headers, section.numeric, strict=False):
        grid.add_column(Text(safe(console, header), "cyan"), justify="right" if numeric else "left", overflow="fold")
    if not section.headers:
        grid.add_column(style="cyan", min_width=14, overflow="fold")
        grid.add_column(overflow="fold")
    if all(" " not in label and len(label) + _ROOM_BESIDE_IDS <= console.width for label, *_ in section.rows):
        grid.columns[0].no_wrap = True  # these are ids, which users copy
    for row in section.rows:
        grid.add_row(*(Text(safe(console, cell)) for cell in row))
    return grid


def _print_indented(console: Console, content: Table | Text) -> None:
    for segments in console.render_lines(content, console.options.update_width(max(console.width - 2, 1))):
        line = Text.assemble("  ", *((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
