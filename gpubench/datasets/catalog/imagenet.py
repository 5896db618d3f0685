"""ImageNet (ILSVRC 2012), from the user's copy: image-net.org gives it out only after a sign-up."""

from functools import partial

from gpubench.datasets.catalog.folder import open_image_set
from gpubench.datasets.declaration import photograph_spec
from gpubench.datasets.image_folders.indexing import ImageSet

_EXAMPLES = {"train": 1_281_167, "test": 50_000}
_SUBFOLDERS = ("ILSVRC2012", "ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")


SPEC = photograph_spec(
    title="ImageNet (ILSVRC 2012)",
    credit="ImageNet, Princeton and Stanford; for non-commercial research and education only",
    classes=1000,
    train_examples=_EXAMPLES["train"],
    preset="imagenet-resnet50",
    open=partial(open_image_set, ImageSet("imagenet", 1000, examples=_EXAMPLES, subfolders=_SUBFOLDERS)),
)
