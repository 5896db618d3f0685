"""Choose a few training images from across the classes, with their labels, for the sample sheet."""

from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image

from gpubench.dataset_info import Dataset
from gpubench.datasets.formats.images import open_image
from gpubench.datasets.formats.tfrecords import image_at, record_offsets
from gpubench.errors import UsageError
from gpubench.storage.cache.packs import read_index

SAMPLES = 40
_RECORDS_TO_CHOOSE_FROM = 500  # shards are read from the front, and can be 140 GB

CaptionedImage = tuple[Image.Image, list[str]]  # an image and the names of its classes


def samples(dataset: Dataset, pixel_max: int) -> list[CaptionedImage]:
    """Return up to SAMPLES images, taking the classes in turn, each with its class names."""
    task = dataset.task
    if task and not dataset.has_files and not (task.image and task.inputs and task.inputs.shape[-1] in (1, 3, 4)):
        raise UsageError("--samples draws grey or colour images, and this data has none. Leave it out.")
    split = dataset.splits.get("train") or next(iter(dataset.splits.values()))
    index, chosen = read_index(split), []
    places = ((shard.path, offset) for shard in split.shards for offset in record_offsets(shard))
    records = list(islice(places, _RECORDS_TO_CHOOSE_FROM))  # the index's first rows
    labels = index["labels"][: len(records) or None]
    for row in _rows_across_classes(labels) if dataset.classes else range(min(len(labels), SAMPLES)):
        if records:
            image = _thumbnail(image_at(*records[row]), index["names"][row])
        elif dataset.pack:
            stored = np.load(dataset.pack, mmap_mode="r")[index["rows"][row]]
            pixels = (stored * (255 / pixel_max)).round().astype(np.uint8)
            image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        else:
            image = _thumbnail(Path(index["files"][row]), index["files"][row])
        chosen.append((image, _caption(labels[row], dataset.classes)))
    return chosen


def _caption(label: np.ndarray, classes: list[str]) -> list[str]:
    if not classes:
        return [f"{value:g}" for value in label.flat[:SAMPLES]]
    return [classes[n] for n in (np.flatnonzero(label) if label.ndim else [label])]


def _rows_across_classes(labels: np.ndarray) -> list[int]:
    """Return row numbers that cycle through the classes. In multi-label data, "no label" counts as a class."""
    if labels.ndim == 2:
        masks = [*labels.T, ~labels.any(axis=1)]
    else:
        masks = [labels == label for label in np.unique(labels)[:SAMPLES]]
    turns = zip_longest(*(np.flatnonzero(mask)[:SAMPLES].tolist() for mask in masks))
    return list(dict.fromkeys(row for row in chain.from_iterable(turns) if row is not None))[:SAMPLES]


def _thumbnail(source: Path | bytes, name: str) -> Image.Image:
    image = open_image(source, name)
    image.thumbnail((512, 512))  # forty photographs at full size can take gigabytes
    return image
