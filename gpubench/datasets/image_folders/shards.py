"""Open ImageNet-style TFRecord shards, and determine whether their labels count from 0 or 1."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec.structs import replace

from gpubench.dataset_info import Dataset, Shard
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.image_folders.indexing import ImageSet, ListedImages, check_parts, index_images
from gpubench.datasets.image_folders.layouts import missing_shards
from gpubench.datasets.image_folders.scanning import Checked, scan_files
from gpubench.datasets.locate import as_text
from gpubench.datasets.parts import held_out
from gpubench.datasets.targets import MAX_CLASSES
from gpubench.errors import DataError, first_few
from gpubench.storage.cache.packs import cached_dataset, stamp

_FORMAT = 3


def open_shards(facts: ImageSet, request: DataRequest, parts: dict[str, list[Path]]) -> Dataset:
    paths = [path for part in parts.values() for path in part]
    if odd := [as_text(path) for path in paths if as_text(path) != str(path)]:
        raise DataError(f"The path {odd[0]} is not UTF-8, which TensorFlow needs. Rename it.")
    absent = [name for part in parts.values() for name in missing_shards(part)]
    message = f"{len(absent):,} shard(s) are missing from {paths[0].parent}: {first_few(absent)}."
    if absent and not request.skip_damaged:
        raise DataError(f"{message} Copy them there, or continue with --skip-damaged.")
    notes = {"missing-shards": message} if absent else {}
    read_scan, scan_stamp = scan_files(request, facts.name, paths[0].parent, paths, shards=True)

    def build(folder: Path) -> Dataset:
        part_of = {path: part for part in parts for path in parts[part]}
        return _build(folder, facts, request, part_of, read_scan(), notes)

    choices = (scan_stamp, facts, request.split_seed, request.holdout, request.label_base, request.skip_damaged)
    return cached_dataset(request.cache_dir, facts.name, stamp([], _FORMAT, *choices), build, request.progress)


def _build(
    folder: Path,
    facts: ImageSet,
    request: DataRequest,
    part_of: dict[Path, str],
    scanned: dict[Path, list[Checked]],
    notes: dict[str, str],
) -> Dataset:
    places = [(path, position) for path in part_of for position in range(len(scanned[path]))]
    checks = [scanned[path][position] for path, position in places]
    notes = check_parts([part_of[path] for path, _ in places], checks, request) | notes
    seen = {(check.label, path) for path in part_of for check in scanned[path] if check.digest}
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
        counts = {path: sum(not check.lost for check in scanned[path]) for path in used}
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
    return replace(index_images(folder, facts, request, images, notes)[0], label_base=base)


def _find_label_base(
    facts: ImageSet, request: DataRequest, labels: set[tuple[int, Path]]
) -> tuple[Literal[0, 1], int, str]:
    """Return the label base (0 or 1), the number of classes, and a note on how the base was determined."""
    (low, low_path), (high, high_path) = min(labels), max(labels)
    most = facts.classes or MAX_CLASSES
    seen = f"Labels run from {low} (in {low_path}) to {high} (in {high_path})"
    fitting = [base for base in (0, 1) if base <= low and high < base + most]
    if not fitting:
        advice = "use --dataset folder" if facts.classes else "number the classes from 0"
        raise DataError(
            f"{seen}, which fits neither 0 to {most - 1:,} nor 1 to {most:,}. Check that all shards count "
            f"alike; for custom classes, {advice}."
        )
    if request.label_base is None and len(fitting) == 2:
        raise DataError(
            f"{seen}, so they could count from 0 or from 1. Say which with --label-base 0 or --label-base 1 "
            "(the classic ImageNet shards count from 1)."
        )
    if request.label_base not in (None, *fitting):
        raise DataError(f"{seen}, which --label-base {request.label_base} does not fit. Leave the flag out.")
    base: Literal[0, 1] = 1 if request.label_base == 1 or fitting == [1] else 0
    if (count := facts.classes or high + 1 - base) < 2:
        raise DataError(f"Every record has the label {low}. Training needs two classes or more.")
    evidence = f"they run from {low} to {high}" if request.label_base is None else "--label-base says so"
    return base, count, f"The shards' labels count from {base}: {evidence}."
