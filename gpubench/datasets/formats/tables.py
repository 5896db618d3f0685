"""Read CSV-like tables, allowing for the encodings, separators, title rows and empty rows that spreadsheets write."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from gpubench.errors import DataError
from gpubench.storage.cache.archives import read_limited
from gpubench.storage.text import decode_text

MAX_ROWS = 1_000_000
MAX_BYTES = 200_000_000
_SEPARATORS = ",;\t|"
_TITLE_LINES = 100  # the header must be within this many lines of the start

TableRow = tuple[int, list[str]]  # the line's number in the file, and as many trimmed cells as the header has


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: Iterator[TableRow]
    separator: str = ","


def plain_name(text: str) -> str:
    """Return a name without case, spaces or punctuation, so that Fashion-MNIST equals fashion_mnist."""
    return re.sub(r"[\W_]+", "", text.casefold())


def row_error(path: Path, line: int, problem: str) -> DataError:
    return DataError(f"{path}, row {line}: {problem}")


def read_text(path: Path) -> str:
    """Return the text of a table file, which may be gzipped, with Unix line ends."""
    contents = read_limited(path, MAX_BYTES, "a table")
    try:
        text = decode_text(contents).replace("\ufeff", "").rstrip("\x1a")  # byte-order marks, DOS end of file
    except ValueError as error:
        raise DataError(f"Cannot read {path}: {error}. Save the table as UTF-8 CSV.") from error
    if text.count("\n") > MAX_ROWS + _TITLE_LINES:
        raise DataError(f"{path} has over {MAX_ROWS:,} rows, which is the limit for a table.")
    return text


def read_table(path: Path, is_header: Callable[[list[str]], bool], expected: str) -> Table:
    """Return the table below the first row that `is_header` accepts. `expected` describes that row in errors."""
    text = read_text(path)
    for number, line in enumerate(_first_lines(text), start=1):
        for separator in _SEPARATORS:
            header = _cells(line, separator)
            if len(header) > 1 and is_header(header):
                return Table(header, _rows(path, text, separator, header, number))
    raise DataError(f"{path} has no header row with {expected}. {_start_of(text)}")


def read_table_by_rows(
    path: Path, key_tests: Sequence[Callable[[str], bool]], titles: Sequence[str], expected: str
) -> tuple[Table, Callable[[str], bool]]:
    """Return a table with custom column titles, and the first of `key_tests` that a cell of it passes.

    The header is the nearest row above that cell with one of `titles` over it, or else simply the nearest.
    JSON Lines have their titles in each row. `expected` describes a row in errors.
    """
    text = read_text(path)
    is_json = re.match(r'\s*\{\s*"', text)
    for is_key in key_tests:
        if table := _json_table(path, text, is_key) if is_json else _above_key(path, text, is_key, titles):
            return table, is_key
    raise DataError(f"{path} has no header row followed by rows with {expected}. {_start_of(text)}")


def _json_table(path: Path, text: str, is_key: Callable[[str], bool]) -> Table | None:
    """Return JSON Lines as a table, unless the first has no key. A value that is not a string stays JSON."""
    records = []
    for line, source in enumerate(text.split("\n"), start=1):
        if source.strip():
            items = json_object(path, line, source).items()
            row = {key: cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False) for key, cell in items}
            records.append((line, row))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = ((line, [record.get(key, "").strip() for key in header]) for line, record in records)
    return Table(header, rows) if any(map(is_key, records[0][1].values())) else None


def json_object(path: Path, line: int, source: str) -> dict[str, Any]:
    """Return the object on a line of a JSON Lines file."""
    try:
        return msgspec.json.decode(source, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise DataError(f"{path}, line {line:,}: JSON Lines need one object on each line ({error}).") from None


def _above_key(path: Path, text: str, is_key: Callable[[str], bool], titles: Sequence[str]) -> Table | None:
    usual = set(map(plain_name, titles))
    lines = _first_lines(text)
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            row = _cells(line, separator)
            key = next((place for place, cell in enumerate(row) if is_key(cell)), None)
            if key is None or sum(map(bool, row)) < 2:
                continue
            above = [(at, _cells(lines[at], separator)) for at in reversed(range(number))]
            above = [(at, cells) for at, cells in above if len(cells) > key and sum(map(bool, cells)) > 1]
            above = [(at, cells) for at, cells in above if not _is_comment(cells)]
            if above:
                at, header = next((each for each in above if plain_name(each[1][key]) in usual), above[0])
                if any(map(is_key, header)):
                    raise DataError(f"{path} has no header row. Put one above its first row, such as file,label.")
                return Table(header, _rows(path, text, separator, header, at + 1), separator)
    return None


def _first_lines(text: str) -> list[str]:
    return list(islice(io.StringIO(text[:1_000_000]), _TITLE_LINES))


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    return []


def _start_of(text: str) -> str:
    first = text.lstrip()[:80].partition("\n")[0]
    return f"It starts with {first!r}." if first else "It is empty."


def find_column(path: Path, header: list[str], *names: str) -> int | None:
    """Return the index of the first of `names` that the header has, or None."""
    for name in names:
        places = [place for place, title in enumerate(header) if plain_name(title) == plain_name(name)]
        if len(places) > 1:
            raise DataError(f"{path} has {len(places)} columns called {header[places[0]]!r}. Keep one.")
        if places:
            return places[0]
    return None


def _rows(path: Path, text: str, separator: str, header: list[str], header_line: int) -> Iterator[TableRow]:
    lines = (match.group() for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
    reader = csv.reader(islice(lines, header_line, None), delimiter=separator, skipinitialspace=True)
    width = max(place for place, title in enumerate(header, start=1) if title)
    line = header_line
    try:
        for raw in reader:
            start, line = line + 1, header_line + reader.line_num
            cells = [cell.strip() for cell in raw]
            if not any(cells) or cells == header or _is_comment(cells):
                continue
            # A multi-line cell with a whole row's separators means that an unclosed quote merged several rows.
            if line > start and any(cell.count(separator) >= width - 1 for cell in cells):
                raise row_error(path, start, "a quotation mark is never closed. Remove or close it.")
            if any(cells[len(header) :]):
                problem = f"it has {len(cells)} cells under {len(header)} titles."
                raise row_error(path, start, f"{problem} Put quotes round a cell that holds {separator!r}.")
            yield start, (cells + [""] * (len(header) - len(cells)))[: len(header)]
    except csv.Error as error:
        raise row_error(path, line + 1, f"{error}. Look for an unclosed quotation mark.") from None


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") or (cells[0].startswith(("#", "```")) and not any(cells[1:]))
