"""Read a table of images: find each row's file, by its path or its id, and its split, group and label cells."""

import os
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from gpubench.datasets.formats.images import IMAGE_SUFFIXES
from gpubench.datasets.formats.tables import TableRow, find_column, read_table_by_rows, row_error
from gpubench.datasets.locate import as_text, is_hidden
from gpubench.datasets.parts import parts_named_in
from gpubench.datasets.table.columns import ID_TITLES, MAX_LABELS, Column, label_columns, read_groups, read_parts
from gpubench.errors import DataError, first_few

_FILE_TITLES = ("file", "file name", "file path", "path", "image", "image path", "image name", "picture")
_LABEL_TITLES = ("label", "class", "target", "labels", "finding labels")
_FIRST_ROWS = 1_000  # if an image of theirs is missing, a long table is refused without reading the rest
_ROW = "an image's file, such as 1.jpg, or the id of one in a folder beside it, and its label"
_DEPTH = 3  # as in images_001/images/cat/1.jpg
_MAX_FOLDERS = 100_000


@dataclass(frozen=True)
class ImageTable:
    """A table's contents. `names`, `parts` and `groups` have an entry for each row."""

    separator: str
    names: list[str]  # of the images, relative to the table unless they are absolute
    parts: list[str]  # all UNSPLIT if the table does not split itself
    groups: list[str] | None
    labels: list[Column]
    notes: dict[str, str]


def read_listing(path: Path, skip_missing: bool = True) -> ImageTable:
    """Return the table's contents, without opening any image."""
    finder = _ImageFinder(path)
    table, is_key = read_table_by_rows(path, (finder.is_path, finder.is_id), _FILE_TITLES + ID_TITLES, _ROW)
    if not (rows := list(islice(table.rows, _FIRST_ROWS))):
        raise DataError(f"{path} has no rows below its header. List an image's file and its label in each.")
    columns = _columns(path, table.header, rows)
    paths = (place for _, cells in rows for place, cell in enumerate(cells) if is_key(cell))
    place = finder.id_column(columns) if is_key == finder.is_id else next(paths, 0)
    if len(rows) == _FIRST_ROWS:
        if not skip_missing:
            finder.locate(columns[place], skip_missing)
        columns = _columns(path, table.header, [*rows, *table.rows])
    images, named = columns[place], find_column(path, table.header, *_LABEL_TITLES)
    names, labels = finder.locate(images, skip_missing), [] if named is None or named == place else [columns[named]]
    free = [column for column in columns if column.title and column not in (images, *labels)]
    parts, free = read_parts(free, bool(labels), names)
    groups, free = read_groups(free, bool(labels), names)
    labels = labels or label_columns(free, columns[place:])
    if not 0 < len({column.title for column in labels}) == len(labels) <= MAX_LABELS:
        raise DataError(
            f"{path} has {len(labels):,} label columns among {first_few(filter(None, table.header))}. It needs one "
            f"titled label, or up to {MAX_LABELS:,} columns of 0 and 1 with a different title each."
        )
    _check_rows(images, names, parts, groups)
    unread = first_few(column.title for column in free if column not in labels)
    notes = {"unread-columns": f"These columns of the table are not used: {unread}."} if unread else {}
    return ImageTable(table.separator, names, parts, groups, labels, notes)


def _columns(path: Path, header: list[str], rows: list[TableRow]) -> list[Column]:
    lines = [line for line, _ in rows]
    return [Column(path, title, lines, [cells[place] for _, cells in rows]) for place, title in enumerate(header)]


def _check_rows(images: Column, names: list[str], parts: list[str], groups: list[str] | None) -> None:
    """Refuse an image that is listed twice, and a group that is in two splits."""
    path, lines, first_lines, first_rows = images.path, images.lines, dict[str, int](), dict[str, int]()
    for line, name in zip(lines, names, strict=True):
        if (first := first_lines.setdefault(os.path.normpath(path.parent / name), line)) != line:
            advice = "Keep one row; for several labels, give each label a column of 0 and 1."
            raise row_error(path, line, f"{name} is in row {first} too. {advice}")
    for row, group in enumerate(groups or ()):
        if parts[first := first_rows.setdefault(group, row)] != parts[row]:
            problem = f"group {group!r} is in two splits: {parts[row]} here, and {parts[first]} in row {lines[first]}."
            advice = "That would inflate the score. Keep each group in one split, or remove the split column."
            raise row_error(path, lines[row], f"{problem} {advice}")


class _ImageFinder:
    """Finds a table's images, in its folder and below."""

    def __init__(self, table: Path) -> None:
        self.table, self.folder = table, table.parent

    def is_path(self, cell: str) -> bool:
        return cell.lower().endswith(IMAGE_SUFFIXES) or self._exists(cell)

    def is_id(self, cell: str) -> bool:
        return cell.replace("\\", "/") in self._by_ending

    def id_column(self, columns: list[Column]) -> int:
        """Return the column that names the most images. Beside 0.jpg and 1.jpg, classes and row numbers name some."""
        counts = [sum(map(self.is_id, set(column.cells))) for column in columns]
        likely = [place for place, count in enumerate(counts) if 2 * count > max(counts) and columns[place].title]
        titled = [place for place in likely if re.search("image|img|file|photo|picture|^id", columns[place].name)]
        if len(found := titled or likely) != 1:
            raise DataError(f"It is not clear which column of {self.table} has the images' ids. Title it 'file'.")
        return found[0]

    def locate(self, images: Column, skip_missing: bool) -> list[str]:
        """Return each cell's path, relative to the table unless it is absolute.

        Images are searched for only if no path exists, so that a lost one is never replaced by another of its name.
        """
        names = [cell if "\\" in cell and self._exists(cell) else cell.replace("\\", "/") for cell in images.filled()]
        if not any(map(self._exists, names)):
            inside = [name.removeprefix(f"{self.folder.name}/") for name in names]  # as in CheXpert
            names = inside if any(map(self._exists, inside)) else list(map(self._look_up, names))
        for line, name in zip(images.lines, names, strict=True):
            if not (skip_missing or self._exists(name)):
                rule = "A path is absolute, or relative to the table; an id names an image in a folder beside it."
                skip = "To leave such rows out, use --skip-damaged."
                raise row_error(self.table, line, f"The image {as_text(self.folder / name)} is missing. {rule} {skip}")
        return names

    def _exists(self, name: str | Path) -> bool:
        # A Path apiece is slow, and Path.is_file raises for a name that is too long.
        return os.path.isfile(os.path.join(self.folder, name))  # noqa: PTH113, PTH118

    def _look_up(self, name: str) -> str:
        found = self._by_ending.get(name, [name])
        if len(found) > 1:
            raise DataError(
                f"In {self.table}, {name!r} could be any of {first_few(sorted(found))}. Give each image's path."
            )
        return found[0]

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """The paths of the images below the table's folder, by each way to end them: a/1.jpg, a/1, 1.jpg and 1."""
        found = defaultdict(list)
        for parent, folders, files in islice(os.walk(self.folder, followlinks=True), _MAX_FOLDERS):
            above = Path(parent).relative_to(self.folder).parts
            below = folders if len(above) < _DEPTH else ()
            folders[:] = [name for name in below if self._is_searched(Path(parent, name))]
            for file in (file for file in files if file[0] != "." and file.lower().endswith(IMAGE_SUFFIXES)):
                endings = ["/".join((*above[start:], file)) for start in range(len(above) + 1)]
                for ending in endings:
                    found[ending].append(endings[0])
                    found[posixpath.splitext(ending)[0]].append(endings[0])
        return dict(found)

    def _is_searched(self, folder: Path) -> bool:
        """Return whether to search a folder: not if it is hidden, has its own copy of the table, or is another part's.

        Competitions number each part's images anew, so test_images repeats the names in train.csv.
        """
        if is_hidden(folder.name) or self._exists(folder.absolute() / self.table.name):
            return False
        ours, theirs = parts_named_in(self.table.stem), parts_named_in(folder.name)
        return not ours or not theirs or ("test" in ours) == ("test" in theirs)
