"""One split's examples, with all that a pipeline needs to know to feed them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpubench.config import RunConfig
from gpubench.dataset_info import ArraySpec, Dataset, Task
from gpubench.storage.cache.packs import read_index
from gpubench.worker.batches.crops import Framing
from gpubench.worker.batches.selection import Sampled, Shuffled

# A call into Python costs as much as a tiny model's step, so small batches are gathered many at once.
CHUNK_BYTES = 1 << 20
MOST_STEPS_PER_CHUNK = 64
MOST_GATHERING_THREADS = 8  # more only contend for Python's lock


@dataclass(frozen=True)
class Source:
    """Examples that have a row each: images, or the user's arrays."""

    config: RunConfig
    dataset: Dataset
    split: str
    framing: Framing  # its side is 0 for arrays, which are never resized
    fed: ArraySpec  # one example's inputs, as they reach the device. Grey images are not yet repeated
    labels: np.ndarray
    pack: np.ndarray | None
    rows: np.ndarray | None = None
    files: np.ndarray | None = None

    @property
    def examples(self) -> int:
        return len(self.labels)

    @property
    def parallel_calls(self) -> int | None:
        return self.config.parallel_calls or None

    @property
    def cut_shape(self) -> tuple[int, ...]:
        """The shape of an example that is cut from the pack, before any resize."""
        if not self.framing.side:
            return self.fed.shape
        side = self.framing.crop_side(self.stored()[0].shape[1])
        return side, side, self.fed.shape[2]

    @property
    def steps_per_chunk(self) -> int:
        """How many steps to gather at once. At most an epoch, since the input starts afresh after each validation."""
        if self.config.pipeline != "packed":
            return 1
        size = self.config.global_batch_size
        step_bytes = size * math.prod(self.cut_shape) * np.dtype(self.fed.dtype).itemsize
        return max(1, min(CHUNK_BYTES // step_bytes, MOST_STEPS_PER_CHUNK, self.examples // size))

    def training_order(self, workers: int = 1, worker_index: int = 0) -> Shuffled:
        return Shuffled(self.examples, self.config.seed, self.config.global_batch_size, workers, worker_index)

    def cut(self, positions: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return these examples' inputs from the pack, cropped and flipped if they are images, and their targets."""
        pack, rows = self.stored()
        return self.framing.cut(pack, rows[positions], draws), self.labels[positions]

    def stored(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.pack is not None and self.rows is not None
        return self.pack, self.rows


@dataclass(frozen=True)
class Text(Source):
    """Windows of a text, whose tokens are the `pack`. Its `labels` only give the form of the targets."""

    training: bool = False  # then a position is any token, and else the number of a window

    @property
    def examples(self) -> int:
        return self.dataset.splits[self.split].examples

    def training_order(self, workers: int = 1, worker_index: int = 0) -> Shuffled:
        assert self.pack is not None
        starts = len(self.pack) - self.fed.shape[0]
        return Sampled(starts, self.config.seed, self.config.global_batch_size, workers, worker_index)

    def cut(self, positions: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        length = self.fed.shape[0]
        starts = positions if self.training else positions * length
        windows = np.asarray(self.pack)[starts[:, None] + np.arange(length + 1)]
        return windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64)


def open_source(config: RunConfig, task: Task, dataset: Dataset, split: str, *, training: bool) -> Source:
    framing = Framing(task.image.framing if task.image else "none", config.image_size, training and config.augment)
    if task.kind == "language":
        tokens, form = np.load(dataset.splits[split].index, mmap_mode="r"), np.zeros((0, *task.example.shape), np.int64)
        return Text(config, dataset, split, framing, task.example, form, tokens, training=training)
    index = read_index(dataset.splits[split])
    pack = np.load(dataset.pack, mmap_mode="r") if dataset.pack else None
    shape = task.example.shape if pack is None else (*task.example.shape[:-1], pack.shape[-1])
    return Source(
        config=config,
        dataset=dataset,
        split=split,
        framing=framing,
        fed=ArraySpec(shape, task.example.dtype),
        # Classes become int64: TensorFlow keeps int32 on the host, so a GPU would have to fetch them in mid-step.
        labels=index["labels"].astype(task.targets.dtype, copy=False),
        pack=pack,
        rows=index.get("rows"),
        files=index.get("files") if dataset.has_files else None,
    )


def synthetic_batch(config: RunConfig, task: Task, replica: int, fed: ArraySpec | None = None) -> list[np.ndarray]:
    """Return a replica's random inputs and targets, over their whole ranges. `fed` overrides the inputs' form."""
    random, inputs = np.random.default_rng([config.seed, replica]), fed or task.example
    highest = task.image.pixel_max if task.image else 255 if inputs.dtype == "uint8" else None
    ids = task.example.vocabulary or (task.outputs if task.kind == "language" else 2)
    limits = (highest + 1 if highest else ids, 2 if task.multi_label or task.kind == "custom" else task.outputs)
    # Targets lie between 0 and 1, because a loss may take their logarithm or read them as chances.
    floats: list[Callable[..., np.ndarray]] = [random.standard_normal, random.random]
    return [
        draw((config.batch_size, *spec.shape), np.float32)
        if spec.dtype == "float32"
        else random.integers(0, limit, (config.batch_size, *spec.shape), np.dtype(spec.dtype))
        for spec, limit, draw in zip((inputs, task.targets), limits, floats, strict=True)
    ]
