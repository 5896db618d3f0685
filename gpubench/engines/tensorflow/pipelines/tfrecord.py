"""Stream examples from TFRecord shards, several at a time: the user's own, or ones written once into the cache."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from gpubench.dataset_info import Shard
from gpubench.engines.tensorflow.pipelines.decoding import decoded
from gpubench.protocol import Phase
from gpubench.storage.atomic import replacing, write_bytes
from gpubench.storage.locks_and_space import sole_writer
from gpubench.worker.batches.selection import DRAWS, InOrder, Selection, Shuffled
from gpubench.worker.batches.source import Source
from gpubench.worker.channel import Channel

OPEN_FILES = 16
SHUFFLE_BUFFER = 4096
FORMAT = 1
RECORDS_PER_SHARD = 1024
LEAST_SHARDS = 16  # so that several readers, and several workers, each have some


@dataclass(frozen=True)
class RecordFile:
    path: str
    positions: np.ndarray  # of each record in the split; -1 for one that is left out


def batches(source: Source, selection: Selection, first_step: Any, channel: Channel) -> Any:
    """Return per-replica batches. Labels come from the index, where the scan settled their base."""
    shards, labels = source.dataset.splits[source.split].shards, tf.constant(source.labels)
    files = _given(shards) if shards else _written(source, channel)
    shape = None if source.pack is None else source.pack.shape[1:]

    def prepare(seed: Any, entry: tuple[Any, Any]) -> tuple[Any, Any]:
        record, position = entry
        data = tf.io.parse_single_example(record, {"image/encoded": tf.io.FixedLenFeature([], tf.string)})
        draws = tf.random.stateless_uniform([DRAWS], tf.stack([seed, position]))
        return decoded(data["image/encoded"], draws, source.framing, shape), tf.gather(labels, position)

    records = _endless(source, files, selection) if isinstance(selection, Shuffled) else _once(files, selection)
    seeded = tf.data.Dataset.from_tensors(0).flat_map(
        lambda _: tf.data.Dataset.range(source.config.seed * 2**31 + first_step.read_value(), 2**63 - 1)
    )
    examples = tf.data.Dataset.zip(seeded, records).map(prepare, source.parallel_calls)
    return examples.batch(source.config.batch_size, drop_remainder=True)


def _reader(files: list[RecordFile]) -> Callable[[Any], Any]:
    """Return a function from a file's number to its wanted (record, position) pairs."""
    paths = tf.constant([file.path for file in files])
    positions = tf.constant(np.concatenate([file.positions for file in files]), tf.int64)
    bounds = tf.constant(np.cumsum([0] + [len(file.positions) for file in files]), tf.int64)

    def read(number: Any) -> Any:
        own = positions[bounds[number] : bounds[number + 1]]
        records = tf.data.TFRecordDataset(paths[number]).take(tf.size(own, tf.int64))
        pairs = tf.data.Dataset.zip(records, tf.data.Dataset.from_tensor_slices(own))
        return pairs.filter(lambda _, position: position >= 0)

    return read


def _only(files: list[RecordFile], wanted: Callable[[np.ndarray], np.ndarray]) -> list[RecordFile]:
    kept = [RecordFile(file.path, np.where(wanted(file.positions), file.positions, -1)) for file in files]
    return [file for file in kept if (file.positions >= 0).any()]


def _endless(source: Source, files: list[RecordFile], selection: Shuffled) -> Any:
    """Return shuffled records without end. Workers take whole shards or, if those are too few, disjoint records."""
    workers, index = selection.workers, selection.worker_index
    files = _only(files, lambda positions: positions >= 0)
    files = files[index::workers] if len(files) >= workers else _only(files, lambda own: own % workers == index)
    cycle = min(OPEN_FILES, len(files))
    numbers = tf.data.Dataset.range(len(files)).shuffle(len(files), seed=selection.seed + 1)
    records = numbers.interleave(
        _reader(files), cycle, num_parallel_calls=source.parallel_calls and min(source.parallel_calls, cycle)
    )
    buffer = min(SHUFFLE_BUFFER, selection.examples // workers)
    return records.repeat().shuffle(buffer, seed=selection.seed + 1)


def _once(files: list[RecordFile], selection: InOrder) -> Any:
    """Return the records in order, then the first again as often as it takes to fill the last step."""
    files = _only(files, lambda positions: np.isin(positions, selection.positions))
    records = tf.data.Dataset.range(len(files)).flat_map(_reader(files))
    padding = selection.steps * selection.worker_batch - len(selection.positions)
    return records.concatenate(
        records.take(1).flat_map(lambda *pair: tf.data.Dataset.from_tensors(pair).repeat(padding))
    )


def _given(shards: list[Shard]) -> list[RecordFile]:
    files, start = [], 0
    for shard in shards:
        kept = np.ones(shard.records, bool)
        kept[shard.skip] = False
        files.append(RecordFile(shard.path, np.where(kept, start + np.cumsum(kept) - 1, -1)))
        start += int(kept.sum())
    return files


def _written(source: Source, channel: Channel) -> list[RecordFile]:
    """Write any missing shards. Training examples are shuffled first: no buffer could mix a split sorted by class."""
    examples = len(source.labels)
    order = np.random.RandomState(0).permutation(examples) if source.split == "train" else np.arange(examples)
    parts = np.array_split(order, min(examples, max(LEAST_SHARDS, examples // RECORDS_PER_SHARD)))
    # The name ties the shards to one pack or scan, whose index their positions refer to.
    prepared = Path(source.dataset.splits[source.split].index).parent.name
    folder = Path(source.config.cache_dir) / "tfrecords" / f"{prepared}-{FORMAT}"
    files = []
    for number, positions in enumerate(parts):
        path = folder / f"{source.split}-{number:05d}-of-{len(parts):05d}"
        if not _is_whole(path):
            channel.send(Phase(name="Writing TFRecord shards", done=number, total=len(parts)))
            with sole_writer(path):
                if not _is_whole(path):
                    _write(source, positions, path)
        files.append(RecordFile(str(path), positions))
    return files


def _is_whole(path: Path) -> bool:
    """Compare a shard with the size stored beside it: one that is cut between records reads without an error."""
    receipt = path.with_suffix(".size")
    return path.is_file() and receipt.is_file() and receipt.read_bytes() == b"%d" % path.stat().st_size


def _write(source: Source, positions: np.ndarray, path: Path) -> None:
    with replacing(path) as scratch, tf.io.TFRecordWriter(str(scratch)) as writer:
        for position in positions:
            example = tf.train.Example()
            features = example.features.feature
            features["image/encoded"].bytes_list.value.append(_encoded(source, position))
            features["image/class/label"].int64_list.value.extend(np.ravel(source.labels[position]).tolist())
            writer.write(example.SerializeToString())
    write_bytes(path.with_suffix(".size"), b"%d" % path.stat().st_size)


def _encoded(source: Source, position: int) -> bytes:
    if source.pack is None:
        assert source.files is not None
        return Path(source.files[position]).read_bytes()
    pack, rows = source.stored()
    image, buffer = pack[rows[position]], io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
