"""Open ImageNet-style TFRecord shards, and determine whether their labels count from 0 or 1."""

import dataclasses
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec.structs import replace

from gpubench.dataset_info import Dataset, Shard
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.tfrecords import masked_crc
from gpubench.datasets.image_folders.indexing import ImageSet, ListedImages, check_parts, index_images
from gpubench.datasets.image_folders.scanning import Findings, open_checked
from gpubench.datasets.locate import entries, subfolders
from gpubench.datasets.parts import PART_NAMES, as_splits, held_out
from gpubench.datasets.targets import MAX_CLASSES
from gpubench.errors import DataError, check_utf8, first_few
from gpubench.storage.cache.archives import first_bytes

_SHARD = re.compile(rf"({'|'.join(PART_NAMES)})([-_][^.]*)?(\.tfrec(?:ords?)?)?", re.IGNORECASE)
_NUMBERED = re.compile(r"[-_]([0-9]{1,6})-of-([0-9]{1,6})(?:\.\w+)?$")


def open_shards(facts: ImageSet, request: DataRequest, root: Path) -> Dataset | None:
    """Check and index the shards in `root` or its train, validation and test folders. Return None if there are none."""
    if not (parts := _shard_files(root)):
        return None
    part_of = {path: part for part in parts for path in parts[part]}
    for path in part_of:
        check_utf8(str(path))
    absent = [name for paths in parts.values() for name in _missing_shards(root, paths)]
    message = f"{len(absent):,} shard(s) are missing from {root}: {first_few(absent)}."
    if absent and not request.skip_damaged:
        raise DataError(f"{message} Copy them there, or continue with --skip-damaged.")
    build = partial(_build, facts, request, part_of, {"missing-shards": message} if absent else {})
    return open_checked(request, facts.name, list(part_of), build, facts, shards=True)


def _shard_files(root: Path) -> dict[str, list[Path]]:
    parts = defaultdict(list)
    for folder in (root, *(child for child in subfolders(root) if child.name.lower() in PART_NAMES)):
        for path in entries(folder):
            if (match := _SHARD.fullmatch(path.name)) and path.is_file() and _is_shard(path):
                parts[PART_NAMES[match[1].lower()]].append(path)
    # Beside a numbered series, a file such as "train-00001-of-00008 copy" is not one more shard.
    numbered = {part: [path for path in paths if _NUMBERED.search(path.name)] for part, paths in parts.items()}
    return as_splits({part: numbered[part] or parts[part] for part in parts})


def _is_shard(path: Path) -> bool:
    """Tell a shard by its name, so that a damaged one is reported instead of ignored, or else by its first bytes."""
    if "." in path.name or _NUMBERED.search(path.name) or re.fullmatch(r"[A-Za-z]+-[0-9]+", path.name):
        return True
    start = first_bytes(path)
    return start[8:] == masked_crc(start[:8]).to_bytes(4, "little")


def _missing_shards(root: Path, paths: list[Path]) -> list[str]:
    """Return the names missing from a series such as train-00000-of-01024, which may count from 0 or 1."""
    matches = [match for path in paths if (match := _NUMBERED.search(path.name))]
    numbers, totals = {int(match[1]) for match in matches}, {int(match[2]) for match in matches}
    total = max(totals, default=0)
    expected = set(range(1, total + 1) if total in numbers else range(total))
    if len(numbers or {path.name for path in paths}) < len(paths) or numbers - expected or len(totals) > 1:
        span = f"{paths[0].name} to {paths[-1].name}"
        raise DataError(f"{root} has several series of shards for one part ({span}), or copies of one. Keep one.")
    return [_NUMBERED.sub(f"-{n:05}-of-{total:05}", paths[0].name) for n in sorted(expected - numbers)]


def _build(
    facts: ImageSet, request: DataRequest, part_of: dict[Path, str], notes: dict[str, str], folder: Path, scan: Findings
) -> Dataset:
    places = [(path, position) for path in part_of for position in range(len(scan[path]))]
    checks = [scan[path][position] for path, position in places]
    notes = check_parts([part_of[path] for path, _ in places], checks, request) | notes
    seen = {(check.label, path) for path in part_of for check in scan[path] if check.digest}
    base, count, notes["label-base"] = _find_label_base(facts, request, seen)
    if request.holdout and "train" in part_of.values() and "valid" not in part_of.values():
        usable = {path for _, path in seen}
        training = [path for path, part in part_of.items() if part == "train" and path in usable]
        part_of |= {training[number]: "valid" for number in held_out(len(training), request, "shard")}
        request = dataclasses.replace(request, holdout=None)  # it has been taken

    def shards_of(rows: list[int]) -> list[Shard]:
        used = defaultdict(set)
        for path, position in map(places.__getitem__, rows):
            used[path].add(position)
        counts = {path: sum(not check.lost for check in scan[path]) for path in used}
        skipped = {path: sorted(set(range(counts[path])) - used[path]) for path in used}
        return [Shard(path=str(path), records=counts[path], skip=skipped[path]) for path in used]

    images = ListedImages(
        classes=list(facts.readable_names.values()) or [str(label) for label in range(count)],
        parts=[part_of[path] for path, _ in places],
        names=[f"{path.name}:{position}" for path, position in places],
        labels=np.array([check.label - base for check in checks]),
        checks=checks,
        shards_of=shards_of,
    )
    return replace(index_images(folder, facts, request, images, notes), label_base=base)


def _find_label_base(
    facts: ImageSet, request: DataRequest, labels: set[tuple[int, Path]]
) -> tuple[Literal[0, 1], int, str]:
    """Return the label base (0 or 1), the number of classes, and a note on how the base was determined."""
    (low, low_path), (high, high_path) = min(labels), max(labels)
    most = facts.classes or MAX_CLASSES
    seen = f"Labels run from {low} (in {low_path}) to {high} (in {high_path})"
    allowed = (0, 1) if request.label_base is None else (request.label_base,)
    if not (fitting := [base for base in allowed if base <= low and high < base + most]):
        ranges = " or ".join(f"{base} to {base + most - 1:,}" for base in allowed)
        raise DataError(
            f"{seen}, which does not fit {ranges}. Check --label-base, and that all shards count alike. "
            "Custom classes need --dataset folder."
        )
    if len(fitting) == 2:
        raise DataError(
            f"{seen}, so they could count from 0 or from 1. Say which with --label-base 0 or --label-base 1 "
            "(the classic ImageNet shards count from 1)."
        )
    base: Literal[0, 1] = 1 if fitting == [1] else 0
    if (count := facts.classes or high + 1 - base) < 2:
        raise DataError(f"Every record has the label {low}. Training needs two classes or more.")
    evidence = f"they run from {low} to {high}" if request.label_base is None else "--label-base says so"
    return base, count, f"The shards' labels count from {base}: {evidence}."
