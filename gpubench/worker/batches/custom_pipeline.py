"""A custom input pipeline: `f(batch_size, split)`, which gives batches of (inputs, targets)."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpubench.dataset_info import IGNORED, ArraySpec, Task
from gpubench.errors import DataError
from gpubench.models import custom
from gpubench.worker.channel import Channel
from gpubench.worker.custom_model import refusing_errors

if TYPE_CHECKING:
    from gpubench.worker.engine_api import Replicas

_PEEKED_EXAMPLES = 64
_VARIED = 4  # changes of target among them. The shards of a sorted set have equal targets too, but fewer changes


class CustomBatches(NamedTuple):
    """One worker's pass over a part of a custom pipeline."""

    batches: Iterator[list[np.ndarray]]
    length: float | None  # None if unknown, and infinite if the pipeline is endless
    examples: int | None = None  # where that is known without reading them


def _differ(replicas: "Replicas", arrays: Iterable[np.ndarray]) -> bool:
    checksum = zlib.crc32(b"".join(array.tobytes() for array in arrays))
    return len(set(replicas.of_each(checksum))) > 1


def is_unsharded(replicas: "Replicas", first_batches: Sequence[Sequence[np.ndarray]], channel: Channel) -> bool:
    """Tell, with a warning, whether all workers read the same examples in the same order. Collective.

    Random augmentation may change the inputs, so a varied sequence of equal targets shows it too.
    """
    inputs, targets = ([batch[part] for batch in first_batches] for part in (0, 1))
    other_inputs, other_targets = _differ(replicas, inputs), _differ(replicas, targets)
    changes = sum(bool(np.any(row != following)) for row, following in pairwise(chain(*targets)))
    if other_targets or (other_inputs and changes < _VARIED):
        return False
    channel.warn(
        "unsharded-pipeline",
        "Your pipeline gives every worker the same stream, so each reads all of it and keeps its share. If input "
        "limits the rate, shard the stream by rank.",
    )
    return True


@dataclass(frozen=True)
class CustomPipeline:
    name: str  # FILE.py:function
    batch_size: int
    batches_alone: int = 0  # of the training part, for a lone replica; 0 if unknown

    @property
    def peeked_batches(self) -> int:
        """How many `is_unsharded` needs."""
        return -(-_PEEKED_EXAMPLES // self.batch_size)

    def is_shorter(self, replicas: "Replicas", length: float | None) -> bool:
        """Tell whether the training part has sharded itself, and so has fewer batches than alone. Collective."""
        return replicas.anywhere(length is not None and length < self.batches_alone)

    def open(self, split: str) -> Any:
        """Return what the function returns: None if it has no such part."""
        file = custom.parse_pipeline(self.name)
        assert file is not None
        with refusing_errors(f"{self.name} failed for the split {split!r}"):
            # Each validation opens it again. Under one name, the module of the last time is freed, with any data in it.
            return file.load_function(f"gpubench_pipeline_{split}")(self.batch_size, split)

    def pair(self, batch: Any) -> tuple[Any, Any]:
        """Return a batch's inputs and targets, or refuse any other structure."""
        if not isinstance(batch, tuple | list) or len(batch) != 2 or not all(hasattr(part, "shape") for part in batch):
            parts = [type(part).__name__ for part in batch[:4]] if isinstance(batch, tuple | list) else []
            raise DataError(
                f"{self.name} must give pairs of two tensors, (inputs, targets), and gave a "
                f"{type(batch).__name__}{f' of {parts}' if parts else ''}. Have its collate function pick the two."
            )
        return batch[0], batch[1]

    def check_shapes(self, inputs: tuple[int, ...], targets: tuple[int, ...], example: tuple[int, ...]) -> None:
        """Refuse a batch of the wrong size or shape. Only a short one, as ends an epoch, is allowed."""
        if not inputs or inputs[:1] != targets[:1] or inputs[0] > self.batch_size:
            raise DataError(
                f"{self.name} gave inputs of shape {inputs} and targets of shape {targets}. Both must begin with the "
                f"batch size that it was given, {self.batch_size}."
            )
        if inputs[1:] != example:
            raise DataError(
                f"{self.name} gave examples of shape {example} and then {inputs[1:]}. Pad or resize them to one shape."
            )

    def check_targets(self, task: Task, targets: np.ndarray) -> None:
        """Refuse targets that do not fit the task which the first batches showed. A cast would change them unseen."""
        if task.targets.dtype == "float32" or task.kind == "custom":
            return
        if task.kind == "language":
            targets = np.where(targets == IGNORED, 0, targets)
        one_hot = is_one_hot(task, targets.shape)
        fits = targets.min() >= 0 and targets.max() < (2 if one_hot or task.multi_label else task.outputs)
        is_whole = targets.dtype.kind != "f" or not (targets % 1).any()
        if not (fits and is_whole) or (one_hot and (targets.sum(axis=1) != 1).any()):
            raise DataError(self.misfit_message(task))

    def misfit_message(self, task: Task) -> str:
        kind = "tokens" if task.kind == "language" else "classes"
        seen = "labels of 0 and 1" if task.multi_label else f"{kind} from 0 to {task.outputs - 1}, one in each place"
        return (
            f"A later batch of {self.name} has other targets than its first ones, which showed {seen}. "
            "Shuffle the examples, or say with --loss what the targets are."
        )


def is_one_hot(task: Task, shape: tuple[int, ...]) -> bool:
    """Return whether a batch of targets of this shape has a column for each class, where the task needs numbers."""
    return task.targets == ArraySpec((), "int64") and len(shape) == 2 and shape[1] > 1


def fed_targets(task: Task, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    targets = targets.argmax(axis=1) if is_one_hot(task, targets.shape) else targets
    if task.token_targets == "inputs":
        targets = np.pad(targets[:, 1:].astype(np.int64), [(0, 0), (0, 1)], constant_values=IGNORED)
    if task.masks_zero:
        targets = np.where(inputs == 0, IGNORED, targets.astype(np.int64))
    return targets.reshape(len(targets), *task.targets.shape).astype(task.targets.dtype)
