"""Custom images, listed with their labels in a table."""

import hashlib
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest, photograph_spec
from gpubench.datasets.image_folders.indexing import ImageSet, ListedImages, check_parts, index_images
from gpubench.datasets.image_folders.scanning import Checked, scan_files
from gpubench.datasets.locate import as_text, custom_file
from gpubench.datasets.table.images import is_file
from gpubench.datasets.table.labels import read_labels
from gpubench.datasets.table.listing import missing_image, read_listing
from gpubench.datasets.targets import reading_of
from gpubench.storage.cache.packs import cached_dataset, read_index, stamp

_FORMAT = 5
_NAME = "table"


def _open(request: DataRequest) -> Dataset:
    """Return the data set that a CSV or JSON Lines file describes."""
    path = custom_file(request, _NAME, ".csv", "a CSV table of image files and their labels")
    listing = read_listing(path, request.skip_damaged)
    task, labels, label_notes = read_labels(listing, request.loss)
    present = list(filter(is_file, listing.files))
    if len(present) < len(listing.files) and not (request.skip_damaged and present):
        row = next(row for row, file in enumerate(listing.files) if not is_file(file))
        others = len(listing.files) - len(present) - 1
        more = f" So are those of {others:,} more row(s)." if others else ""
        skip = " To leave such rows out, use --skip-damaged." if present else ""
        raise missing_image(path, listing.lines[row], listing.files[row], more + skip)
    read_scan, scan_stamp = scan_files(request, _NAME, path.parent, present)

    def build(folder: Path) -> Dataset:
        found, checks = read_scan(), []
        for line, file in zip(listing.lines, listing.files, strict=True):
            check = found[file][0] if file in found else Checked(problem=f"The image {as_text(file)} is missing.")
            checks.append(Checked(problem=f"Row {line}: {check.problem}") if check.problem else check)
        folded = [name.casefold() for name in task.class_names]  # so that letter case is no part of the fingerprint
        images = ListedImages(folded, listing.parts, listing.names, labels, checks, listing.files, listing.groups)
        notes = check_parts(listing.parts, checks, request) | listing.notes | label_notes
        dataset, rows = index_images(folder, ImageSet(_NAME), request, images, notes)
        fingerprint = hashlib.sha256()
        for name, part in rows.items():  # the images' fingerprint covers neither groups nor labels other than classes
            groups = read_index(dataset.splits[name]).get("groups", np.zeros(0))
            fingerprint.update(labels[part].tobytes() + groups.tobytes())
        fingerprint.update(dataset.fingerprint.encode())
        dataset = replace(dataset, fingerprint=fingerprint.hexdigest()[:16])
        return replace(dataset, classes=task.class_names, multi_label=task.multi_label, task=task)

    choices = (scan_stamp, reading_of(request.loss), request.split_seed, request.holdout, request.skip_damaged)
    return cached_dataset(request.cache_dir, _NAME, stamp([path], _FORMAT, *choices), build, request.progress)


SPEC = photograph_spec(title="Custom table of images", preset="folder-resnet50", open=_open)
