"""Read a table of images: each row's file, split, group and label cells."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from gpubench.datasets.formats.tables import TRUTH, TableRow, find_column, plain_name, read_table_by_rows, row_error
from gpubench.datasets.locate import as_text
from gpubench.datasets.table import splits
from gpubench.datasets.table.images import ImageFinder
from gpubench.errors import DataError, first_few

MAX_LABEL_COLUMNS = 1_000
_FILE_TITLES = ("file", "file name", "file path", "path", "image", "image path", "image name", "picture")
_ID_TITLES = ("id", "image id", "id code", "index", "row", "unnamed 0")
_LABEL_TITLES = ("label", "class", "target", "labels", "finding labels")
_FIRST_ROWS = 1_000  # if all of their images are missing, a long table is refused without reading the rest
_ROW = "an image's file, such as 1.jpg, or the id of one in a folder beside it, and its label"
_NO_VALUE = ("nan", "n/a", "#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b\x7f]")  # those that are not white space


@dataclass(frozen=True)
class ImageTable:
    """A table's contents. Each list has an entry for each row."""

    path: Path
    separator: str
    lines: list[int]
    names: list[str]  # of the images, relative to the table unless they are absolute
    files: list[Path]
    parts: list[str]  # all UNSPLIT if the table does not split itself
    groups: list[str] | None
    labels: list[tuple[str, list[str]]]  # each label column's title and cells
    notes: dict[str, str]


def read_listing(path: Path, skip_missing: bool = True) -> ImageTable:
    """Return the table's contents, without opening any image."""
    finder = ImageFinder(path)
    table, is_key = read_table_by_rows(path, (finder.is_path, finder.is_id), _FILE_TITLES + _ID_TITLES, _ROW)
    header, rows = table.header, list(islice(table.rows, _FIRST_ROWS))
    if not rows:
        raise DataError(f"{path} has no rows below its header. List an image's file and its label in each.")
    column = partial(_filled_column, path, header, rows)
    paths = (place for _, cells in rows for place, cell in enumerate(cells) if is_key(cell))
    images = _id_column(path, header, rows, is_key) if is_key == finder.is_id else next(paths, 0)
    rows += table.rows if skip_missing else ()  # with --skip-damaged, one image in any row is enough
    if len(rows) >= _FIRST_ROWS and not finder.any_exists(finder.locate(column(images))):
        more = f" So are those of all the first {len(rows):,} rows."
        raise missing_image(path, rows[0][0], path.parent / rows[0][1][images], more)
    rows += table.rows
    lines, names = [line for line, _ in rows], finder.locate(column(images))
    named = find_column(path, header, *_LABEL_TITLES)
    labelled = named not in (None, images)
    free = [place for place, title in enumerate(header) if title and place not in (images, named)]

    def raw_column(place: int) -> list[str]:
        return [cells[place] for _, cells in rows]

    split = splits.split_columns(path, header, free, raw_column, labelled)
    free = [place for place in free if place not in split]
    group = splits.group_columns(path, header, free, raw_column, labelled)
    free = [place for place in free if place not in group]
    labels = [named] if named is not None and labelled else _label_columns(path, header, rows, free, images)
    unread = first_few(header[place] for place in free if place not in labels)
    listing = ImageTable(
        path=path,
        separator=table.separator,
        lines=lines,
        names=names,
        files=[path.parent / name for name in names],
        parts=splits.read_parts(path, header, split, column, lines, names),
        groups=splits.read_groups(column(group[0]) if group else None, names),
        labels=[(header[place], column(place)) for place in labels],
        notes={"unread-columns": f"These columns of the table are not used: {unread}."} if unread else {},
    )
    _check_listed_once(listing)
    _check_groups(listing)
    return listing


def missing_image(path: Path, line: int, file: Path, more: str) -> DataError:
    rule = "A path is absolute, or relative to the table; an id is the name of an image in a folder beside it."
    return row_error(path, line, f"The image {as_text(file)} is missing.{more} {rule}")


def _id_column(path: Path, header: list[str], rows: list[TableRow], is_id: Callable[[str], bool]) -> int:
    """Return the column that names the most images. Beside 0.jpg and 1.jpg, classes and row numbers name some too."""
    counts = [sum(map(is_id, {cells[place] for _, cells in rows})) for place in range(len(header))]
    likely = [place for place, count in enumerate(counts) if 2 * count > max(counts) and header[place]]
    titled = [place for place in likely if re.search("image|img|file|photo|picture|^id", plain_name(header[place]))]
    if len(found := titled or likely) != 1:
        raise DataError(f"It is not clear which column of {path} has the images' ids. Title that column 'file'.")
    return found[0]


def _label_columns(path: Path, header: list[str], rows: list[TableRow], free: list[int], images: int) -> list[int]:
    """Return the columns after the images, or else those before them. Row numbers are not labels."""
    ids = set(map(plain_name, _ID_TITLES))
    free = [place for place in free if plain_name(header[place]) not in ids] or free
    labels = [place for place in free if place > images] or free
    if not labels:
        raise DataError(
            f"{path} has no label column, only {first_few(filter(None, header))}. Add one titled label, or a column "
            "of 0 and 1 for each label."
        )
    if len(labels) > MAX_LABEL_COLUMNS:
        raise DataError(f"{path} has {len(labels):,} label columns; the limit is {MAX_LABEL_COLUMNS:,}.")
    labels = _without_remarks(labels, rows)
    titles = [header[place] for place in labels]
    if twice := next((title for title in titles if titles.count(title) > 1), None):
        raise DataError(f"{path} has {titles.count(twice)} columns called {twice!r}. Keep one.")
    return labels


def _without_remarks(columns: list[int], rows: list[TableRow]) -> list[int]:
    """Return the columns, without text columns that stand beside two or more columns of 0 and 1."""
    values = {place: {TRUTH.get(cells[place].lower(), cells[place]) for _, cells in rows} for place in columns}
    numeric = [
        place for place in columns if values[place] & {"0", "1"} or not any(map(str.isalpha, "".join(values[place])))
    ]
    return numeric if len(numeric) > 1 and all(values[place] <= {"0", "1", ""} for place in numeric) else columns


def _filled_column(path: Path, header: list[str], rows: list[TableRow], place: int) -> list[str]:
    for line, cells in rows:
        if not (cell := cells[place]) or cell.casefold() in _NO_VALUE:
            problem = f"the cell under {header[place]!r} is {repr(cell) if cell else 'empty'}."
            raise row_error(path, line, f"{problem} Fill it in, or remove the row.")
        if _CONTROL.search(cell):
            raise row_error(path, line, f"{cell!r} under {header[place]!r} has a control character. Remove it.")
    return [cells[place] for _, cells in rows]


def _check_listed_once(listing: ImageTable) -> None:
    first_lines: dict[str, int] = {}
    for line, name, file in zip(listing.lines, listing.names, listing.files, strict=True):
        if (first := first_lines.setdefault(os.path.normpath(file), line)) != line:
            advice = "Keep one row; for several labels, give each label a column of 0 and 1."
            raise row_error(listing.path, line, f"{name} is in row {first} too. {advice}")


def _check_groups(listing: ImageTable) -> None:
    first_rows: dict[str, int] = {}
    for row, group in enumerate(listing.groups or ()):
        first = first_rows.setdefault(group, row)
        if listing.parts[first] != listing.parts[row]:
            raise row_error(
                listing.path,
                listing.lines[row],
                f"group {group!r} is in two splits: {listing.parts[row]} here, and {listing.parts[first]} in row "
                f"{listing.lines[first]}. That would inflate the score. Keep each group in one split, or remove the "
                "split column to have the groups split for you.",
            )
