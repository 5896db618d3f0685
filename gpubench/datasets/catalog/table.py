"""Custom images, listed with their labels in a table."""

import hashlib
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest, photograph_spec
from gpubench.datasets.image_folders.indexing import ImageSet, ListedImages, check_parts, index_images
from gpubench.datasets.image_folders.scanning import Findings, open_checked
from gpubench.datasets.locate import custom_path
from gpubench.datasets.table.labels import read_labels
from gpubench.datasets.table.listing import read_listing
from gpubench.datasets.targets import reading_of
from gpubench.storage.cache.packs import read_index, stamp


def _open(request: DataRequest) -> Dataset:
    """Return the data set that a CSV or JSON Lines file describes."""
    path = custom_path(request, "table", "a CSV table of image files and their labels", Path.is_file)
    listing = read_listing(path, request.skip_damaged)
    task, labels, label_notes = read_labels(listing, request.loss)
    files = [path.parent / name for name in listing.names]

    def build(folder: Path, findings: Findings) -> Dataset:
        checks = [findings[file][0] for file in files]
        folded = [name.casefold() for name in task.class_names]  # so that letter case is no part of the fingerprint
        images = ListedImages(folded, listing.parts, listing.names, labels, checks, files, listing.groups)
        notes = check_parts(listing.parts, checks, request) | listing.notes | label_notes
        dataset = index_images(folder, ImageSet("table"), request, images, notes)
        fingerprint = hashlib.sha256()
        # The images' fingerprint covers neither groups nor labels other than classes.
        for index in map(read_index, dataset.splits.values()):
            fingerprint.update(index["labels"].tobytes() + index.get("groups", np.zeros(0)).tobytes())
        fingerprint.update(dataset.fingerprint.encode())
        dataset = replace(dataset, fingerprint=fingerprint.hexdigest()[:16])
        return replace(dataset, classes=task.class_names, multi_label=task.multi_label, task=task)

    return open_checked(request, "table", files, build, stamp([path], reading_of(request.loss)))


SPEC = photograph_spec(title="Custom table of images", preset="folder-resnet50", open=_open)
