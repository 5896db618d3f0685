"""Tell what a table's columns are for, so that its split and its groups are not read as labels."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from gpubench.datasets.formats.tables import plain_name, row_error
from gpubench.datasets.parts import PART_NAMES, UNSPLIT, parts_named_in
from gpubench.errors import DataError, first_few

MAX_LABELS = 1_000
TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
ID_TITLES = ("id", "image id", "id code", "index", "row", "unnamed 0")
_SPLIT_TITLE = re.compile(r"(data|dataset|eval|traintest)?(splits?|partition|set|subset)")
_FLAG_TITLE = re.compile(rf"(is|in|for)?({'|'.join(PART_NAMES)})(set|split|img|image)?")
_FOLD_TITLE = re.compile(r"(k|cv|strat)?folds?(id|number)?")
_GROUPS = ("group", "patient", "subject", "participant", "person", "case", "lesion", "study", "video")  # widest first
_GROUP_TITLES = [f"{group} {ending}" for group in _GROUPS for ending in ("", "id", "number")]
_PATIENT_FOLDER = re.compile(r"(?:^|/)(patient[-_ ]?[0-9]+)/", re.IGNORECASE)
_FEW_VALUES = 6  # a column of more is no split, even if it has the words train and test
_NO_VALUE = ("", "nan", "n/a", "#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b\x7f]")  # those that are not white space


@dataclass(frozen=True, eq=False)
class Column:
    path: Path
    title: str
    lines: list[int]  # each cell's line in the file
    cells: list[str]

    @property
    def name(self) -> str:
        return plain_name(self.title)

    @cached_property
    def values(self) -> set[str]:
        """The different cells, with words such as yes and false as 1 and 0."""
        return {TRUTH.get(cell.lower(), cell) for cell in set(self.cells)}

    def error(self, cell: str, problem: str) -> DataError:
        """Return the error for the first row that has this cell."""
        return row_error(self.path, self.lines[self.cells.index(cell)], f"{cell!r} under {self.title!r} {problem}")

    def filled(self) -> list[str]:
        """Return the cells, each of which must have a value."""
        for cell in self.cells:
            if cell.casefold() in _NO_VALUE or _CONTROL.search(cell):
                problem = "has a control character" if _CONTROL.search(cell) else "is empty or stands for no value"
                raise self.error(cell, f"{problem}. Correct it, or remove the row.")
        return self.cells


def read_parts(free: list[Column], labelled: bool, names: list[str]) -> tuple[list[str], list[Column]]:
    """Return each row's split, by the `free` columns or else by the images' folders, and the columns that are left.

    `labelled` says that the table has a column titled as the label. As with class folders, a table of one part is
    split again, and without a test part the valid part is the test.
    """
    titled = {column: flag for column in free if (flag := _FLAG_TITLE.fullmatch(column.name))}
    flags = {column: PART_NAMES[flag[2]] for column, flag in titled.items() if column.values <= {"0", "1"}}
    worded = [column for column in free if _SPLIT_TITLE.fullmatch(column.name) or _names_parts(column.values)]
    folds = [column for column in free if _FOLD_TITLE.fullmatch(column.name)]
    if not labelled and (bare := [column for column in flags if column.name in PART_NAMES]):
        raise DataError(
            f"The column {bare[0].title!r} of {bare[0].path} could mark the split, or be a label. Title it "
            f"is_{bare[0].name} for the one, or has_{bare[0].name} for the other."
        )
    parts = _worded(worded) if worded else _flagged(flags) if flags else _by_folder(names)
    present, left = set(parts), [column for column in free if column not in (*flags, *worded, *folds)]
    if len(present) == 1 and folds and not worded and not flags:
        raise DataError(
            f"{folds[0].path} has folds, under {folds[0].title!r}, and does not say which to test on. Add a column "
            "titled split, of train, valid and test; or remove the folds to have the rows split anew."
        )
    if len(present) == 1:
        return [UNSPLIT] * len(parts), left
    return ["test" if part == "valid" and "test" not in present else part for part in parts], left


def _names_parts(values: set[str]) -> bool:
    if len(values) > _FEW_VALUES:
        return False
    several = len({part for value in values for part in parts_named_in(value)}) > 1
    return several or all(plain_name(value) in PART_NAMES for value in values)


def _worded(columns: list[Column]) -> list[str]:
    """Return the part that each row names."""
    column, *others = [column for column in columns if column.name == "split"] or columns
    if others:
        several = first_few(repr(each.title) for each in (column, *others))
        raise DataError(f"Each of the columns {several} of {column.path} could be the split. Title that one split.")
    parts = {cell: PART_NAMES.get(plain_name(cell), "") for cell in dict.fromkeys(column.filled())}
    if odd := [cell for cell, part in parts.items() if not part]:
        raise column.error(odd[0], "is not train, valid or test. If the column is not the split, rename or remove it.")
    return [parts[cell] for cell in column.cells]


def _flagged(flags: dict[Column, str]) -> list[str]:
    """Return the part whose flag each row has. Rows without one are of the part that has no column."""
    rest, parts = [part for part in ("train", "test", "valid") if part not in flags.values()][:1], []
    first = next(iter(flags))
    for row, line in enumerate(first.lines):
        cells = ((column.cells[row].lower(), part) for column, part in flags.items())
        if len(marked := [part for cell, part in cells if TRUTH.get(cell, cell) == "1"] or rest) != 1:
            raise row_error(first.path, line, f"it is marked as {' and '.join(marked) or 'no part'}. Mark one part.")
        parts.append(marked[0])
    return parts


def _by_folder(names: list[str]) -> list[str]:
    """Return the part that each image's folders name, as in train/cat/1.jpg, if they name one for all."""
    folders = [name.rpartition("/")[0].lower() for name in names]
    steps = {folder: folder.split("/") for folder in set(folders)}
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*steps.values(), strict=False))))
    parts = {}
    for folder, levels in steps.items():
        named = (found.pop() for step in levels[shared:] if len(found := parts_named_in(step)) == 1)
        parts[folder] = next(named, "")
    return [parts[folder] for folder in folders] if all(parts.values()) else [UNSPLIT] * len(names)


def read_groups(free: list[Column], labelled: bool, names: list[str]) -> tuple[list[str] | None, list[Column]]:
    """Return each row's group, and the columns that are left. A table's last free column is its label instead.

    The widest group column decides, or else a folder such as patient00001. Spellings are normalised to match.
    """
    found = [column for title in _GROUP_TITLES for column in free if column.name == plain_name(title)]
    if not labelled:
        # Among label columns, one of 0 and 1 is a label too, as `person` is among the objects in a photograph.
        found = [column for column in found if column.name not in _GROUPS or column.values - {"0", "1", "0.0", "1.0"}]
        found = found[: len(free) - 1]
    cells = found[0].filled() if found else [match[1] for name in names if (match := _PATIENT_FOLDER.search(name))]
    groups = [" ".join(unicodedata.normalize("NFKC", cell).casefold().split()) for cell in cells]
    return groups if len(groups) == len(names) else None, [column for column in free if column not in found]


def label_columns(free: list[Column], after: list[Column]) -> list[Column]:
    """Return the `free` columns that come `after` the images, or else those before. Row numbers are not labels."""
    free = [column for column in free if column.name not in map(plain_name, ID_TITLES)] or free
    labels = [column for column in free if column in after] or free
    # Text beside two or more columns of 0 and 1 is a remark.
    numeric = [each for each in labels if each.values & {"0", "1"} or not any(map(str.isalpha, "".join(each.values)))]
    return numeric if len(numeric) > 1 and all(column.values <= {"0", "1", ""} for column in numeric) else labels
