"""Every pipeline feeds the same examples, and workers share them out without overlap."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gpubench.engines.tensorflow.pipelines.feed import ChunkFeed, batches
from gpubench.errors import UsageError
from gpubench.worker.batches.crops import Framing
from gpubench.worker.batches.images import read_examples
from gpubench.worker.batches.selection import InOrder, Shuffled, scored_positions
from gpubench.worker.batches.source import open_source
from tests.engines.tensorflow.harness import replicas_for
from tests.jobs import QUIET, job_for
from tests.planted import write_planted_xrays


def fed(flags, *, split="test", selection=None, first_step=0, take=-1):
    job = job_for(model="mlp", batch_size=4, **flags)
    source = open_source(job.config, job.task, job.dataset, split, training=split == "train")
    examples = len(source.labels)
    selection = selection or (Shuffled(examples, 0, 4) if split == "train" else InOrder(np.arange(examples), 4))
    dataset = batches(source, selection, tf.Variable(first_step, dtype=tf.int64), 1, QUIET)
    images, labels = map(np.concatenate, zip(*dataset.take(take).as_numpy_iterator(), strict=True))
    cut = None if split == "train" else examples
    return images[:cut].astype(int), labels[:cut]


@pytest.fixture(scope="module")
def sets(tmp_path_factory, small_cifar):
    xrays = write_planted_xrays(tmp_path_factory.mktemp("xrays"), patients=15)
    for index, file in enumerate(sorted(xrays.rglob("*.png"))):
        Image.open(file).convert(["L", "RGB", "RGBA"][index % 3]).save(file)
    folder, random = tmp_path_factory.mktemp("folder"), np.random.default_rng(0)
    forms = [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("RGB", "BMP")]
    for index in range(36):
        (mode, kind), parent = forms[index % 6], folder / ["train", "val"][index // 18] / "ab"[index // 6 % 2]
        image = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((50 + index, 70 - index))
        parent.mkdir(parents=True, exist_ok=True)
        image.convert(mode).save(parent / f"{index}.JPEG", kind, **({"subsampling": 0} if kind == "JPEG" else {}))
    return {
        "cifar10": {"dataset": "cifar10", "data_dir": small_cifar},
        "chestxray": {"dataset": "chestxray", "data_dir": str(xrays), "image_size": 48},
        "folder": {"dataset": "folder", "data_dir": str(folder), "image_size": 24},
    }


@pytest.mark.parametrize("name", ["cifar10", "chestxray", "folder"])
def test_pipelines_give_the_same_tensors_up_to_rounding(name, sets):
    pipelines = ["packed", "tfdata", "python", "tfrecord"][name == "folder" :]
    for split, compared in (("test", pipelines), ("train", pipelines[:-1])):  # a stream has its own order
        options = {"split": split, "first_step": 3, "take": 4} if split == "train" else {}
        (images, labels), *others = (fed(sets[name] | {"pipeline": one}, **options) for one in compared)
        assert images.std() > 5
        for other_images, other_labels in others:
            np.testing.assert_array_equal(other_labels, labels)
            errors = np.abs(other_images - images)
            if (name, split) == ("folder", "train"):  # the fast recipe: the same crops, and not the same pixels
                assert errors.max() > 2 > errors.mean()
            else:
                assert errors.max() <= (0 if name == "cifar10" else 2)


def test_switching_off_parallelism_and_prefetch_changes_no_example(sets):
    usual, _ = fed(sets["cifar10"], split="train", take=40)
    serial, _ = fed(sets["cifar10"] | {"parallel_calls": 0, "prefetch": 0}, split="train", first_step=7, take=33)
    np.testing.assert_array_equal(serial, usual[7 * 4 :])
    assert not np.array_equal(fed(sets["cifar10"] | {"augment": False}, split="train", take=40)[0], usual)


def test_batches_sliced_from_chunks_are_the_plain_ones_also_after_a_restart(sets):
    job = job_for(model="mlp", batch_size=4, **sets["cifar10"])
    source = open_source(job.config, job.task, job.dataset, "train", training=True)
    assert ChunkFeed.suits(source, replicas_for(job))
    feed = ChunkFeed(source)
    take = tf.function(feed.next)
    for first_step, steps in ((0, 40), (7, 70)):  # a chunk has 33 steps
        feed.start_at(first_step)
        sliced = map(np.concatenate, zip(*(take(feed.source) for _ in range(steps)), strict=True))
        plain = fed(sets["cifar10"], split="train", first_step=first_step, take=steps)
        for ours, theirs in zip(sliced, plain, strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("workers", [2, 20])  # fewer than the shards, and more
def test_workers_stream_disjoint_records(workers, sets):
    flags = sets["cifar10"] | {"pipeline": "tfrecord", "augment": False}
    first, second = (
        {image.tobytes() for image in fed(flags, split="train", selection=selection, take=150)[0]}
        for selection in (Shuffled(135, 0, 4 * workers, workers, index) for index in (0, 1))
    )
    assert not first & second
    assert len(first | second) == (135 if workers == 2 else 14)


def test_the_classic_shards_are_fed_with_their_labels(real_data):
    flags = {"dataset": "imagenet", "data_dir": str(real_data / "imagenet-tfrecords"), "image_size": 8}
    images, labels = fed(flags)
    assert images.shape == (128, 8, 8, 3)
    assert set(labels) <= set(range(10))
    assert all(len(np.unique(images[labels == label])) == 1 for label in set(labels))  # one shade to a label
    job, positions = job_for(model="mlp", batch_size=4, **flags), np.array([1, 126, 127])
    source = open_source(job.config, job.task, job.dataset, "test", training=False)
    few_images, few_labels = read_examples(source, *InOrder(positions, 3).take(0, 1))
    np.testing.assert_allclose(few_images, images[positions], atol=2)
    np.testing.assert_array_equal(few_labels, labels[positions])
    with pytest.raises(UsageError, match="TFRecord shards"):
        fed(flags | {"pipeline": "tfdata"})


@given(st.integers(1, 4), st.integers(1, 5), st.integers(20, 60), st.integers(0, 99))
def test_an_epoch_has_no_example_twice_and_workers_take_slices(workers, share, examples, seed):
    batch = workers * share
    steps = examples // batch
    positions, draws = Shuffled(examples, seed, batch).take(steps, steps)
    assert len(set(positions)) == steps * batch
    parts = [Shuffled(examples, seed, batch, workers, index).take(steps, 1) for index in range(workers)]
    np.testing.assert_array_equal(np.concatenate([part[0] for part in parts]), positions[:batch])
    np.testing.assert_array_equal(np.concatenate([part[1] for part in parts]), draws[:batch])


@given(st.integers(1, 3000), st.integers(1, 3000), st.lists(st.floats(0, 1, exclude_max=True, width=32), min_size=5))
def test_a_box_lies_inside_its_image(height, width, draws):
    for augment in (True, False):
        box = Framing("box", 8, augment).box(np.float32(height), np.float32(width), np.float32(draws), min)
        top, left, tall, wide = box
        assert 0 <= top < top + tall <= height
        assert 0 <= left < left + wide <= width


def test_a_partial_score_samples_the_whole_split():
    positions = scored_positions(1000, 50)
    assert len(set(positions)) == 50
    assert positions.max() > 800
