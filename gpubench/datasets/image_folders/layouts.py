"""Detect the layout of an image folder: its train, validation and test parts, and their class folders or shards."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from gpubench.datasets.formats.tfrecords import masked_crc
from gpubench.datasets.formats.unread import CSV, unread_advice, unread_format
from gpubench.datasets.image_folders.scanning import JPEG_MAGIC, PNG_MAGIC, UNREAD_SUFFIXES
from gpubench.datasets.locate import as_text, is_hidden
from gpubench.datasets.parts import PART_NAMES, as_splits, parts_named_in
from gpubench.errors import DataError, first_few
from gpubench.storage.cache.archives import reading

READ_LAYOUTS = "a folder of images for each class (as in train/cat/1.jpg), or plain TFRecord shards"
_READ_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
IMAGE_SUFFIXES = (*_READ_SUFFIXES, *UNREAD_SUFFIXES)
_OTHER_MAGIC = re.compile(rb"GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
_SHARD = re.compile(rf"({'|'.join(PART_NAMES)})([-_][^.]*)?(\.tfrec(?:ords?)?)?", re.IGNORECASE)
_NUMBERED = re.compile(r"[-_]([0-9]{1,6})-of-([0-9]{1,6})(?:\.\w+)?$")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with reading(folder), os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_hidden(entry.name)), key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [path for entry in _entries(folder) if (path := folder / entry.name).is_dir()]


def _first_bytes(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(12)
    except OSError:
        return b""


def _is_image(entry: os.DirEntry[str]) -> bool:
    """Return whether a file is an image, by its suffix or else its first bytes.

    The suffix comes first, so that a damaged image is reported instead of ignored.
    """
    named = entry.name.lower().endswith(IMAGE_SUFFIXES)
    if entry.is_symlink() and not Path(entry.path).exists():
        return named
    if named or not entry.is_file():
        return entry.is_file()
    start = _first_bytes(entry.path)
    return start.startswith((JPEG_MAGIC, PNG_MAGIC)) or bool(_OTHER_MAGIC.match(start))


def images_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that is being read
        return
    for entry in _entries(folder):
        path = folder / entry.name
        if _is_image(entry):
            yield path
        elif path.is_dir():
            yield from images_below(path, (*above, real))


def part_folders(root: Path) -> dict[str, Path]:
    """Return the train, valid and test folders, or an empty dict if such a name is only that of a class."""
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in PART_NAMES]
    parts = {PART_NAMES[folder.name.lower()]: folder for folder in named}
    if len(parts) < len(named):
        raise DataError(
            f"{root} has several folders for one part: {first_few(folder.name for folder in named)}. "
            "Keep one each of train, val and test."
        )
    if len(named) == 1:
        others = [folder.name for folder in folders if folder not in named and next(images_below(folder), None)]
        if others and not subfolders(named[0]):
            return {}  # such as bus, car and train
        if others:
            raise DataError(
                f"In {root}, {named[0].name} could be a part of the data, or a class beside {first_few(others)}. "
                "Name the parts train, val and test, or rename the class."
            )
    return parts


def class_folders(parts: dict[str, Path]) -> tuple[dict[str, list[Path]], dict[str, str]]:
    """Return each split's class folders, and any warnings. All splits must have the same classes."""
    found, notes = {part: subfolders(folder) for part, folder in parts.items()}, {}
    classes = {folder.name for folder in found.get("train") or found.get("valid", [])}
    found = {part: [] if _is_unlabelled(folders, classes) else folders for part, folders in found.items()}
    if found.get("test") == [] and ("valid" in found or found.get("train")):  # as in competitions, and ImageNet itself
        outcome = f"{parts['valid']} is scored instead" if "valid" in found else "it is left out"
        notes["unlabelled-test"] = f"{parts['test']} has no class folders, so {outcome}."
        del found["test"]
    first = min(found, key=lambda part: part != "train")
    for part, folders in found.items():
        if not folders:
            raise _no_classes(parts[part])
    for part, folders in found.items():
        ours, theirs = ({as_text(entry.name) for entry in side} for side in (found[first], folders))
        if ours != theirs:
            sides = ((first, ours - theirs), (part, theirs - ours))
            only = "; ".join(f"only {parts[side]} has {first_few(sorted(names))}" for side, names in sides if names)
            raise DataError(f"The parts have different classes: {only}. Give each the same class folders.")
        if loose := sum(map(_is_image, _entries(parts[part]))):
            notes[f"loose-images-{part}"] = f"Left out {loose:,} image(s) in {parts[part]}: they have no class folder."
    return as_splits(found), notes


def _is_unlabelled(folders: list[Path], classes: set[str]) -> bool:
    """Return whether a part's only folder, such as test/images, is neither a class nor a parent of classes."""
    if len(folders) != 1 or len(classes) < 2:
        return False
    return classes.isdisjoint(folder.name for folder in (*folders, *subfolders(folders[0])))


def unread_parts(root: Path, parts: Collection[str]) -> dict[str, str]:
    """Return a warning about files such as val.zip, which hold a part that is not among `parts`."""
    files = [
        f"{as_text(entry.name)} ({kind})"
        for entry in _entries(root)
        if (kind := unread_format(entry.name)) not in (None, CSV) and parts_named_in(entry.name) - set(parts)
    ]
    message = f"Left out {first_few(files)} in {as_text(root)}: such files are not read."
    message += f" Turn them into {READ_LAYOUTS}."
    return {"unread-files": message} if files else {}


def check_parts_are_not_classes(root: Path) -> None:
    """Refuse parts that would be read as classes, such as seg_train and seg_test, or pooled inside a class."""
    inside = {folder: {child.name for child in subfolders(folder)} for folder in subfolders(root)}
    by_part = {part: folder for folder, names in inside.items() if names for part in parts_named_in(folder.name)}
    if "train" in by_part and len(set(by_part.values())) > 1:
        raise DataError(
            f"In {root}, {first_few(sorted({folder.name for folder in by_part.values()}))} look like parts of the "
            "data, and would be learned as classes. Name the parts train, val and test, or rename the classes."
        )
    for folder, names in inside.items():
        if len({PART_NAMES[name.lower()] for name in names if name.lower() in PART_NAMES}) > 1:
            raise DataError(
                f"{as_text(folder)} would be one class, with its {first_few(sorted(map(as_text, names)))} pooled and "
                "split anew. If it is the whole data set, give it as --data-dir. If it is a class, put the parts "
                "above the classes, as in train/cat/1.jpg."
            )


def _no_classes(folder: Path) -> DataError:
    names = [entry.name for entry in _entries(folder)]
    advice = f"Put each class's images in a folder of its own, as in {folder.name}/cat/1.jpg."
    if any(name.startswith("ILSVRC2012_val_") for name in names):
        advice = (
            "ImageNet's validation images come unsorted: move each into a folder named after its synset, "
            "as in train, by the labels in the development kit or LOC_val_solution.csv."
        )
    elif unread := unread_advice(folder, READ_LAYOUTS, read=[CSV]):
        advice = unread.lstrip()
    return DataError(f"{folder} has {len(names):,} file(s) and no class folders. {advice}")


def shard_files(root: Path) -> dict[str, list[Path]]:
    """Return each split's shards, from `root` itself or its train, validation and test folders."""
    parts: dict[str, list[Path]] = {}
    for folder in (root, *(child for child in subfolders(root) if child.name.lower() in PART_NAMES)):
        for entry in _entries(folder):
            match = _SHARD.fullmatch(entry.name)
            if match and entry.is_file() and _is_shard(entry):
                parts.setdefault(PART_NAMES[match[1].lower()], []).append(folder / entry.name)
    for paths in parts.values():
        # Beside a numbered series, a file such as "train-00001-of-00008 copy" is not one more shard.
        paths[:] = [path for path in paths if _NUMBERED.search(path.name)] or paths
        if twice := [name for name, count in Counter(path.name for path in paths).items() if count > 1]:
            raise DataError(f"{root} and a folder in it both hold {first_few(twice)}. Keep one copy.")
    return as_splits(parts)


def _is_shard(entry: os.DirEntry[str]) -> bool:
    """Return whether a file is a shard, by its name or else its first bytes.

    The name comes first, so that a damaged shard is reported instead of ignored.
    """
    if "." in entry.name or _NUMBERED.search(entry.name) or re.fullmatch(r"[A-Za-z]+-[0-9]+", entry.name):
        return True
    start = _first_bytes(entry.path)
    return start[8:] == masked_crc(start[:8]).to_bytes(4, "little")


def missing_shards(paths: list[Path]) -> list[str]:
    """Return the names missing from a series such as train-00000-of-01024, which may count from 0 or 1."""
    matches = [match for path in paths if (match := _NUMBERED.search(path.name))]
    if not matches:
        return []
    first = matches[0]
    numbers, total = {int(match[1]) for match in matches}, int(first[2])
    expected = set(range(1, total + 1) if total in numbers else range(total))
    if len(numbers) < len(matches) or numbers - expected or any(int(match[2]) != total for match in matches):
        raise DataError(
            f"{paths[0].parent} mixes shards of several series ({paths[0].name} to {paths[-1].name}). "
            "Keep one series for each part."
        )
    before, after = first.string[: first.start(1)], first.string[first.end(1) :]
    return [f"{before}{number:0{len(first[1])}}{after}" for number in sorted(expected - numbers)]
