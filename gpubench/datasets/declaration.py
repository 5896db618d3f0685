"""The description of a data set (`DatasetSpec`), and the request to open or download one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from gpubench.dataset_info import Dataset
from gpubench.storage.cache.download import RemoteFile, fetch
from gpubench.storage.progress import Progress, silent

# none:     resized to the model's size if need be, and never augmented
# pad-crop: trains on a random crop of the image padded by 4, flipped half the time
# crop:     trains on a random 224/264 crop, flipped half the time; evaluates the whole image, resized
# box:      trains on a random box, flipped half the time; evaluates the centre 224 of a short side of 256
Framing = Literal["none", "pad-crop", "crop", "box"]


@dataclass(frozen=True)
class DataRequest:
    """Where to find a data set, and how to split it."""

    cache_dir: Path
    data_dir: Path | None = None
    split_scheme: str = "patient"
    split_seed: int = 0
    holdout: float | None = None
    label_base: int | None = None
    skip_damaged: bool = False
    sequence_length: int | None = None  # for a text; planning always gives one
    tokenizer: str = "chars"  # for a text: that, a hub name, or the path of a tokenizer.json
    loss: str | None = None  # --loss as typed, where it decides how targets are read
    mirrors: tuple[str, ...] = ()  # the only places to download from, if any are given
    parts: tuple[int, ...] = ()  # the archives to download, counted from 1; empty for all
    progress: Progress = silent

    def download(self, name: str, files: Sequence[RemoteFile]) -> None:
        """Download files into the cache's folder for the data set `name`."""
        fetch(files, self.cache_dir / name, mirrors=self.mirrors, progress=self.progress)


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """The properties of a data set that are known without reading its files."""

    title: str
    credit: str | None = None  # whom a published set's users should credit
    kind: Literal["images", "text", "arrays", "pipeline"] = "images"
    image_size: int = 0  # the default side of the model's input, in pixels
    channels: int = 0  # of the model's input; grey images are repeated to this number on the device
    classes: int | None = None  # None if it depends on the files
    train_examples: int | None = None  # in the full set, by the default split
    preset: str  # the default preset
    normalize: str = "unit"  # a choice of --normalize
    framing: Framing = "none"
    multi_label: bool = False
    pixel_max: int = 255
    pack_shape: tuple[int, int, int] | None = None  # set if packed images differ from the model's input
    # Finds, checks, splits and (once) packs the files. Never downloads.
    open: Callable[[DataRequest], Dataset]
    # Downloads into the cache, where `open` looks when there is no data_dir. None: nothing to download.
    fetch: Callable[[DataRequest], None] | None = None

    @property
    def stored_shape(self) -> tuple[int, int, int] | None:
        """The shape of a packed image, or None for "box" framing, where images keep their own sizes."""
        return None if self.framing == "box" else self.pack_shape or (self.image_size, self.image_size, self.channels)


# Photographs of any size, framed and scaled as ImageNet's usually are.
photograph_spec = partial(DatasetSpec, image_size=224, channels=3, normalize="imagenet", framing="box")
