"""Read, crop and resize one image at a time, from its file, its shard or the pack."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from gpubench.datasets.formats.images import open_image
from gpubench.datasets.formats.tfrecords import image_at, record_offsets
from gpubench.worker.batches.crops import Framing, flipped
from gpubench.worker.batches.selection import DRAWS
from gpubench.worker.batches.source import Source

NO_RECORD = -1


class Requests:
    """Turns positions in a split into requests: rows that say where an image lies and how it is augmented.

    A request has a `file` and, if that is a shard, the record's offset as `number`; or no file, and a row of the pack.
    With these, a decoder process needs no copy of the split's index, which can take a gigabyte.
    """

    def __init__(self, source: Source, only: np.ndarray | None = None) -> None:
        """If `only` these positions will be asked for, the shards that hold none of them are not searched."""
        shards, count = source.dataset.splits[source.split].shards, source.examples
        if shards:
            sizes = [shard.records - len(shard.skip) for shard in shards]
            self._files, self._numbers = np.array([shard.path for shard in shards]), np.zeros(count, np.int64)
            self._file_of, offsets = np.repeat(range(len(shards)), sizes), np.split(self._numbers, np.cumsum(sizes))
            for place in range(len(shards)) if only is None else np.unique(self._file_of[only]):
                offsets[place][:] = record_offsets(shards[place])
        elif source.files is not None and source.config.pipeline != "packed":
            self._files, self._file_of, self._numbers = source.files, np.arange(count), np.full(count, NO_RECORD)
        else:
            self._files, self._file_of, self._numbers = np.array([""]), np.zeros(count, int), source.stored()[1]
        self.dtype = np.dtype([("file", self._files.dtype), ("number", np.int64), ("draws", np.float32, DRAWS)])

    def of(self, positions: np.ndarray, draws: np.ndarray) -> np.ndarray:
        requests = np.empty(len(positions), self.dtype)
        requests["file"], requests["number"] = self._files[self._file_of[positions]], self._numbers[positions]
        requests["draws"] = draws
        return requests


@dataclass(frozen=True)
class Decoder:
    """Turns a request into what the model sees."""

    framing: Framing
    shape: tuple[int, ...]  # of the result
    pack_file: str | None
    fast: bool  # random crops of JPEGs take `fast_jpeg`. Evaluation is always exact

    @classmethod
    def of(cls, source: Source) -> "Decoder":
        fast = source.framing.random and source.config.pipeline != "python" and source.pack is None
        return cls(source.framing, source.fed.shape, source.dataset.pack, fast and source.fed.shape[2] == 3)

    @cached_property
    def _pack(self) -> np.ndarray | None:
        return np.load(self.pack_file, mmap_mode="r") if self.pack_file else None

    @cached_property
    def fast_crop(self) -> Callable[..., bool] | None:
        """Imported on first use, because OpenCV is slow to load and most runs decode no JPEG."""
        return importlib.import_module("gpubench.worker.batches.fast_jpeg").random_crop if self.fast else None

    def decode(self, requests: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the requests' images, in `out` if that is given."""
        out = np.empty((len(requests), *self.shape), np.uint8) if out is None else out
        for image, (file, number, draws) in zip(out, requests.tolist(), strict=True):
            encoded = Path(file) if number == NO_RECORD or not file else image_at(file, number)
            if not file:
                assert self._pack is not None
                image[:] = self._cut(self._pack, number, draws)
            elif not (self.fast_crop and self.fast_crop(encoded, self.framing, draws, image)):
                name = file if number == NO_RECORD else f"at byte {number} of {file}"
                image[:] = self._exact(open_image(encoded, name), draws)
        return out

    def _cut(self, stored: np.ndarray, row: int, draws: np.ndarray) -> np.ndarray:
        return _resized(self.framing.cut(stored, np.array([row]), draws[None])[0], self.framing.side)

    def _exact(self, image: Image.Image, draws: np.ndarray) -> np.ndarray:
        if image.mode != (mode := "L" if self.shape[2] == 1 else "RGB"):
            image = image.convert(mode)
        if self._pack is not None:
            return self._cut(_resized(np.atleast_3d(np.asarray(image)), self._pack.shape[1])[None], 0, draws)
        top, left, height, width = self.framing.pixel_box(image.height, image.width, draws)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((self.framing.side, self.framing.side), Image.Resampling.BILINEAR)
        if self.framing.random and flipped(draws):
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.atleast_3d(np.asarray(image))


def read_examples(source: Source, positions: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a few examples' inputs and targets without an input pipeline, for uses in which no input is timed."""
    if not source.framing.side or (source.pack is not None and source.cut_shape == source.fed.shape):
        return source.cut(positions, draws)
    requests = Requests(source, only=positions).of(positions, draws)
    return replace(Decoder.of(source), fast=False).decode(requests), source.labels[positions]


def _resized(image: np.ndarray, side: int) -> np.ndarray:
    if image.shape[:2] == (side, side):
        return image
    pillow_image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return np.atleast_3d(np.asarray(pillow_image.resize((side, side), Image.Resampling.BILINEAR)))
