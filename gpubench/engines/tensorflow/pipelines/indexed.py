"""The pipelines that take each step's examples by their positions: `packed`, `tfdata` and `python`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpubench.engines.tensorflow.pipelines.decoding import decoded, framed, resized
from gpubench.worker.batches.images import Decoder, Requests
from gpubench.worker.batches.selection import Selection
from gpubench.worker.batches.source import MOST_GATHERING_THREADS, Source

Gather = Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]  # from positions and draws, to a row for each


def _chunks(
    source: Source, selection: Selection, first_step: Any, gather: Gather, group: list[int], threads: int | None = None
) -> Any:
    """Return what `gather` makes of each chunk of steps, with the examples stacked in groups of the shape `group`.

    Each new iterator reads the variable `first_step` afresh, so a restart traces nothing.
    """
    steps, one_example = source.steps_per_chunk, gather(*(part[:1] for part in selection.take(0, 1)))
    specs = [tf.TensorSpec([None, *group, *array.shape[1:]], tf.as_dtype(array.dtype)) for array in one_example]

    def in_numpy(step: np.int64) -> list[np.ndarray]:
        return [array.reshape(-1, *group, *array.shape[1:]) for array in gather(*selection.take(int(step), steps))]

    def chunk(step: Any) -> tuple[Any, ...]:
        values = tf.numpy_function(in_numpy, [step], [spec.dtype for spec in specs], stateful=False)
        return tuple(tf.ensure_shape(value, spec.shape) for value, spec in zip(values, specs, strict=True))

    stop, start = 2**62 if selection.steps is None else selection.steps, tf.data.Dataset.from_tensors(0)
    return start.flat_map(lambda _: tf.data.Dataset.range(first_step.read_value(), stop, steps)).map(chunk, threads)


def packed_chunks(source: Source, selection: Selection, first_step: Any) -> Any:
    """Return stacks of batches from the pack, cropped but not yet resized."""
    threads = source.parallel_calls and min(source.parallel_calls, MOST_GATHERING_THREADS)
    return _chunks(source, selection, first_step, source.cut, [source.config.batch_size], threads)


def packed(source: Source, selection: Selection, first_step: Any) -> Any:
    """The fast path: gather and crop whole batches from one memory-mapped array."""
    cut = packed_chunks(source, selection, first_step).unbatch()
    if source.cut_shape == source.fed.shape:
        return cut
    return cut.map(lambda images, labels: (resized(images, source.framing.side), labels), source.parallel_calls)


def tfdata(source: Source, selection: Selection, first_step: Any) -> Any:
    """The usual tf.data pipeline: decode and augment each example, from its file or else its row of the pack."""
    files = None if source.files is None else np.array([os.fsencode(file) for file in source.files], object)
    shape = None if source.pack is None else source.pack.shape[1:]

    def pick(positions: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, ...]:
        if files is not None:
            return files[positions], draws, source.labels[positions]
        pack, rows = source.stored()
        return np.asarray(pack[rows[positions]]), draws, source.labels[positions]

    def prepare(raw: Any, draws: Any, label: Any) -> tuple[Any, Any]:
        if files is None:
            return framed(raw, draws, source.framing), label
        return decoded(tf.io.read_file(raw), draws, source.framing, shape), label

    examples = _chunks(source, selection, first_step, pick, []).unbatch()
    return examples.map(prepare, source.parallel_calls).batch(source.config.batch_size, drop_remainder=True)


def python(source: Source, selection: Selection, first_step: Any) -> Any:
    """Plain Python with Pillow and NumPy: one example at a time, on one core."""
    decoder, requests = Decoder.of(source), Requests(source)

    def decode(positions: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, ...]:
        return decoder.decode(requests.of(positions, draws)), source.labels[positions]

    return _chunks(source, selection, first_step, decode, [source.config.batch_size]).unbatch()
