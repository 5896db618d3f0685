"""Decide what task an array of targets stands for: classes, labels, regression, or a custom loss."""

from typing import Literal

import numpy as np

from gpubench.dataset_info import ArraySpec, Task
from gpubench.errors import DataError

MAX_CLASSES = 100_000
# How pandas, R, Python, SQL and people write a missing value. Letter case matters: "none" is often a class.
NO_CLASS = ("", "nan", "NaN", "<NA>", "NA", "N/A", "None", "null", "Null", "NULL", "\\N", "?")
_FEW_CLASSES = 20  # with fewer, numbers count as classes even if some are unused or rare

Reading = Literal["by-type", "classes", "labels", "values", "custom"]
Targets = tuple[Task, np.ndarray]  # a task without its inputs, and the targets as a split's `labels` hold them
_READINGS: dict[str | None, Reading] = {
    None: "by-type",
    "cross-entropy": "classes",
    "binary-cross-entropy": "labels",
    "mse": "values",
    "mae": "values",
}


def reading_of(loss: str | None) -> Reading:
    """Return how targets are read under --loss. Losses that read them alike share a cached pack."""
    return _READINGS.get(loss, "custom")


def task_for_targets(targets: np.ndarray, loss: str | None, source: str, *, complete: bool = True) -> Targets:
    """Return the task that the targets stand for, and the targets in the form that it takes.

    `targets` has a row for each example, and `source` names it in errors. `complete` is False for a sample, such
    as one batch, in which some classes may not occur.
    """
    reading = reading_of(loss)
    if targets.ndim == 0 or targets.size == 0:
        raise DataError(f"{source} has the shape {targets.shape}. It needs a target for each example.")
    if targets.ndim == 1:
        targets = targets[:, None]
    if targets.dtype.kind in "US" and targets.shape[1:] == (1,) and reading not in ("values", "labels"):
        names, numbers = np.unique(targets[:, 0], return_inverse=True)
        names = np.char.decode(names, "utf-8", "backslashreplace") if names.dtype.kind == "S" else names
        if absent := sorted(set(names.tolist()).intersection(NO_CLASS)):
            raise DataError(f"{source} has {absent[0]!r}, which stands for no label. Fill it in, or rename the class.")
        return named_classes(names.tolist(), source), numbers.astype(np.int32)
    if targets.dtype.kind not in "biuf":
        kind = "text" if targets.dtype.kind in "US" else targets.dtype
        raise DataError(f"{source} holds {kind}, and the loss needs real numbers. Convert it, or change --loss.")
    check_finite(targets, source)
    if reading == "values":
        return _regression(targets, source)
    if found := _classification(targets, reading, source, complete):
        return found
    if reading == "custom":
        values = targets.astype(np.int64) if targets.dtype.kind in "iu" else as_float32(targets, source)
        shape = values.shape[1:]
        return Task(kind="custom", targets=ArraySpec(shape, values.dtype.name), outputs=shape[-1], loss="own"), values
    if targets.shape[1:] != (1,) and targets.min() == -1 and np.isin(targets, (-1, 0, 1)).all():
        raise DataError(
            f"{source} has -1 among columns of 0 and 1, which often means uncertain. Choose what it counts as: replace "
            "it by 0 (absent) or 1 (present), or leave those rows out. To predict the numbers, use --loss mse."
        )
    if reading == "by-type" and targets.dtype.kind == "f":
        if doubt := _sign_of_classes(targets, complete):
            raise DataError(f"{source} {doubt}. To predict the numbers themselves, use --loss mse.")
        return _regression(targets, source)
    wanted = "columns of 0 and 1" if reading == "labels" else "classes"
    raise DataError(
        f"{source} has {_shape(targets)} from {targets.min():g} to {targets.max():g} for each example, which do not "
        f"look like {wanted}. To predict the numbers themselves, use --loss mse. If they are classes, give one for "
        f"each example, count them from 0 (up to {MAX_CLASSES:,} of them), and use --loss cross-entropy."
    )


def named_classes(names: list[str], source: str) -> Task:
    """Return the task of telling these classes apart."""
    if len(names) < 2:
        raise DataError(f"{source} has only the class {names[0]!r}. Training needs two or more.")
    if len(names) > MAX_CLASSES:
        raise DataError(f"{source} has {len(names):,} classes; the limit is {MAX_CLASSES:,}.")
    return Task(outputs=len(names), class_names=names)


def check_finite(values: np.ndarray, source: str, first_row: int = 0) -> None:
    """Refuse NaN and infinity, naming the first row that has one."""
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        place = np.unravel_index(np.argmin(finite), values.shape)
        problem = "NaN" if np.isnan(values[place]) else "infinity or a number too large for float32"
        raise DataError(f"{source} has {problem} in row {first_row + place[0]}. Fill it in, or leave the row out.")


def as_float32(values: np.ndarray, source: str, first_row: int = 0) -> np.ndarray:
    """Return the values as float32, all of them finite."""
    with np.errstate(over="ignore"):
        narrowed = values.astype(np.float32)
    check_finite(narrowed, source, first_row)
    return narrowed


def _shape(targets: np.ndarray) -> str:
    return f"{' x '.join(map(str, targets.shape[1:]))} value(s)"


def _sign_of_classes(values: np.ndarray, complete: bool) -> str:
    """Return why these floats may be classes, and how to say so, or "" if they are plainly amounts.

    Ratings and ages look the same as classes that were stored as floats, so neither reading is safe.
    """
    distinct = np.unique(values)
    lowest, highest, repeated = float(distinct[0]), float(distinct[-1]), 2 * len(distinct) <= values.size
    if values.shape[1] > 1 and lowest >= 0 and np.allclose(values.sum(axis=1, dtype=float), 1, atol=0.02):
        return (
            "has rows that sum to 1, as smoothed or mixed one-hot rows do. Give each example's class, as "
            "y.argmax(axis=1) does, or a custom loss with --loss FILE.py:function"
        )
    flags = np.isin(values, (-1, 0, 1)).all(axis=0)
    if flags.any() and not flags.all() and len(values) >= _FEW_CLASSES:
        return "has columns of 0 and 1 beside columns of other numbers. If the first are labels, remove the others"
    if (distinct % 1).any():
        smoothed = repeated and len(distinct) in (2, 3) and lowest >= 0 and highest <= 1
        shown = ", ".join(f"{value:g}" for value in distinct[:3])
        return f"has only the values {shown}, as smoothed labels do. Round them to 0 and 1" if smoothed else ""
    # Some batches show too few of many classes to tell whether their numbers leave gaps.
    numbered = (
        lowest in (-1, 0, 1) and highest < 2 * len(distinct) if complete else -1 <= lowest <= highest < MAX_CLASSES
    )
    if not numbered and not (repeated and len(distinct) <= _FEW_CLASSES):
        return ""
    span = f"from {lowest:g} to {highest:g}"
    return f"has only whole numbers, {span}, stored as floats. If they are classes, use --loss cross-entropy"


def _regression(targets: np.ndarray, source: str) -> Targets:
    if targets.ndim > 2:
        raise DataError(
            f"{source} has {_shape(targets)} for each example, and regression takes one row of them. "
            "Flatten each example's targets, or give a custom loss with --loss FILE.py:function."
        )
    count = targets.shape[1]
    task = Task(kind="regression", targets=ArraySpec((count,), "float32"), outputs=count, loss="squared")
    return task, as_float32(targets, source)


def _classification(targets: np.ndarray, reading: Reading, source: str, complete: bool) -> Targets | None:
    """Return the task and labels if the targets are classes or labels, else None."""
    if targets.ndim > 2:
        return None
    columns = targets.shape[1]
    binary = ((targets == 0) | (targets == 1)).all()
    if columns == 1 and reading != "labels":
        whole = targets.dtype.kind != "f" or (reading == "classes" and not (targets % 1).any())
        whole = whole or (binary and reading == "by-type")
        return _numbered_classes(targets[:, 0], reading, source, complete) if whole else None
    if not binary:
        return None
    names, labels = [str(column) for column in range(columns)], targets.astype(np.uint8)
    if reading != "labels" and (labels.sum(axis=1) == 1).all():
        return named_classes(names, source), labels.argmax(axis=1).astype(np.int32)
    if reading == "classes":
        return None
    return Task(targets=ArraySpec((columns,), "uint8"), outputs=columns, loss="sigmoid", class_names=names), labels


def look_like_classes(numbers: np.ndarray) -> bool:
    """Tell classes from prices, ages and years, which start far from 0, leave most numbers out, or hardly repeat."""
    highest = numbers.max()
    return bool(
        highest < _FEW_CLASSES or (numbers.min() <= 1 and highest < 2 * len(np.unique(numbers)) <= len(numbers))
    )


def _numbered_classes(numbers: np.ndarray, reading: Reading, source: str, complete: bool) -> Targets | None:
    lowest, highest = int(numbers.min()), int(numbers.max())
    if lowest < 0 or highest >= MAX_CLASSES or (complete and reading != "classes" and not look_like_classes(numbers)):
        return None
    if complete and lowest > 0 and reading != "custom":  # without a 0, the numbers are names and not positions
        names, positions = np.unique(numbers, return_inverse=True)
        return named_classes([str(int(name)) for name in names], source), positions.astype(np.int32)
    count = highest + 1 if complete else max(highest + 1, 2)
    return named_classes([str(number) for number in range(count)], source), numbers.astype(np.int32)
