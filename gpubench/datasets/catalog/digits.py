"""The 1,797 small handwritten digits that come with scikit-learn, so nothing is downloaded."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import numpy as np

from gpubench.dataset_info import Dataset
from gpubench.datasets import small
from gpubench.datasets.declaration import DataRequest, DatasetSpec
from gpubench.datasets.parts import refuse_holdout
from gpubench.storage.cache.packs import cached_dataset, stamp

_BOUNDARIES = (0.7, 0.8)  # of each class: train | valid | test


def _assign_splits(labels: np.ndarray) -> np.ndarray:
    """Return each example's split: 0 for train, 1 for valid, 2 for test.

    The shuffle uses a hash, because a library's random numbers may change between versions.
    """
    order = np.array(sorted(range(len(labels)), key=lambda row: hashlib.sha256(b"%d" % row).digest()))
    parts = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = order[labels[order] == label]
        for part, chosen in enumerate(np.split(rows, [round(share * len(rows)) for share in _BOUNDARIES])):
            parts[chosen] = part
    return parts


def _build(folder: Path) -> Dataset:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    examples = {"digit": (pixels.astype(np.uint8).reshape(-1, 8, 8, 1), labels)}
    return small.pack(folder, "digits", tuple("0123456789"), examples, _assign_splits(labels), {})


def _open(request: DataRequest) -> Dataset:
    refuse_holdout(request, "digits")
    source = stamp([], version("scikit-learn"))
    return cached_dataset(request.cache_dir, "digits", source, _build, request.progress)


SPEC = DatasetSpec(
    title="Handwritten digits, 8x8",
    credit='E. Alpaydin, "Optical Recognition of Handwritten Digits" (UCI), as shipped in scikit-learn.',
    image_size=8,
    channels=1,
    classes=10,
    train_examples=1_258,
    preset="digits-cnn",
    pixel_max=16,
    open=_open,
)
