"""Pack a data set that fits in memory, whichever layout it was read from."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from gpubench.dataset_info import SPLITS, Dataset
from gpubench.errors import DataError
from gpubench.storage.cache.packs import write_split
from gpubench.storage.locks_and_space import require_space

LabelledImages = tuple[np.ndarray, np.ndarray]  # uint8 [n, height, width, channels], and [n]
CLASSES = 10  # in each of the small sets


def check_examples(examples: LabelledImages, shape: tuple[int, ...], full: int, source: object) -> None:
    """Refuse anything but 1 to `full` uint8 images of this shape, each with a label from 0 to 9."""
    images, labels = examples
    if images.dtype != np.uint8 or images.shape[1:] != shape:
        problem = f"{images.dtype} of shape {images.shape}; expected uint8 images of shape {shape}"
    elif not 0 < len(images) <= full:
        problem = f"{len(images):,} examples; expected 1 to {full:,}, as in the official set"
    elif labels.shape != (len(images),) or labels.dtype.kind not in "iu":
        problem = f"{labels.size:,} labels for {len(images):,} images; expected a whole number for each"
    elif len(wrong := labels[(labels < 0) | (labels >= CLASSES)]):
        problem = f"the label {wrong[0]}, outside 0 to {CLASSES - 1}"
    else:
        return
    raise DataError(f"{source} holds {problem}. It is damaged or of another data set. Get a fresh copy.")


def pack(
    folder: Path,
    name: str,
    classes: Sequence[str],
    sources: Mapping[str, LabelledImages],
    split_of: np.ndarray,
    full: Mapping[str, int],
) -> Dataset:
    """Write the images and split indexes to `folder`. `split_of` gives each example's split, by its place in SPLITS.

    `full` gives each source's size in the official set. An example is named by its source and its position
    there, so that predictions can be matched to it.
    """
    images, labels = map(np.concatenate, zip(*sources.values(), strict=True))
    names = np.array([f"{source}-{row:05d}" for source, (part, _) in sources.items() for row in range(len(part))])
    order = np.argsort(split_of, kind="stable")
    images, labels, names = np.ascontiguousarray(images[order]), labels[order], names[order]
    require_space(folder, images.nbytes, f"Packing {name}")
    np.save(folder / "images.npy", images)
    digest, splits = hashlib.sha256(), {}
    for number, split in enumerate(SPLITS):
        rows = np.flatnonzero(split_of[order] == number)
        digest.update(f"{split} {(len(rows), *images.shape[1:])}".encode())
        digest.update(images[rows].tobytes())
        digest.update(labels[rows].astype(np.uint8).tobytes())
        if len(rows):
            splits[split] = write_split(folder, split, labels=labels[rows], names=names[rows], rows=rows)
    found = {source: len(part) for source, (part, _) in sources.items()}
    short = [f"{found[source]:,} of {size:,} {source} images" for source, size in full.items() if found[source] < size]
    note = f"This is a subset of {name}: {' and '.join(short)}. Scores do not compare with published ones."
    return Dataset(
        name=name,
        fingerprint=digest.hexdigest()[:16],
        classes=list(classes),
        subset=bool(short),
        splits=splits,
        pack=str(folder / "images.npy"),
        notes={"subset": note} if short else {},
    )
