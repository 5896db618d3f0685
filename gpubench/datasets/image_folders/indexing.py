"""Split and index checked images, whether class folders, a table or shards hold them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpubench.dataset_info import SPLITS, Dataset, Shard
from gpubench.datasets.copies import without_copies
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.image_folders.scanning import Checked
from gpubench.datasets.parts import UNSPLIT, seeded_order, share_of, untrained_notes, unused_holdout
from gpubench.errors import DataError, first_few
from gpubench.storage.cache.packs import digest_numbers, write_split


@dataclass(frozen=True)
class ImageSet:
    """What is known about a data set before its files are read. For `--dataset folder`, that is only the name.

    Its `repr` is part of cache keys, so a new or renamed field rebuilds every cached index.
    """

    name: str
    classes: int | None = None
    readable_names: dict[str, str] = field(default_factory=dict)  # by synset, in label order
    examples: dict[str, int] = field(default_factory=dict)  # in the full train and test splits
    subfolders: tuple[str, ...] = ()  # where archives usually put it
    archives: tuple[str, ...] = ()  # that are unpacked if found; `gpubench download` fetches the first


class ListedImages(NamedTuple):
    """A data set's images. `parts`, `names`, `labels`, `checks`, `files` and `groups` have an entry for each."""

    classes: list[str]
    parts: list[str]  # a split's name, or UNSPLIT
    names: list[str]
    labels: np.ndarray
    checks: list[Checked]
    files: list[Path] | None = None
    groups: list[str] | None = None  # such as patients; a group stays in one split
    shards_of: Callable[[list[int]], list[Shard]] = lambda rows: []  # the shards that hold just these rows


def damage_notes(problems: list[str], request: DataRequest) -> dict[str, str]:
    """Return a warning about skipped images, given each one's problem. Without --skip-damaged, raise DataError."""
    if not problems:
        return {}
    listed = first_few((problem.removesuffix(".") for problem in dict.fromkeys(problems)), ". ")
    if not request.skip_damaged:
        raise DataError(f"{listed}. Replace what is damaged, or leave it out with --skip-damaged.")
    return {"skipped-damaged": f"Left out {len(problems):,} damaged image(s). {listed}."}


def check_parts(parts: list[str], checks: list[Checked], request: DataRequest) -> dict[str, str]:
    """Return `damage_notes`. Raise DataError if a part has no undamaged image."""
    notes = damage_notes([check.problem for check in checks if check.problem], request)
    if empty := set(parts) - {part for part, check in zip(parts, checks, strict=True) if check.digest}:
        which = "" if UNSPLIT in empty else f"{min(empty)} "
        raise DataError(f"Every {which}image is damaged. Run without --skip-damaged to see how.")
    return notes


def index_images(
    folder: Path, facts: ImageSet, request: DataRequest, images: ListedImages, notes: dict[str, str]
) -> Dataset:
    """Write the indexes of the undamaged images, and return the data set.

    `notes` are the reader's warnings, with those of `check_parts`.
    """
    checks, labels, files, groups = images.checks, images.labels, images.files, images.groups
    classes = labels.tolist() if labels.ndim == 1 else [0] * len(labels)
    # Without groups, split by digest, so that duplicates land in the same split.
    keys = [(label, check.digest) for label, check in zip(classes, checks, strict=True)]
    rows, holdout_notes = _complete_splits(images, request, [(0, group) for group in groups] if groups else keys)
    if facts.classes is None:  # a published set stays as it is, so that its scores compare with others'
        rows, copy_notes = without_copies(rows, lambda row: checks[row].digest)
        notes = notes | copy_notes
    rows = {name: rows[name] for name in SPLITS if name in rows}
    group_numbers = np.unique(groups, return_inverse=True)[1] if groups else None
    splits, fingerprint = {}, hashlib.sha256(repr(images.classes).encode())
    for name, part in sorted(rows.items()):
        split = write_split(
            folder,
            name,
            labels=labels[part],
            names=[images.names[row] for row in part],
            groups=None if group_numbers is None else group_numbers[part],
            files=files and [checks[row].copy or str(files[row]) for row in part],
            digests=digest_numbers(checks[row].digest for row in part),
        )
        splits[name] = replace(split, shards=images.shards_of(part))
        # Workers divide records by shard, so the shard sizes are part of the fingerprint.
        fingerprint.update(f"{name} {[shard.records - len(shard.skip) for shard in splits[name].shards]}".encode())
        fingerprint.update("".join(f" {classes[row]} {checks[row].digest}" for row in part).encode())
    notes = _split_notes(facts, request, images, rows, classes) | holdout_notes | notes
    return Dataset(
        name=facts.name,
        fingerprint=fingerprint.hexdigest()[:16],
        classes=images.classes,
        subset=bool(notes.keys() & {"subset", "missing-shards"}),
        splits={name: splits[name] for name in rows},
        has_files=bool(files),
        skipped_damaged=sum(not check.digest for check in checks),
        notes=notes,
    )


def _split_notes(
    facts: ImageSet, request: DataRequest, images: ListedImages, rows: dict[str, list[int]], classes: list[int]
) -> dict[str, str]:
    notes = {}
    found, full = sum(map(len, rows.values())), sum(facts.examples.values())
    if len(images.checks) < full:
        notes["subset"] = f"This is a subset: {found:,} of {facts.name}'s {full:,} images."
    if "valid" not in rows and "train" in rows:
        notes["no-validation"] = (
            "There is no validation split; a lone val part is scored as the test split. "
            "--holdout 0.1 sets a tenth of the training data aside to validate on."
        )
    if "test" not in rows:
        notes["no-test"] = f"{request.data_dir or facts.name} has no validation or test part to score."
    learned, scored = ({classes[row] for row in rows.get(part, [])} for part in ("train", "test"))
    notes |= untrained_notes(learned, scored, images.classes)
    return notes | duplicate_notes({name: [images.checks[row].digest for row in part] for name, part in rows.items()})


def duplicate_notes(digests: dict[str, list[str]]) -> dict[str, str]:
    """Return warnings about test and validation images that are also in train, given each split's digests."""
    learned, notes = set(digests.get("train", [])), {}
    for part, code in (("test", "duplicate-images"), ("valid", "duplicate-validation-images")):
        if leaked := sum(digest in learned for digest in digests.get(part, [])):
            notes[code] = (
                f"{leaked:,} {part} image(s) of {len(digests[part]):,} are exact copies of training images, "
                f"so the {part} score is too high. Remove them from one of the two parts."
            )
    return notes


def _complete_splits(
    images: ListedImages, request: DataRequest, keys: list[tuple[int, str]]
) -> tuple[dict[str, list[int]], dict[str, str]]:
    """Draw the test and validation splits that are needed. Return each split's undamaged rows, and any warnings.

    `keys` gives each row's class and its unit, such as its digest or its patient. The rows of a unit stay together.
    """
    rows: dict[str, list[int]] = {}
    for row, (part, check) in enumerate(zip(images.parts, images.checks, strict=True)):
        if check.digest:
            rows.setdefault(part, []).append(row)
    if UNSPLIT in rows:
        rows = _split_off(rows[UNSPLIT], {"test": 0.2, "valid": 0.1}, request.split_seed, keys)
    if "valid" in rows:
        return rows, unused_holdout(request)
    if request.holdout and "train" in rows:
        rows = rows | _split_off(rows["train"], {"valid": request.holdout}, request.split_seed, keys)
    return rows, {}


def _split_off(
    rows: list[int], shares: dict[str, float], seed: int, keys: list[tuple[int, str]]
) -> dict[str, list[int]]:
    """Move a share of each class's units from train into each split of `shares`.

    The first split gets at least one unit per class, but train always keeps one.
    """
    by_label: dict[int, set[str]] = defaultdict(set)
    for label, unit in (keys[row] for row in rows):
        by_label[label].add(unit)
    moved: dict[str, str] = {}
    for label in sorted(by_label):
        left = seeded_order(by_label[label], seed)
        for number, (name, share) in enumerate(shares.items()):
            wanted = max(share_of(len(by_label[label]), share), 0 if number else 1)
            for _ in range(min(wanted, len(left) - 1)):
                moved[left.pop()] = name
    if not moved:
        raise DataError(
            f"There is too little to set a {next(iter(shares))} part aside: that needs two groups, or without groups "
            "a class with two different images. Add more."
        )
    splits: dict[str, list[int]] = {}
    for row in rows:
        splits.setdefault(moved.get(keys[row][1], "train"), []).append(row)
    return splits
