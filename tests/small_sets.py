"""Write made-up data in the layouts of MNIST and CIFAR-10."""

import gzip
import io
import pickle
import struct
import tarfile

import numpy as np

from gpubench.datasets.catalog.mnist import IDX_FILES

BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")


def write_tar(path, contents, mode="w:gz"):
    with tarfile.open(path, mode) as tar:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def write_files(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def mnist_arrays(train=48, test=10):
    random = np.random.default_rng(0)
    return [
        array
        for count in (train, test)
        for array in (
            random.integers(0, 256, (count, 28, 28), np.uint8),
            np.arange(count, dtype=np.uint8) % 10,
        )
    ]


def idx_bytes(array):
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()


def idx_files(arrays, gzipped=True):
    pairs = zip(IDX_FILES, map(idx_bytes, arrays), strict=True)
    return {f"{name}.gz": gzip.compress(data, mtime=0) for name, data in pairs} if gzipped else dict(pairs)


def cifar_records():
    """For each batch, four rows of a label and 3,072 pixels."""
    records = np.random.default_rng(0).integers(0, 256, (len(BATCHES), 4, 3073), np.uint8)
    records[..., 0] %= 10
    return dict(zip(BATCHES, records, strict=True))


def cifar_binary():
    return {f"cifar-10-batches-bin/{name}.bin": rows.tobytes() for name, rows in cifar_records().items()}


def cifar_python(protocol=2):
    return {
        f"cifar-10-batches-py/{name}": pickle.dumps(
            {b"data": rows[:, 1:].copy(), b"labels": list(rows[:, 0].astype(int))}, protocol
        )
        for name, rows in cifar_records().items()
    }
