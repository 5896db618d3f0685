"""NIH ChestX-ray14: 112,120 chest X-rays of 30,805 patients, each with any of 14 findings.

There are two caches. The pack depends only on the image files. The small split indexes also depend on the label table
and the split scheme, so changing those does not decode 45 GB again.
"""

import hashlib
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

import numpy as np

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest, DatasetSpec
from gpubench.datasets.image_folders.indexing import damage_notes, duplicate_notes
from gpubench.datasets.locate import CSV, missing
from gpubench.datasets.parts import refuse_holdout
from gpubench.datasets.xray import packing
from gpubench.datasets.xray.labels import FINDINGS, FULL_IMAGES, NAME, find_table, read_labels
from gpubench.datasets.xray.splits import list_files, split
from gpubench.errors import DataError, UsageError
from gpubench.storage.cache.download import RemoteFile
from gpubench.storage.cache.packs import cached_dataset, digest_numbers, stamp, write_split

_INDEX_FORMAT = 2
# For each archive: its id on Box, its size in bytes, and its MD5 from NIH's FAQ.
_ARCHIVES = (
    ("vfk49d74nhbxq3nqjg0900w5nvkorp5c", 2_008_470_987, "fe8ed0a6961412fddcbb3603c11b3698"),
    ("i28rlmbvmfjbl8p2n3ril0pptcmcu9d1", 3_952_623_504, "ab07a2d7cbe6f65ddd97b4ed7bde10bf"),
    ("f1t00wrtdk94satdfb9olcolqx20z2jp", 3_929_234_850, "2301d03bde4c246388bad3876965d574"),
    ("0aowwzs5lhjrceb3qp67ahp0rd1l1etg", 3_838_903_983, "9f1b7f5aae01b13f4bc8e2c44a4b8ef6"),
    ("v5e3goj22zr6h8tzualxfsqlqaygfbsn", 3_935_496_531, "1861f3cd0ef7734df8104f2b0309023b"),
    ("asi7ikud9jwnkrnkj99jnpfkjdes7l6l", 3_986_301_172, "456b53a8b351afd92a35bc41444c58c8"),
    ("jn1b4mw4n6lnh74ovmcjb8y48h8xj07n", 4_016_328_426, "1075121ea20a137b87f290d6a4a5965e"),
    ("tvpxmn7qyrgl0w8wfh9kqfjskv6nmm1j", 4_018_347_353, "b61f34cec3aa69f295fbb593cbd9d443"),
    ("upyy3ml7qdumlgk2rfcvlb9k6gvqq2pj", 4_111_327_929, "442a3caa61ae9b64e61c561294d1e183"),
    ("l6nilvfa9cg3s28tqv1qc1olm3gnz54p", 4_181_556_296, "09ec81c4c31e32858ad8cf965c494b74"),
    ("hhq8fkdgvcari67vfhs7ppg2w6ni4jze", 4_187_084_020, "499aefc67207a5a97692424cf5dbeed5"),
    ("ioqwiy20ihqwyr8pf4c24eazhh281pbu", 2_914_187_733, "dc9fda1757c2de0032b63347a7d2895c"),
)
ARCHIVES = tuple(
    RemoteFile(f"images_{part:03}.tar.gz", (f"https://nihcc.box.com/shared/static/{box}.gz",), (md5,), size)
    for part, (box, size, md5) in enumerate(_ARCHIVES, start=1)
)

# Box has no documented URL for the small files, so third parties' copies are listed as alternatives.
_BOX = "https://nihcc.app.box.com/index.php?rm=box_download_shared_file"
_COPY = "https://huggingface.co/datasets/alkzar90/NIH-Chest-X-ray-dataset/resolve/main/data"
_PINNED_COPY = "https://huggingface.co/datasets/yeigen/nih-chest-xray/resolve/c0b558ec72f1ce434f7355f0f5cf914e2d62c60a"


def _split_list(name: str, box: int, size: int, sha256: str) -> RemoteFile:
    on_box = f"{_BOX}&shared_name=zx7xbtg7oj9ko9ghmgmsm5zd7tnhhscp&file_id=f_{box}"
    return RemoteFile(name, (on_box, f"{_PINNED_COPY}/{name}", f"{_COPY}/{name}"), (sha256,), size=size)


LABEL_FILES = (
    RemoteFile(
        "Data_Entry_2017_v2020.csv",
        (f"{_BOX}&vanity_name=ChestXray-NIHCC&file_id=f_219760887468", f"{_COPY}/Data_Entry_2017_v2020.csv"),
        (  # the same rows under "Patient Sex" and under the older "Patient Gender"
            "c69a6daca3549af707ca9cacbdf9f9a7b6a9188e8c61157df653520bb72d8eb1",
            "dc1d2df67fdc1c5a7601d48699cda2b13dc2c4841488b4183dcf04884dbaca11",
        ),
        size=9_003_496,
    ),
    _split_list(
        "train_val_list.txt",
        256056636701,
        1_470_907,
        "61fbe896321c1c1c8b75f3e4f3a08e4fef6486d95ef8a667c31d4d60dca6cb81",
    ),
    _split_list(
        "test_list.txt",
        256055473534,
        435_131,
        "38ca5ef7f756092946f57c1a59faca882ed589a1ab1f72590b45dc06c6d5e1cc",
    ),
)


def _fetch(request: DataRequest) -> None:
    """Download the label files, then the archives.

    The labels are fetched separately, because they are useful even if the 45 GB of images do not fit.
    """
    if wrong := [part for part in request.parts if not 1 <= part <= len(ARCHIVES)]:
        raise UsageError(f"--parts has {wrong[0]}, but chestxray's archives are numbered 1 to {len(ARCHIVES)}.")
    archives = [ARCHIVES[part - 1] for part in request.parts] or ARCHIVES
    for files in (LABEL_FILES, archives):
        request.download(NAME, files)


def _open(request: DataRequest) -> Dataset:
    refuse_holdout(request, NAME)
    table = find_table(request)
    lists = list_files(table.parent, request.split_scheme)
    labels = cache(lambda: read_labels(table))
    files, archives = packing.find_images(table.parent, labels)
    if not (files or archives):
        raise missing(request, NAME, f"the images that {table.name} lists, as PNG, JPEG or images_*.tar.gz", [CSV])
    family = f"{NAME}-{stamp([], str(table.parent.resolve()))[:8]}"
    pack = packing.packed(request, f"{family}-images", files, archives, labels)
    # The journal is part of the key, because the indexes point at one pack and its rows.
    version = stamp([table, *lists, pack / packing.JOURNAL_FILE], _INDEX_FORMAT, request.skip_damaged)
    build = partial(_index, pack=pack, labels=labels, lists=lists, request=request)
    return cached_dataset(request.cache_dir, family, version, build, request.progress)


def _index(folder: Path, pack: Path, labels: packing.ReadLabels, lists: list[Path], request: DataRequest) -> Dataset:
    listed, entries = labels(), sorted(packing.read_journal(pack), key=lambda entry: entry.origin)
    keys = set(listed.keys)
    images = _by_key(entry for entry in entries if not entry.problem and entry.key in keys)
    at_risk = keys - set(images) if request.skip_damaged else keys  # an image with a sound copy is not left out
    problems = list({entry.key: entry.problem for entry in entries if entry.problem and entry.key in at_risk}.values())
    notes = damage_notes(problems, request)
    if not images:
        raise DataError(
            f"No image that the label table lists, such as {listed.names[0]}, can be used: {len(problems):,} of the "
            f"{len(entries):,} found are damaged, and the rest have other names. Check that the two belong together."
        )
    if unlisted := len({entry.key for entry in entries} - keys):
        notes["unlabelled-images"] = f"Images left out because the label table lacks them: {unlisted:,}."
    parts, split_notes = split(listed.take(np.flatnonzero([key in images for key in listed.keys])), lists)
    has_files = not any(entry.member for entry in images.values())
    digest, splits = hashlib.sha256(), {}
    for name, part in parts.items():
        entries = [images[key] for key in part.keys]
        digest.update(name.encode() + part.digest() + "".join(entry.digest for entry in entries).encode())
        splits[name] = write_split(
            folder,
            name,
            labels=part.findings,
            names=part.names,
            groups=part.patients,
            rows=np.array([entry.row for entry in entries]),
            files=[entry.source for entry in entries] if has_files else None,
            digests=digest_numbers(entry.digest for entry in entries),
        )
    notes |= duplicate_notes({name: [images[key].digest for key in part.keys] for name, part in parts.items()})
    used = sum(len(part.keys) for part in parts.values())
    if used < (full := max(FULL_IMAGES, len(listed.keys))):
        notes["subset"] = f"A subset of {used:,} of the {full:,} X-rays. Its scores do not compare with published ones."
    return Dataset(
        name=NAME,
        fingerprint=digest.hexdigest()[:16],
        classes=list(FINDINGS),
        multi_label=True,
        subset="subset" in notes,
        splits=splits,
        pack=str(pack / packing.PIXELS_FILE),
        has_files=has_files,
        skipped_damaged=len(problems),
        notes=split_notes | notes,
    )


def _by_key(entries: Iterable[packing.Entry]) -> dict[str, packing.Entry]:
    """Return the first entry of each key. Others of that key must be copies of it."""
    images: dict[str, packing.Entry] = {}
    for entry in entries:
        if (first := images.setdefault(entry.key, entry)).digest != entry.digest:
            raise DataError(
                f"{first.origin} and {entry.origin} are different images under one name. "
                "Move one of them, or its folder, out of the data folder."
            )
    return images


SPEC = DatasetSpec(
    title="NIH ChestX-ray14",
    credit="NIH Clinical Center, https://nihcc.app.box.com/v/ChestXray-NIHCC; Wang et al., CVPR 2017",
    image_size=224,
    channels=3,
    classes=14,
    train_examples=87_306,
    preset="chestxray-densenet121",
    normalize="imagenet",
    framing="crop",
    pack_shape=(264, 264, 1),
    multi_label=True,
    open=_open,
    fetch=_fetch,
)
