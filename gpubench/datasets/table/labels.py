"""Turn a table's label cells into a task and its targets: class names, lists of labels, or numbers."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import Literal

import numpy as np
from msgspec.structs import replace

from gpubench.dataset_info import ArraySpec, Task
from gpubench.datasets.table.columns import MAX_LABELS, TRUTH, Column
from gpubench.datasets.table.listing import ImageTable
from gpubench.datasets.targets import NO_CLASS, Reading, named_classes, reading_of, task_for_targets
from gpubench.errors import DataError, first_few

_WHOLE = re.compile(r"[+-]?[0-9]{1,18}")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_AMOUNT = re.compile(r"[-+\u2212($€£¥ ]*[0-9][0-9.,' \u00a0\u202f]*[-)%$€£¥ \u00a0]*")  # a number, formatted or not
_SEPARATORS = "|;,+/ "
_PLURAL_TITLES = ("labels", "tags", "classes", "categories", "genres", "findings", "attributes")
_BRACKETS = re.compile(r"\[(.*)\]")  # a list as Python or JSON writes it
_COUNT = re.compile(r"0|[1-9][0-9]*")
_THOUSANDS = re.compile(r"[0-9]{1,3}([ ,][0-9]{3})+")


def read_labels(listing: ImageTable, loss: str | None) -> tuple[Task, np.ndarray, dict[str, str]]:
    """Return the task, each row's targets, and any warnings."""
    first, titles, reading = listing.labels[0], [column.title for column in listing.labels], reading_of(loss)
    source = f"The {'columns' if len(titles) > 1 else 'column'} {first_few(map(repr, titles))} of {first.path}"
    if len(titles) == 1 and reading != "values":
        cells = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in first.filled()]
        if absent := sorted(first.values.intersection(NO_CLASS)):
            raise first.error(absent[0], "stands for no label. Fill it in; if it is a class, give it another name.")
        amounts = 2 * sum(bool(_NUMBER.fullmatch(cell) or _AMOUNT.fullmatch(cell)) for cell in cells) >= len(cells)
        flags = all(cell.lower() in TRUTH for cell in cells)
        if reading != "classes" and (lists := _lists_in(first.name, set(cells), reading, amounts or flags, source)):
            return _listed([lists[cell] for cell in cells], source)
        if reading == "classes" or not (amounts or reading == "labels"):
            return _named(cells, source)
    columns = [_numbers(column, listing.separator) for column in listing.labels]
    task, targets = task_for_targets(np.stack(columns, axis=1), loss, source)
    if task.multi_label or (task.kind == "classification" and len(titles) > 1):
        task = replace(task, class_names=titles)
    return task, targets, {}


def _named(cells: list[str], source: str) -> tuple[Task, np.ndarray, dict[str, str]]:
    """Return the classes that the cells name."""
    names, numbers, notes = _numbered(Counter(cells), source)
    if len(names) == len(cells) > 2:
        raise DataError(f"{source} differs in every row, so it holds no classes. Title the right column label.")
    return named_classes(names, source), np.array([numbers[cell] for cell in cells], np.int32), notes


def _lists_in(title: str, cells: set[str], reading: Reading, amounts: bool, source: str) -> dict[str, list[str]] | None:
    """Return the labels that each different cell lists, as "wet dark" does, or None for names such as "red fox".

    Cells that may be either are refused. `amounts` says that most cells could be numbers.
    """
    if all(map(_BRACKETS.fullmatch, cells)):
        lists = {cell: [item.strip("'\"") for item in _items(cell[1:-1], ",")] for cell in cells}
        if twice := sorted(cell for cell, items in lists.items() if len(set(items)) < len(items)):
            raise DataError(f"{source} has {twice[0]!r}, which is no list of labels. Give each value its own column.")
        return lists
    for separator in _SEPARATORS:
        lists = {cell: _items(cell, separator) for cell in cells}
        joined = sorted(cell for cell, items in lists.items() if len(items) > 1)
        verdict = _are_lists(lists, separator, amounts, title in _PLURAL_TITLES) if joined else "no"
        if verdict == "yes" or (reading == "labels" and joined and (verdict == "maybe" or not amounts)):
            return lists
        if verdict == "maybe":
            single = "mse if each cell is a number" if amounts else "cross-entropy if each cell is one class"
            raise DataError(
                f"{source} has cells such as {joined[0]!r}, which could list several labels. Use --loss "
                f"binary-cross-entropy if they do, or --loss {single}."
            )
    return {cell: [cell] for cell in cells} if reading == "labels" and not amounts else None


def _are_lists(
    lists: dict[str, list[str]], separator: str, amounts: bool, plural: bool
) -> Literal["yes", "maybe", "no"]:
    """Return whether the cells, split at `separator`, list labels. `plural`: the title is one such as "tags"."""
    names = {item for items in lists.values() for item in items}
    all_alone, shared = names <= lists.keys(), len(names) < sum(map(len, lists.values()))
    if amounts:
        thousands = all(_THOUSANDS.fullmatch(cell) for cell, items in lists.items() if len(items) > 1)
        if thousands or not all(map(_COUNT.fullmatch, names)):
            return "no"
        return "yes" if separator in "|; " else "maybe" if all_alone or plural else "no"  # 1,5 may be a decimal
    marked = separator in "|;" and shared
    varied = len(set(map(len, lists.values()))) > 1  # cells of one length may be a hierarchy, as in bird|wren
    if (marked and varied) or (all_alone and separator in ", "):
        return "yes"
    return "maybe" if marked or (plural and shared) or _combined(lists, names) else "no"


def _items(cell: str, separator: str) -> list[str]:
    return [item.strip() for item in cell.split(separator) if item.strip()]


def _combined(lists: dict[str, list[str]], names: set[str]) -> bool:
    """Return whether the cells look like combinations: they outnumber their words, or one is two others joined."""
    sets = {frozenset(items) for items in lists.values()}
    return len(sets) > len(names) or any(
        whole - {item} in sets and (len(whole) > 2 or frozenset([item]) in sets) for whole in sets for item in whole
    )


def _listed(lists: list[list[str]], source: str) -> tuple[Task, np.ndarray, dict[str, str]]:
    """Return the labels that the rows list, as columns of 0 and 1."""
    names, numbers, notes = _numbered(Counter(name for row in lists for name in row), source)
    if not 0 < len(names) <= MAX_LABELS:
        raise DataError(f"{source} lists {len(names):,} different labels; it needs 1 to {MAX_LABELS:,}.")
    labels = np.zeros((len(lists), len(names)), np.uint8)
    for row, listed in enumerate(lists):
        labels[row, [numbers[name] for name in listed]] = 1
    task = Task(targets=ArraySpec((len(names),), "uint8"), outputs=len(names), loss="sigmoid", class_names=names)
    return task, labels, notes


def _numbered(counts: Counter[str], source: str) -> tuple[list[str], dict[str, int], dict[str, str]]:
    """Return the sorted names, each spelling's number and any warning. Variants such as Fox and fox. are one."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for name, _ in counts.most_common():
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    merged = {folded: " = ".join(names) for folded, names in spellings.items() if len(names) > 1}
    if letters := [folded for folded in merged if len(folded) <= 2 and folded not in ("no", "ok")]:
        raise DataError(
            f"{source} has {' and '.join(map(repr, spellings[letters[0]]))}, which could be one class or, as letters "
            "and symbols are, several. Spell them alike, or give them names that differ in more than case."
        )
    numeric = all(_WHOLE.fullmatch(names[0]) for names in spellings.values())
    order = sorted(spellings, key=int if numeric else lambda folded: spellings[folded][0].casefold())
    numbers = {name: number for number, folded in enumerate(order) for name in spellings[folded]}
    message = (
        f"Labels that differ only in letter case, width or a final period are one class: {first_few(merged.values())}."
    )
    return [spellings[folded][0] for folded in order], numbers, {"merged-classes": message} if merged else {}


def _numbers(column: Column, separator: str) -> np.ndarray:
    """Return a column as int64 if it is written in whole numbers, else as floats. A decimal comma is understood."""
    cells = [TRUTH.get(cell.lower(), cell.replace("\u2212", "-")) for cell in column.filled()]
    if all(map(_WHOLE.fullmatch, cells)):
        return np.array(list(map(int, cells)), np.int64)
    decimal_commas = any("," in cell and not _MAYBE_THOUSANDS.fullmatch(cell) for cell in cells)
    decimal_commas &= not any("." in cell for cell in cells)
    thousands_points = _may_have_thousands_points(cells, separator)
    for written, cell in zip(column.cells, cells, strict=True):
        if not _NUMBER.fullmatch(cell) or abs(float(cell.replace(",", "."))) > np.finfo(np.float32).max.item():
            advice = "Correct it, or title the one column to predict label. For class names, use --loss cross-entropy."
            raise column.error(written, f"is not a plain number, such as -1234.5, that float32 can hold. {advice}")
        if ("," in cell and not decimal_commas) or (thousands_points and "." in cell):
            advice = "Write thousands as in 1234, and decimals as in 1.2340."
            raise column.error(written, f"has a mark that could stand for thousands or decimals. {advice}")
    return np.array([float(cell.replace(",", ".")) for cell in cells])


def _may_have_thousands_points(cells: list[str], separator: str) -> bool:
    """Return whether every point is followed by three digits, and something more suggests that it marks thousands.

    Spreadsheets separate by semicolons where the decimal mark is a comma. And a program that writes 980 and not
    980.000 would drop the 0 of 1.250.
    """
    pointed, whole = [cell for cell in cells if "." in cell], [cell for cell in cells if _WHOLE.fullmatch(cell)]
    if not all(map(_MAYBE_THOUSANDS.fullmatch, pointed)):
        return False
    padded = bool(whole) and any(cell.endswith("0") for cell in pointed)
    return separator == ";" or padded or any(abs(int(cell)) >= 10 for cell in whole)
