"""Imagenette: ten easily told apart ImageNet classes, small enough to download."""

from functools import partial

from gpubench.datasets.catalog.folder import open_image_set
from gpubench.datasets.declaration import photograph_spec
from gpubench.datasets.image_folders.indexing import ImageSet
from gpubench.storage.cache.download import RemoteFile

CLASSES = {
    "n01440764": "tench",
    "n02102040": "English springer",
    "n02979186": "cassette player",
    "n03000684": "chain saw",
    "n03028079": "church",
    "n03394916": "French horn",
    "n03417042": "garbage truck",
    "n03425413": "gas pump",
    "n03445777": "golf ball",
    "n03888257": "parachute",
}
# Each class's place among ImageNet's 1,000, by its folder and by its name.
IMAGENET_PLACES = {
    name: place
    for names, place in zip(CLASSES.items(), (0, 217, 482, 491, 497, 566, 569, 571, 574, 701), strict=True)
    for name in names
}
_EXAMPLES = {"train": 9469, "test": 3925}
# The first is downloaded: it is the smallest edition whose images cover evaluation's short side of 256.
_EDITIONS = ("imagenette2-320", "imagenette2", "imagenette2-160")
_ARCHIVES = tuple(f"{edition}.tgz" for edition in _EDITIONS)
ARCHIVE = RemoteFile(
    _ARCHIVES[0],
    urls=("https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz",),
    checksums=("569b4497c98db6dd29f335d1f109cf315fe127053cedf69010d047f0188e158c",),
    size=341_663_724,
)


SPEC = photograph_spec(
    title="Imagenette",
    credit="ImageNet's images, selected by fast.ai; for non-commercial research and education only",
    classes=len(CLASSES),
    train_examples=_EXAMPLES["train"],
    preset="imagenette-resnet50",
    open=partial(open_image_set, ImageSet("imagenette", 10, CLASSES, _EXAMPLES, _EDITIONS, _ARCHIVES)),
    fetch=lambda request: request.download("imagenette", [ARCHIVE]),
)
