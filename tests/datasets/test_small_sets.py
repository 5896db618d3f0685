import gzip
import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench import datasets
from gpubench.datasets.catalog.cifar10 import read_batch
from gpubench.datasets.catalog.mnist import IDX_FILES, read_idx
from gpubench.datasets.declaration import DataRequest
from gpubench.errors import DataError, UsageError
from gpubench.storage.cache.packs import read_index
from gpubench.storage.folders import cache_dir
from tests.small_sets import (
    cifar_binary,
    cifar_python,
    cifar_records,
    idx_bytes,
    idx_files,
    mnist_arrays,
    write_files,
    write_tar,
)

NPZ_KEYS = ("x_train", "y_train", "x_test", "y_test")


def opened(name, folder=None, **options):
    return datasets.spec(name).open(DataRequest(cache_dir(), folder, **options))


def sizes(dataset):
    return [split.examples for split in dataset.splits.values()]


def part(dataset, split):
    index = read_index(dataset.splits[split])
    return np.load(dataset.pack)[index["rows"]], index["labels"]


def test_digits_have_a_fixed_stratified_split():
    digits = opened("digits")
    assert (sizes(digits), digits.fingerprint) == ([1258, 180, 359], "de3a59e4957e2afb")
    assert datasets.spec("digits").train_examples == 1258
    counts = np.array([np.bincount(part(digits, split)[1]) for split in digits.splits])
    assert np.abs(counts / counts.sum(axis=0) - [[0.7], [0.1], [0.2]]).max() < 0.006
    assert len({name for split in digits.splits.values() for name in read_index(split)["names"]}) == 1797
    assert part(digits, "train")[0].max() == datasets.spec("digits").pixel_max


@pytest.mark.parametrize("name", ["digits", "mnist", "fashion-mnist", "cifar10"])
def test_holdout_is_refused(name):
    with pytest.raises(UsageError, match="has a validation part already"):
        opened(name, holdout=0.1)


def test_missing_data_names_the_command_and_never_falls_back(tmp_path):
    with pytest.raises(DataError, match=f"`gpubench download --dataset mnist --cache-dir {cache_dir()}`"):
        opened("mnist")
    write_files(cache_dir() / "mnist", idx_files(mnist_arrays()))
    assert sizes(opened("mnist")) == [44, 4, 10]
    with pytest.raises(DataError, match="No mnist data in --data-dir"):
        opened("mnist", tmp_path)
    with pytest.raises(DataError, match="does not exist"):
        opened("mnist", tmp_path / "typo")


def test_mnist_validates_on_its_first_twelfth(tmp_path):
    arrays = mnist_arrays()
    dataset = opened("mnist", write_files(tmp_path, idx_files(arrays)))
    assert dataset.subset
    assert "48 of 60,000" in dataset.notes["subset"]
    for split, at, rows in (("valid", 0, slice(4)), ("train", 0, slice(4, None)), ("test", 2, slice(None))):
        images, labels = part(dataset, split)
        assert np.array_equal(images, arrays[at][rows, ..., None])
        assert np.array_equal(labels, arrays[at + 1][rows])


def test_every_mnist_layout_has_one_fingerprint(tmp_path):
    arrays = mnist_arrays()
    plain = idx_files(arrays, gzipped=False)
    layouts = [
        idx_files(arrays),
        {f"mnist/{name}": data for name, data in plain.items()},
        {f"MNIST/raw/{name}": data for name, data in plain.items()},
        {name.replace("-idx", ".idx"): data for name, data in plain.items()},
        {f"{name}.gz": data for name, data in plain.items()},  # unpacked by a browser
    ]
    folders = [write_files(tmp_path / str(number), layout) for number, layout in enumerate(layouts)]
    np.savez_compressed(tmp_path / "mnist.npz", **dict(zip(NPZ_KEYS, arrays, strict=True)))
    assert len({opened("mnist", folder).fingerprint for folder in [*folders, tmp_path]}) == 1


def test_changed_files_are_packed_again(tmp_path):
    arrays = mnist_arrays()
    before = opened("mnist", write_files(tmp_path, idx_files(arrays)))
    arrays[3][0] = 9
    os.utime(write_files(tmp_path, idx_files(arrays)) / f"{IDX_FILES[3]}.gz", (1, 1))
    assert opened("mnist", tmp_path).fingerprint != before.fingerprint


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        (0, idx_bytes(mnist_arrays()[0])[:-5], "cut short"),
        (0, gzip.compress(idx_bytes(mnist_arrays()[0]))[:-5], "cut short"),
        (0, idx_bytes(mnist_arrays()[0]) + b"x", "damaged .* size 37633"),
        (0, b"<html>Not found</html>", "not an idx file"),
        (0, b"\0\0\x08\x03" + b"\xff" * 12, "damaged or cut short"),
        (0, idx_bytes(np.zeros((48, 32, 32), np.uint8)), "32, 32"),
        (0, idx_bytes(np.zeros(48, np.uint8)), "expected uint8 images"),
        (1, idx_bytes(np.full(48, 10, np.uint8)), "label 10, outside 0 to 9"),
        (1, idx_bytes(np.zeros(47, np.uint8)), "47 labels for 48 images"),
        (2, idx_bytes(np.zeros((0, 28, 28), np.uint8)), "holds 0 examples"),
        (3, None, "looked for all of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_idx_file_is_named(tmp_path, file, contents, message):
    files = idx_files(mnist_arrays(), gzipped=False) | {IDX_FILES[file]: contents}
    with pytest.raises(DataError, match=message) as caught:
        opened("mnist", write_files(tmp_path, {name: data for name, data in files.items() if data}))
    assert IDX_FILES[file] in str(caught.value)


@pytest.mark.parametrize(
    "change",
    [{"x_train": np.zeros((48, 28, 28))}, {"y_test": np.array([None] * 10)}, {"y_test": None}, "cut"],
)
def test_a_bad_npz_is_named(tmp_path, change):
    arrays = dict(zip(NPZ_KEYS, mnist_arrays(), strict=True)) | ({} if change == "cut" else change)
    np.savez(tmp_path / "mnist.npz", **{key: array for key, array in arrays.items() if array is not None})
    if change == "cut":
        os.truncate(tmp_path / "mnist.npz", 5000)
    with pytest.raises(DataError, match=r"mnist\.npz"):
        opened("mnist", tmp_path)


@given(st.integers(0, 10**6), st.integers(1, 255))
def test_a_damaged_gzipped_idx_file_never_gives_other_labels(tmp_path_factory, position, flip):
    labels, path = mnist_arrays()[1], tmp_path_factory.getbasetemp() / "labels.gz"
    data = bytearray(gzip.compress(idx_bytes(labels), mtime=0))
    data[position % len(data)] ^= flip
    path.write_bytes(data)
    try:
        assert np.array_equal(read_idx(path), labels)
    except DataError as error:
        assert "labels.gz" in str(error)


def test_real_mnist_is_whole_and_is_never_taken_for_fashion_mnist(real_data, tmp_path):
    dataset = opened("mnist", real_data)
    assert (sizes(dataset), dataset.subset, dataset.notes) == ([55_000, 5_000, 10_000], False, {})
    assert part(dataset, "valid")[1][:5].tolist() == [5, 0, 4, 1, 9]
    mixed = write_files(tmp_path, idx_files(mnist_arrays(test=10_000)))
    shutil.copyfile(real_data / "mnist" / f"{IDX_FILES[3]}.gz", mixed / f"{IDX_FILES[3]}.gz")
    for folder in (real_data / "mnist", mixed):
        with pytest.raises(DataError, match="belongs to mnist, not fashion-mnist"):
            opened("fashion-mnist", folder)


def test_full_sized_files_with_other_contents_get_a_note(tmp_path):
    arrays = [np.zeros(shape, np.uint8) for n in (60_000, 10_000) for shape in ((n, 28, 28), n)]
    dataset = opened("fashion-mnist", write_files(tmp_path, idx_files(arrays, gzipped=False)))
    assert (dataset.subset, list(dataset.notes)) == (False, ["not-official"])


def test_cifar_validates_on_its_last_tenth_and_reads_colour_planes(tmp_path):
    dataset = opened("cifar10", write_files(tmp_path, cifar_binary()))
    assert (sizes(dataset), dataset.subset) == ([18, 2, 4], True)
    images, labels = part(dataset, "valid")
    record = cifar_records()["data_batch_5"][-1]
    assert labels[-1] == record[0]
    assert images[-1, 2, 5].tolist() == [record[1 + plane * 1024 + 2 * 32 + 5] for plane in range(3)]


def test_every_cifar_layout_has_one_fingerprint(tmp_path):
    folders = [write_files(tmp_path / f"protocol{n}", cifar_python(n)) for n in range(2, 6)]
    folders += [write_files(tmp_path / "root" / "CIFAR-10", cifar_binary()), tmp_path / "root"]
    folders += [folders[-2] / "cifar-10-batches-bin"]
    for name, contents in (("binary", cifar_binary()), ("python", cifar_python())):
        folders.append(write_files(tmp_path / name, dict([*contents.items()][:2])))  # half unpacked
        write_tar(folders[-1] / f"cifar-10-{name}.tar.gz", dict(reversed(contents.items())))
    assert len({opened("cifar10", folder).fingerprint for folder in folders}) == 1


def test_cifar_needs_a_test_batch_and_one_training_batch(tmp_path):
    batches = list(cifar_binary().items())
    with pytest.raises(DataError, match=r"lacks data_batch_2.*test_batch"):
        opened("cifar10", write_files(tmp_path, dict(batches[:1])))
    assert opened("cifar10", write_files(tmp_path, dict(batches[-1:]))).splits["train"].examples == 4


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("b.bin", bytes(3072), "cut short"),
        ("b.bin", b"", "holds 0 examples"),
        ("b.bin", b"\x0a" + bytes(3072), "label 10"),
        ("b", pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "labels": [-1]}), "label -1"),
        ("b", pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "fine_labels": [0]}), "no 'labels'"),
        ("b", pickle.dumps({"data": np.zeros((1, 3072)), "labels": [0]}), "expected uint8"),
        ("b", pickle.dumps({"data": np.array([None]), "labels": [0]}), "array of object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_cifar_batch_is_explained(name, contents, message):
    with pytest.raises(DataError, match=message):
        read_batch(name, contents)


def test_a_pickle_cannot_run_code(tmp_path):
    with pytest.raises(DataError, match=r"asks for os\.mkdir"):
        read_batch("test_batch", f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    assert not (tmp_path / "ran").exists()


@given(st.integers(0, 10_000), st.sampled_from([2, 4, 5]))
def test_a_cut_pickle_is_named(length, protocol):
    with pytest.raises(DataError, match="batch is damaged"):
        read_batch("batch", next(iter(cifar_python(protocol).values()))[:length])


def test_the_real_cifar_layouts_agree(real_data):
    path = real_data / "cifar10-python" / "test_batch"
    images, labels = read_batch(str(path), path.read_bytes())
    dataset = opened("cifar10", real_data)
    assert sizes(dataset) == [9000, 1000, 2000]
    assert np.array_equal(images[:2000], part(dataset, "test")[0])
    assert np.array_equal(labels[:2000], part(dataset, "test")[1])
