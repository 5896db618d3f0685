"""Open images stored in one folder per class, with or without train, validation and test folders above those."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.images import is_image
from gpubench.datasets.formats.tables import plain_name
from gpubench.datasets.image_folders.indexing import ImageSet, ListedImages, check_parts, index_images
from gpubench.datasets.image_folders.scanning import Findings, open_checked
from gpubench.datasets.locate import CSV, as_text, entries, files_below, subfolders, unread_advice, unread_format
from gpubench.datasets.parts import PART_NAMES, UNSPLIT, as_splits, parts_named_in
from gpubench.errors import DataError, first_few


def open_class_folders(facts: ImageSet, request: DataRequest, root: Path) -> Dataset | None:
    """Check, split and index the images below `root`. Return None if it has no folders of them."""
    custom = facts.classes is None  # only custom data is split here; published sets keep their splits
    if not (parts := _part_folders(root)) and not (custom and subfolders(root)):
        return None
    notes = _unread_parts(root, parts) if parts else {}
    if not parts:
        _check_parts_are_not_classes(root)
    parts, names = _labelled_parts(parts or {UNSPLIT: root}, notes)
    first = next(iter(parts.values()))
    parts = {UNSPLIT: first} if custom and len(parts) == 1 else parts
    classes = _classes(facts, first, names, notes)
    folders = [(part, label, folder / name) for part, folder in parts.items() for label, name in enumerate(classes)]
    listed = [(part, label, file) for part, label, folder in folders for file in _images_below(folder)]
    split_names, labels, files = map(list, zip(*listed, strict=True))

    def build(folder: Path, findings: Findings) -> Dataset:
        names, checks = [as_text(file.relative_to(root)) for file in files], [findings[file][0] for file in files]
        images = ListedImages(list(classes.values()), split_names, names, np.array(labels), checks, files)
        damage = check_parts(split_names, checks, request)
        _check_every_class_trains(images)
        return index_images(folder, facts, request, images, damage | notes)

    return open_checked(request, facts.name, files, build, (root, list(parts), facts, notes))


def _part_folders(root: Path) -> dict[str, Path]:
    """Return the train, valid and test folders, or an empty dict if such a name is only that of a class."""
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in PART_NAMES]
    parts = {PART_NAMES[folder.name.lower()]: folder for folder in named}
    if len(parts) < len(named):
        raise _unclear_parts(root, named)
    others = (file for folder in folders if folder not in named for file in files_below(folder))
    if len(named) == 1 and any(map(is_image, others)):
        if subfolders(named[0]):
            raise _unclear_parts(root, folders)
        return {}  # such as bus, car and train
    return parts


def _check_parts_are_not_classes(root: Path) -> None:
    """Refuse parts that would be read as classes, such as seg_train and seg_test, or pooled inside a class."""
    inside = {folder: subfolders(folder) for folder in subfolders(root)}
    by_part = {part: folder for folder, children in inside.items() if children for part in parts_named_in(folder.name)}
    if "train" in by_part and len(set(by_part.values())) > 1:
        raise _unclear_parts(root, set(by_part.values()))
    for children in inside.values():
        if len({PART_NAMES.get(child.name.lower()) for child in children} - {None}) > 1:
            raise _unclear_parts(root, children)


def _unclear_parts(root: Path, folders: Collection[Path]) -> DataError:
    names = first_few(sorted(as_text(folder.relative_to(root)) for folder in folders))
    return DataError(
        f"In {root}, it is not clear which of {names} are parts of the data, and which are classes. --data-dir must "
        "hold either the class folders, or at most one each of train, val and test with the class folders in them."
    )


def _unread_parts(root: Path, parts: Collection[str]) -> dict[str, str]:
    """Return a warning about files such as val.zip, which hold a part that is not among `parts`."""
    files = [
        f"{as_text(path.name)} ({kind})"
        for path in entries(root)
        if (kind := unread_format(path.name)) not in (None, CSV) and parts_named_in(path.name) - set(parts)
    ]
    message = f"Left out {first_few(files)} in {as_text(root)}: such files are not read. Unpack or convert them."
    return {"unread-files": message} if files else {}


def _labelled_parts(parts: dict[str, Path], notes: dict[str, str]) -> tuple[dict[str, Path], list[str]]:
    """Return each split's folder, and the names of the class folders that they must all have. Add to `notes`."""
    first = parts.get("train") or parts.get("valid") or next(iter(parts.values()))
    classes = _class_names(first)
    if "test" in parts and _is_unlabelled(parts["test"], classes):  # as in competitions, and ImageNet itself
        notes["unlabelled-test"] = f"{parts.pop('test')} has no class folders, so it is left out."
    for part, folder in parts.items():
        if differing := sorted(map(as_text, set(classes) ^ set(_class_names(folder)))):
            raise DataError(
                f"{first} and {folder} have different classes: only one of them has {first_few(differing)}. "
                "Give each the same class folders."
            )
        if loose := sum(path.is_file() and is_image(str(path)) for path in entries(folder)):
            notes[f"loose-images-{part}"] = f"Left out {loose:,} image(s) in {folder}: they have no class folder."
    return as_splits(parts), classes


def _class_names(part: Path) -> list[str]:
    if len(names := [folder.name for folder in subfolders(part)]) > 1:
        return names
    advice = unread_advice(part, read=[CSV])
    if any(part.glob("ILSVRC2012_val_*")):
        advice = " ImageNet's validation images come unsorted, and LOC_val_solution.csv has their classes."
    raise DataError(
        f"{part} has {len(names)} class folder(s), and training needs two or more.{advice} "
        f"Each class needs a folder of its images, as in {part.name}/cat/1.jpg."
    )


def _is_unlabelled(part: Path, classes: list[str]) -> bool:
    """Return whether a part has no folder, or only one such as test/images: neither a class nor a parent of classes."""
    folders = subfolders(part)
    return len(folders) < 2 and not any(each.name in classes for one in folders for each in (one, *subfolders(one)))


def _classes(facts: ImageSet, place: Path, names: list[str], notes: dict[str, str]) -> dict[str, str]:
    """Return the class names, keyed by folder name and in label order. Add to `notes`."""
    classes = {name: as_text(name) for name in names}
    if facts.classes is None:
        return classes
    if facts.readable_names:  # a folder may be named by either that or its synset
        by_plain_name = {plain_name(name): name for name in names}
        classes = {
            name: readable
            for synset, readable in facts.readable_names.items()
            if (name := by_plain_name.get(synset) or by_plain_name.get(plain_name(readable)))
        }
    elif not all(re.fullmatch(r"n[0-9]{8}", name) for name in names):
        notes["class-order"] = (
            f"The class folders in {place} are not named by synset, such as n01440764, so their labels "
            "may not be in the order that pretrained weights expect."
        )
    if foreign := [as_text(name) for name in names if name not in classes] or list(classes.values())[facts.classes :]:
        raise DataError(
            f"{place} has class folders beyond {facts.name}'s {facts.classes:,}: {first_few(foreign)}. "
            "For custom classes, use --dataset folder."
        )
    if len(classes) < facts.classes:
        found = f"{len(classes):,} of {facts.name}'s {facts.classes:,} classes"
        notes["fewer-classes"] = f"{place} has {found}, and the model gets an output for each of those."
    return classes


def _images_below(folder: Path) -> list[Path]:
    """Return a class's images, with those of each subfolder at its name's place among the files."""
    if images := sorted(filter(is_image, files_below(folder)), key=lambda file: file.split("/")):
        return list(map(Path, images))
    advice = "Each class folder needs images: fill it, or move it away."
    raise DataError(f"No images in {as_text(folder)}.{unread_advice(folder)} {advice}")


def _check_every_class_trains(images: ListedImages) -> None:
    rows = zip(images.parts, images.labels.tolist(), images.checks, strict=True)
    usable = [(label, bool(check.digest)) for part, label, check in rows if part in ("train", UNSPLIT)]
    if lost := {label for label, _ in usable} - {label for label, undamaged in usable if undamaged}:
        names = first_few(images.classes[label] for label in sorted(lost))
        raise DataError(f"Every training image of {names} is damaged. Replace them, or move the class away.")
