"""The fast path: gather and crop whole batches from one memory-mapped uint8 array."""

from typing import Any

import numpy as np
import tensorflow as tf

from gpubench.core.pipelines.framing import resized
from gpubench.core.pipelines.selection import Selection
from gpubench.core.pipelines.source import Source, from_numpy, step_numbers

# A call into Python costs as much as a tiny model's step, so small batches are gathered many at once.
CHUNK_BYTES = 1 << 20
MOST_STEPS_PER_CHUNK = 64


def batches(source: Source, selection: Selection, first_step: Any) -> Any:
    pack, rows = source.stored()
    size, side = source.config.batch_size, source.framing.crop_side(pack.shape[1])
    step_bytes = source.config.global_batch_size * side * side * source.channels
    steps = max(1, min(CHUNK_BYTES // step_bytes, MOST_STEPS_PER_CHUNK, len(rows) // source.config.global_batch_size))

    def gather(step: np.int64) -> tuple[np.ndarray, ...]:
        positions, draws = selection.take(int(step), steps)
        arrays = source.framing.cut(pack, rows[positions], draws), source.labels[positions]
        return tuple(array.reshape(-1, size, *array.shape[1:]) for array in arrays)

    specs = (
        tf.TensorSpec([None, size, side, side, source.channels], tf.uint8),
        source.label_spec(None, size),
    )
    parallel = source.parallel_calls and min(source.parallel_calls, 8)  # more only contend for Python's lock
    chunks = step_numbers(selection, first_step, steps).map(lambda step: from_numpy(gather, step, specs), parallel)
    if side == source.framing.side:
        return chunks.unbatch()
    return chunks.unbatch().map(
        lambda images, labels: (resized(images, source.framing.side), labels), source.parallel_calls
    )
