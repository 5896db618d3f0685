"""Find and open an ImageNet-style set, whether it is class folders or shards."""

from functools import partial
from pathlib import Path

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.image_folders import layouts
from gpubench.datasets.image_folders.class_folders import open_class_folders
from gpubench.datasets.image_folders.indexing import ImageSet
from gpubench.datasets.image_folders.shards import open_shards
from gpubench.datasets.locate import candidate_folders, custom_path, missing
from gpubench.datasets.parts import UNSPLIT
from gpubench.storage.cache.archives import unpack
from gpubench.storage.cache.packs import cached_folder, stamp


def open_image_set(facts: ImageSet, request: DataRequest) -> Dataset:
    """Find and open the data set. If only one of its archives is found, unpack that into the cache first."""
    if facts.classes is None:
        custom_path(request, facts.name, "a folder with a folder of images for each class")
    folders = [folder.absolute() for folder in candidate_folders(request, facts.name, *facts.subfolders)]
    if dataset := _open_first(facts, request, folders):
        return dataset
    for archive in filter(Path.is_file, (folder / name for folder in folders for name in facts.archives)):
        fill = partial(_unpack, archive, request)
        unpacked = (
            cached_folder(request.cache_dir, f"{facts.name}-files", stamp([archive]), fill, request.progress) / "files"
        )
        if dataset := _open_first(facts, request, [unpacked, *layouts.subfolders(unpacked)]):
            return dataset
    layout = "train/CLASS/ and val/CLASS/ folders" if facts.classes else "a folder of images for each class"
    wanted = [layout, "shards named train-* and validation-*", *facts.archives[:1]]
    raise missing(request, facts.name, ", or ".join(wanted), layouts.READ_LAYOUTS, downloadable=bool(facts.archives))


def _unpack(archive: Path, request: DataRequest, folder: Path) -> None:
    unpack(archive, folder / "files", request.progress)


def _open_first(facts: ImageSet, request: DataRequest, roots: list[Path]) -> Dataset | None:
    """Open the first of `roots` that holds shards or class folders. Return None if none does."""
    custom = facts.classes is None  # only custom data is split here; published sets keep their splits
    for root in roots:
        if shards := layouts.shard_files(root):
            return open_shards(facts, request, shards)
        if parts := layouts.part_folders(root):
            folders, notes = layouts.class_folders(parts)
            notes |= layouts.unread_parts(root, parts)
            if custom and len(folders) == 1:
                (only,) = folders.values()
                folders = {UNSPLIT: only}
        elif custom and layouts.subfolders(root):
            folders, notes = layouts.class_folders({UNSPLIT: root})
            layouts.check_parts_are_not_classes(root)
        else:
            continue
        return open_class_folders(facts, request, root, folders, notes)
    return None
