"""Read and write predictions files: a row per image and a column per class. Other frameworks can write them too."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from gpubench.datasets.formats.tables import find_column, plain_name, read_table, row_error
from gpubench.errors import DataError
from gpubench.storage.atomic import replacing

EXACT_CELLS = 5_000_000  # a larger table is rounded, which takes a third off its size
_DIGITS = 9  # as many as the float32 outputs that the probabilities came from
_NAME_TITLES = ("image", "image index", "image name", "image id", "file name", "file", "path", "name", "id")
_PREFIXES = r"(prob(?:a|s|ability)?|pred(?:iction|icted)?|score|logits?|p)"
_ESCAPED = ("=", "+", "-", "@", "#", "\t", "\r", "'")  # the starts of formulas and comments, and the escape itself


@dataclass(frozen=True)
class Predictions:
    places: np.ndarray  # int64 [n], ascending: each row's index in the known names
    scores: np.ndarray  # float64 [n, classes]
    logits: bool  # whether the columns are titled as logits


def write_predictions(
    path: Path,
    names: Sequence[str] | np.ndarray,
    classes: Sequence[str],
    probabilities: np.ndarray,
    title: str = "image",
) -> None:
    """Write [n, classes] numbers as CSV, every digit kept up to EXACT_CELLS of them. `title` heads the names."""
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(_text_cells([title, *classes]) + b"\n")
        for name, row in zip(names, probabilities, strict=True):
            values = row if probabilities.size <= EXACT_CELLS else _rounded(row)
            # JSON numbers are valid in CSV, and msgspec formats them much faster than repr.
            file.write(b"%s,%s\n" % (_text_cells([name]), msgspec.json.encode(values.tolist())[1:-1]))


def read_predictions(
    path: Path, names: Sequence[str], classes: Sequence[str], key: Callable[[str], str] = str
) -> Predictions:
    """Read a predictions file, matching its rows to `names` (compared through `key`) and columns to `classes`."""
    expected = f"an image column (titled image or Image Index) and a column per class, such as {classes[0]}"
    table = read_table(path, lambda cells: _is_header(cells, classes), expected)
    name_column = find_column(path, table.header, *_NAME_TITLES) or 0
    columns, logits = _class_columns(path, table.header, classes)
    known = {key(name): place for place, name in enumerate(names)}
    rows: dict[int, tuple[int, np.ndarray]] = {}
    for line, cells in table.rows:
        name = cells[name_column].removeprefix("'")
        place = known.get(key(name))
        if place is None:
            raise row_error(path, line, f"the label table has no image {name!r}; its names are like {names[0]}.")
        if place in rows:
            raise row_error(path, line, f"{name} is also in row {rows[place][0]}. Keep one row per image.")
        values = [_number(cells[column]) for column in columns]
        for column, value in zip(columns, values, strict=True):
            if not math.isfinite(value):
                problem = f"{table.header[column]} of {name} is {cells[column]!r}, not a finite number."
                raise row_error(path, line, f"{problem} Correct it, or delete the row.")
        rows[place] = line, np.array(values)
    if not rows:
        raise DataError(f"{path} has a header but no rows.")
    places = sorted(rows)
    return Predictions(np.array(places), np.array([rows[place][1] for place in places]), logits)


def _is_header(cells: list[str], classes: Sequence[str]) -> bool:
    """Return whether a row is the header. The name column may be untitled, as pandas and R write it."""
    titles = [plain_name(cell) for cell in cells]
    untitled = not cells[0] and all(any(plain_name(name) in title for title in titles) for name in classes)
    return untitled or any(plain_name(name) in titles for name in _NAME_TITLES)


def _text_cells(texts: Sequence[str]) -> bytes:
    """Return CSV cells, with a leading apostrophe on any that a spreadsheet would read as a formula."""
    line = io.StringIO()
    csv.writer(line).writerow("'" + text if text.startswith(_ESCAPED) else text for text in texts)
    return line.getvalue().removesuffix("\r\n").encode(errors="backslashreplace")


def _rounded(row: np.ndarray) -> np.ndarray:
    """Round probabilities below 0.5 to _DIGITS significant digits.

    Larger ones are kept exact, because values near 1 differ only in their last digits.
    """
    scale = 10.0 ** (_DIGITS - 1 - np.floor(np.log10(np.maximum(abs(row), 1e-290), dtype=np.float64)))
    return np.where(row < 0.5, np.round(row * scale) / scale, row)


def _class_columns(path: Path, header: list[str], classes: Sequence[str]) -> tuple[list[int], bool]:
    """Return each class's column index, and whether all are titled as logits."""
    titles = [plain_name(title) for title in header]
    columns, kinds = [], []
    for name in classes:
        marked = re.compile(f"{_PREFIXES}{plain_name(name)}|{plain_name(name)}{_PREFIXES}")
        # Prefer marked columns: beside prob_Mass, a plain Mass column is the true label.
        found = [at for at, title in enumerate(titles) if marked.fullmatch(title)]
        found = found or [at for at, title in enumerate(titles) if title == plain_name(name)]
        if len(found) != 1:
            count = f"{len(found)} columns" if found else "no column"
            raise DataError(f"{path} has {count} for {name}. Every class needs one, titled like {name} or prob_{name}.")
        columns += found
        kinds.append(titles[found[0]].replace(plain_name(name), "", 1))
        if kinds[-1] != kinds[0]:
            raise DataError(
                f"{path} titles its scores in two ways, {header[columns[0]]!r} and {header[columns[-1]]!r}, "
                "so one may be a label or on another scale. Title every class's scores alike."
            )
    return columns, kinds[0].startswith("logit")


def _number(cell: str) -> float:
    """Parse a number, allowing a decimal comma or a percent sign. Return NaN for anything else."""
    text = cell.removeprefix("'").replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1) if "_" not in text else math.nan
    except ValueError:
        return math.nan
