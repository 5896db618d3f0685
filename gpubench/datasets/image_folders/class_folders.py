"""Open images stored in one folder per class, and split them by a seed if they are not split yet."""

import re
from pathlib import Path

import numpy as np

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.tables import plain_name
from gpubench.datasets.formats.unread import unread_advice
from gpubench.datasets.image_folders import layouts
from gpubench.datasets.image_folders.indexing import ImageSet, ListedImages, check_parts, index_images
from gpubench.datasets.image_folders.scanning import scan_files
from gpubench.datasets.locate import as_text
from gpubench.datasets.parts import UNSPLIT
from gpubench.errors import DataError, first_few
from gpubench.storage.cache.packs import cached_dataset, stamp

_FORMAT = 3


def open_class_folders(
    facts: ImageSet, request: DataRequest, root: Path, parts: dict[str, list[Path]], notes: dict[str, str]
) -> Dataset:
    """Check, split and index the images. `parts` gives the class folders of each split, or of UNSPLIT."""
    classes, class_notes = _classes(facts, next(iter(parts.values())))
    listed = _list_images(parts, list(classes))
    split_names, labels, files = map(list, zip(*listed, strict=True))
    read_scan, scan_stamp = scan_files(request, facts.name, root, files)

    def build(folder: Path) -> Dataset:
        names = [as_text(file.relative_to(root)) for file in files]
        scanned = read_scan()
        checks = [scanned[file][0] for file in files]
        damage = check_parts(split_names, checks, request)
        images = ListedImages(list(classes.values()), split_names, names, np.array(labels), checks, files)
        _check_every_class_trains(images)
        return index_images(folder, facts, request, images, damage | notes | class_notes)[0]

    choices = (scan_stamp, root, list(parts), facts, notes, request.split_seed, request.holdout, request.skip_damaged)
    return cached_dataset(request.cache_dir, facts.name, stamp([], _FORMAT, *choices), build, request.progress)


def _classes(facts: ImageSet, folders: list[Path]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the class names, keyed by folder name and in label order, and any warnings."""
    place, notes = folders[0].parent, {}
    classes = {folder.name: as_text(folder.name) for folder in folders}
    if len(classes) < 2:
        advice = unread_advice(place, layouts.READ_LAYOUTS)
        raise DataError(
            f"{place} has only the class folder {first_few(classes.values())}. Training needs two or more.{advice}"
        )
    if facts.readable_names:
        classes = _readable_names(facts, place, list(classes))
    elif facts.classes and len(classes) > facts.classes:
        raise DataError(
            f"{place} has {len(classes):,} class folders, and {facts.name} has {facts.classes:,} classes. "
            "For custom classes, use --dataset folder."
        )
    elif facts.classes and not all(re.fullmatch(r"n[0-9]{8}", name) for name in classes):
        notes["class-order"] = (
            f"The class folders in {place} are not named by synset, such as n01440764, so their labels "
            "may not be in the order that pretrained weights expect."
        )
    if facts.classes and len(classes) < facts.classes:
        notes["fewer-classes"] = (
            f"{place} has {len(classes):,} of {facts.name}'s {facts.classes:,} classes; the model gets "
            f"{len(classes):,} outputs."
        )
    return classes, notes


def _readable_names(facts: ImageSet, place: Path, names: list[str]) -> dict[str, str]:
    """Map each folder name to its readable class name. A folder may be named by either that or its synset."""
    by_plain_name = {plain_name(name): name for name in names}
    classes = {
        name: readable
        for synset, readable in facts.readable_names.items()
        if (name := by_plain_name.get(synset) or by_plain_name.get(plain_name(readable)))
    }
    if foreign := [as_text(name) for name in names if name not in classes]:
        raise DataError(
            f"{place} has class folders that are not {facts.name}'s: {first_few(foreign)}. "
            "For custom classes, use --dataset folder."
        )
    return classes


def _list_images(parts: dict[str, list[Path]], class_names: list[str]) -> list[tuple[str, int, Path]]:
    """Return each image's part, label and file."""
    images, empty = [], []
    for part, folders in parts.items():
        for label, name in enumerate(class_names):
            folder = folders[0].with_name(name)
            found = [(part, label, path) for path in layouts.images_below(folder)]
            images += found
            if not found:
                empty.append(folder)
    if empty:
        advice = unread_advice(empty[0], layouts.READ_LAYOUTS)
        advice = advice or " Each folder there is a class: fill it, or move it away."
        raise DataError(f"No images in {first_few(map(as_text, empty))}.{advice}")
    return images


def _check_every_class_trains(images: ListedImages) -> None:
    rows = zip(images.parts, images.labels.tolist(), images.checks, strict=True)
    usable = [(label, bool(check.digest)) for part, label, check in rows if part in ("train", UNSPLIT)]
    if lost := {label for label, _ in usable} - {label for label, undamaged in usable if undamaged}:
        names = first_few(images.classes[label] for label in sorted(lost))
        raise DataError(f"Every training image of {names} is damaged. Replace them, or move the class away.")
