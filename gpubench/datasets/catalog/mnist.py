"""MNIST: 70,000 handwritten digits, in idx files, gzipped or not, or in Keras' .npz. Fashion-MNIST is read alike."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from gpubench.dataset_info import Dataset
from gpubench.datasets import small
from gpubench.datasets.declaration import DataRequest, DatasetSpec
from gpubench.datasets.formats.npz import list_arrays
from gpubench.datasets.formats.tables import plain_name
from gpubench.datasets.locate import NUMPY, candidate_folders, entries, missing
from gpubench.datasets.parts import refuse_holdout
from gpubench.errors import DataError
from gpubench.storage.cache.archives import read_limited, reading
from gpubench.storage.cache.download import RemoteFile
from gpubench.storage.cache.packs import cached_dataset, stamp

IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_NPZ_KEYS = ("x_train", "y_train", "x_test", "y_test")
_FULL = {"train": 60_000, "test": 10_000}
_SIDE = 28
_MAX_BYTES = 16 + _FULL["train"] * _SIDE * _SIDE  # of one file
_VALID_ONE_IN = 12  # 5,000 of 60,000

# The two sets share file names and sizes, so they are told apart by contents. For each of the four files:
# the CRC-32 of its first image or first 16 labels, which also identifies a subset taken from the start.
_LEADING_CRCS = {
    "mnist": (0x90A92752, 0xA684BA9B, 0x7EB3CD06, 0x054A250A),
    "fashion-mnist": (0xF270BEB5, 0x080CFC73, 0x52830860, 0xDF51E1C7),
}
_FINGERPRINTS = {"mnist": "9dfed41009ef4928", "fashion-mnist": "98ccd92848cd6097"}

mnist_like_spec = partial(DatasetSpec, image_size=_SIDE, channels=1, classes=small.CLASSES, train_examples=55_000)


def remote_files(bases: Sequence[str], facts: Sequence[tuple[int, str]]) -> list[RemoteFile]:
    """Return the downloads for IDX_FILES. `facts` gives each gzipped file's size and SHA-256."""
    return [
        RemoteFile(f"{name}.gz", tuple(f"{base}{name}.gz" for base in bases), (sha256,), size=size)
        for name, (size, sha256) in zip(IDX_FILES, facts, strict=True)
    ]


def open_set(request: DataRequest, name: str, classes: Sequence[str]) -> Dataset:
    refuse_holdout(request, name)
    paths = _find(request, name)
    build = partial(_build, name=name, classes=classes, paths=paths)
    return cached_dataset(request.cache_dir, name, stamp(paths), build, request.progress)


def _find(request: DataRequest, name: str) -> list[Path]:
    """Return the paths of the four idx files, or of one .npz file."""
    for folder in candidate_folders(request, name, "raw"):  # torchvision's layout
        present = {plain_name(path.name).removesuffix("gz"): path for path in entries(folder) if path.is_file()}
        for files in (IDX_FILES, [f"{name}.npz"]):
            if all(plain_name(file) in present for file in files):
                return [present[plain_name(file)] for file in files]
    raise missing(request, name, f"all of {', '.join(IDX_FILES)} (each gzipped or not), or {name}.npz", [NUMPY])


def _build(folder: Path, name: str, classes: Sequence[str], paths: list[Path]) -> Dataset:
    if len(paths) == 1:
        arrays, sources = _read_npz(paths[0]), [f"{paths[0]} ({key})" for key in _NPZ_KEYS]
    else:
        arrays, sources = list(map(read_idx, paths)), list(map(str, paths))
    examples = {}
    for part, at in (("train", 0), ("test", 2)):
        images = arrays[at][..., None] if arrays[at].ndim == 3 else arrays[at]
        examples[part] = images, arrays[at + 1]
        small.check_examples(examples[part], (_SIDE, _SIDE, 1), _FULL[part], f"{sources[at]} with {sources[at + 1]}")
    _refuse_other_set(name, arrays, sources)
    train, test = len(arrays[0]), len(arrays[2])
    split_of = np.repeat([1, 0, 2], [train // _VALID_ONE_IN, train - train // _VALID_ONE_IN, test])
    dataset = small.pack(folder, name, classes, examples, split_of, _FULL)
    if dataset.subset or dataset.fingerprint == _FINGERPRINTS[name]:
        return dataset
    note = f"These files have the size of {name} but other contents. Scores may not compare with published ones."
    return structs.replace(dataset, notes={"not-official": note})


def _refuse_other_set(name: str, arrays: list[np.ndarray], sources: list[str]) -> None:
    """Raise DataError if a file belongs to Fashion-MNIST when MNIST was asked for, or the reverse."""
    (other,) = set(_LEADING_CRCS) - {name}
    for array, source in zip(arrays, sources, strict=True):
        opening = array[:16] if array.ndim == 1 else array[0]
        if zlib.crc32(opening.astype(np.uint8).tobytes()) in _LEADING_CRCS[other]:
            raise DataError(
                f"{source} belongs to {other}, not {name}; the two share file names. "
                f"Use --dataset {other}, or point --data-dir at {name}."
            )


def read_idx(path: Path) -> np.ndarray:
    """Read an idx file of unsigned bytes: labels [n], or images [n, height, width]."""
    contents = read_limited(path, _MAX_BYTES, "an idx file")
    if contents[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
        raise DataError(f"{path} is not an idx file of bytes: it starts with {contents[:4]!r}. Get a fresh copy.")
    with reading(path):  # which names a file whose size is not the one in its header
        shape = np.frombuffer(contents, ">u4", count=contents[3], offset=4)
        return np.frombuffer(contents, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())


def _read_npz(path: Path) -> list[np.ndarray]:
    arrays = {array.name: array for array in list_arrays(path)}
    if absent := [key for key in _NPZ_KEYS if key not in arrays]:
        raise DataError(f"{path} has no {absent[0]}; Keras' file has {', '.join(_NPZ_KEYS)}.")
    return [arrays[key].whole() for key in _NPZ_KEYS]


FILES = remote_files(
    bases=(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://raw.githubusercontent.com/fgnt/mnist/master/",
    ),
    facts=(
        (9_912_422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
        (28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        (1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
        (4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
    ),
)

SPEC = mnist_like_spec(
    title="MNIST handwritten digits",
    credit='LeCun, Cortes and Burges, "MNIST handwritten digit database". CC BY-SA 3.0.',
    preset="mnist-cnn",
    open=partial(open_set, name="mnist", classes=tuple("0123456789")),
    fetch=lambda request: request.download("mnist", FILES),
)
