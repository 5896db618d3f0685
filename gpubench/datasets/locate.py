"""Find a data set's files. If they are missing, say so, and name any format that is there but is not read."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path

import platformdirs

from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.tables import plain_name
from gpubench.errors import DataError
from gpubench.storage.cache.archives import reading

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN")
TAR = "tar archives (or WebDataset shards)"
CSV = "CSV tables"
NUMPY = "NumPy files"
_SUFFIXES = {
    TAR: (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"),
    "zip, 7z or RAR archives": (".zip", ".7z", ".rar"),
    "Parquet files": (".parquet", ".pq"),
    "Arrow files": (".arrow", ".feather"),
    "LMDB databases": (".mdb", ".lmdb"),
    "LevelDB databases": (".ldb",),
    "HDF5 files": (".h5", ".hdf5", ".hdf"),
    "MXNet RecordIO files": (".rec",),
    "FFCV files": (".beton",),
    "MosaicML streaming shards": (".mds", ".mds.zstd"),
    "Zarr arrays": (".zarr",),
    "compressed TFRecord files": (".tfrecord.gz", ".tfrecords.gz", ".tfrec.gz"),
    "MATLAB files": (".mat",),
    "PyTorch or pickle files": (".pt", ".pth", ".pkl", ".pkl.gz", ".pickle"),
    "DICOM or NIfTI files": (".dcm", ".dicom", ".nii", ".nii.gz"),
    "Excel workbooks": (".xlsx", ".xls"),
    NUMPY: (".npy", ".npz"),
    CSV: (".csv", ".csv.gz"),
}
_OTHER_READERS = {
    CSV: " For a table of image files and their labels, use --dataset table.",
    NUMPY: " For an .npz file of inputs and targets, use --dataset arrays.",
}
_TFDS_MARKS = (".tfrecord-", ".array_record-")  # as in imagenet2012-train.tfrecord-00000-of-01024
_ENTRIES = 1_000  # the search only improves a message, so it must stay quick


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is the system's, such as macOS's ._ files, and so no part of a data set."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def as_text(path: str | Path) -> str:
    """Return a path as text that can be printed and stored, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def entries(folder: Path) -> list[Path]:
    """Return a folder's files and subfolders in name order, without the hidden ones."""
    with reading(folder):
        return sorted((path for path in folder.iterdir() if not is_hidden(path.name)), key=lambda path: path.name)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def files_below(folder: Path, max_depth: float = math.inf) -> Iterator[str]:
    """Yield a folder's files in name order, then those of its subfolders. A linked folder is followed once."""

    def fail(error: OSError) -> None:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen or len(Path(parent).relative_to(folder).parts) > max_depth:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (os.path.join(parent, name) for name in sorted(names) if not is_hidden(name))  # noqa: PTH118


def candidate_folders(request: DataRequest, name: str, *usual_subfolders: str) -> list[Path]:
    """Return the existing folders that may hold the data set, most likely first.

    With --data-dir, these are its subfolder named after the set, then the folder itself. Otherwise it is the set's
    download folder. Each is followed by those that match its `usual_subfolders`. There is no fallback between
    --data-dir and the download, because the run would then use data that the user did not ask for.
    """
    root = request.data_dir
    with reading(root or request.cache_dir):
        if root is None:
            bases = [request.cache_dir / name]
        elif root.is_dir():
            named = (path for path in root.iterdir() if plain_name(path.name) == plain_name(name))
            bases = [*sorted(named, key=lambda path: (path.name != name, path.name)), root]
        else:
            problem = "is a file; give the folder that holds it" if root.exists() else "does not exist"
            raise DataError(f"--data-dir {root} {problem}.")
        folders = []
        for base in bases:
            folders += [base, *(path for pattern in usual_subfolders for path in sorted(base.glob(pattern)))]
        return [folder.absolute() for folder in folders if folder.is_dir()]


def missing(
    request: DataRequest, name: str, what: str, read: Collection[str] = (), downloadable: bool = True
) -> DataError:
    """Return the error for a data set whose files, `what`, were not found. It names any format there but `read`."""
    advice = "".join(unread_advice(folder, read) for folder in candidate_folders(request, name)[:1])
    command = f"gpubench download --dataset {name}"
    if request.cache_dir != platformdirs.user_cache_path("gpubench"):
        command += f" --cache-dir {shlex.quote(str(request.cache_dir))}"
    if downloadable:
        unset = ", and leave out --data-dir (and GPUBENCH_DATA_DIR)" if request.data_dir else ""
        advice += f" To download it, run `{command}`{unset}."
    advice += "" if request.data_dir else " For a copy that you have already, use --data-dir."
    place = f"--data-dir {request.data_dir}" if request.data_dir else request.cache_dir / name
    return DataError(f"No {name} data in {place}: looked for {what}.{advice}")


def unread_format(name: str) -> str | None:
    """Return the name of the unsupported format that a file name suggests, or None."""
    name = name.lower()
    if any(mark in name for mark in _TFDS_MARKS):
        return "TensorFlow Datasets shards"
    return next((kind for kind, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)


def unread_advice(folder: Path, read: Collection[str] = ()) -> str:
    """Return advice on the commonest unsupported format below `folder`, or "". The formats in `read` are accepted."""
    kinds = {path: unread_format(path.name) for path in islice(folder.rglob("[!.]*"), _ENTRIES)}
    if not (counts := Counter(kind for kind in kinds.values() if kind and kind not in read)):
        return ""
    commonest = max(counts, key=lambda kind: (kind != CSV, counts[kind]))  # a table often only describes the data
    example = min(path for path, kind in kinds.items() if kind == commonest).relative_to(folder)
    advice = _OTHER_READERS.get(commonest, " Unpack or convert them.")
    return f" It holds {commonest}, such as {example}, which are not read.{advice}"


def custom_path(request: DataRequest, name: str, what: str, fits: Callable[[Path], bool] = Path.exists) -> Path:
    """Return the file or folder that --data-dir names, for custom data. `what` describes one that `fits`."""
    if (path := request.data_dir) is None:
        raise DataError(f"--dataset {name} needs --data-dir: {what}.")
    if not fits(path):
        raise DataError(f"--data-dir {path} {'is not a file' if path.exists() else 'does not exist'}. Give {what}.")
    return path.absolute()
