"""Custom images: a folder for each class, or shards. ImageNet and Imagenette are opened in the same way."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest, photograph_spec
from gpubench.datasets.image_folders.class_folders import open_class_folders
from gpubench.datasets.image_folders.indexing import ImageSet
from gpubench.datasets.image_folders.shards import open_shards
from gpubench.datasets.locate import candidate_folders, custom_path, missing, subfolders
from gpubench.errors import DataError
from gpubench.storage.cache.archives import unpack
from gpubench.storage.cache.packs import cached_folder, stamp


def open_image_set(facts: ImageSet, request: DataRequest) -> Dataset:
    """Open the first of the likely folders that holds shards or class folders."""
    if facts.classes is None:
        custom_path(request, facts.name, "a folder with a folder of images for each class")
    try:
        for root in _roots(facts, request):
            if dataset := open_shards(facts, request, root) or open_class_folders(facts, request, root):
                return dataset
    except OSError as error:  # such as a folder that may be listed, but not entered
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
    layout = "train/CLASS/ and val/CLASS/ folders" if facts.classes else "a folder of images for each class"
    wanted = [layout, "plain TFRecord shards named train-* and validation-*", *facts.archives[:1]]
    raise missing(request, facts.name, ", or ".join(wanted), downloadable=bool(facts.archives))


def _roots(facts: ImageSet, request: DataRequest) -> Iterator[Path]:
    """Yield the folders that may hold the data set, and then unpack its archives into the cache and yield theirs."""
    yield from (folders := candidate_folders(request, facts.name, *facts.subfolders))
    for archive in filter(Path.is_file, (folder / name for folder in folders for name in facts.archives)):
        fill = partial(_unpack, archive, request)
        pack = cached_folder(request.cache_dir, f"{facts.name}-files", stamp([archive]), fill, request.progress)
        yield from (pack / "files", *subfolders(pack / "files"))


def _unpack(archive: Path, request: DataRequest, folder: Path) -> None:
    unpack(archive, folder / "files", request.progress)


SPEC = photograph_spec(
    title="Custom images", preset="folder-resnet50", open=partial(open_image_set, ImageSet("folder"))
)
