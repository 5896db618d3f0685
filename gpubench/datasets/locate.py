"""Find the folders that may hold a data set, and build the error for a missing one."""

import math
import os
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

import platformdirs

from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.tables import plain_name
from gpubench.datasets.formats.unread import unread_advice
from gpubench.errors import DataError
from gpubench.storage.cache.archives import reading

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN")


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is the system's, such as macOS's ._ files, and so no part of a data set."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def as_text(path: str | Path) -> str:
    """Return a path as text that can be printed and stored, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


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
    download folder. Each is followed by its `usual_subfolders`. There is no fallback between --data-dir and the
    download, because the run would then use data that the user did not ask for.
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
        folders = (base / subfolder for base in bases for subfolder in ("", *usual_subfolders))
        return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def missing(
    request: DataRequest,
    name: str,
    what: str,
    convert_to: str = "the files that were looked for",
    read: Collection[str] = (),
    downloadable: bool = True,
) -> DataError:
    """Return the error for a data set that was not found. `what` names the files that were looked for.

    If the folder holds files in a format outside `read`, the message advises converting them to `convert_to`. For a
    `downloadable` set it gives the download command.
    """
    advice = "".join(unread_advice(folder, convert_to, read) for folder in candidate_folders(request, name)[:1])
    command = f"gpubench download --dataset {name}"
    if request.cache_dir != platformdirs.user_cache_path("gpubench"):
        command += f" --cache-dir {shlex.quote(str(request.cache_dir))}"
    if request.data_dir is None:
        place = str(request.cache_dir / name)
        advice += f" Run `{command}`." if downloadable else ""
        advice += " For a copy that you have already, use --data-dir."
    else:
        place = f"--data-dir {request.data_dir} or a {name} folder in it"
        instead = f" To use a download instead, leave out --data-dir (and GPUBENCH_DATA_DIR) and run `{command}`."
        advice += instead if downloadable else ""
    return DataError(f"No {name} data in {place}: looked for {what}.{advice}")


def files_by_plain_name(folder: Path) -> dict[str, Path]:
    """Return the files in `folder`, keyed by their names without case and punctuation."""
    with reading(folder):
        return {plain_name(path.name): path for path in sorted(folder.iterdir()) if path.is_file()}


def custom_path(request: DataRequest, name: str, what: str) -> Path:
    """Return the file or folder that --data-dir names, for custom data. `what` describes it in errors."""
    if request.data_dir is None:
        raise DataError(f"--dataset {name} needs --data-dir: {what}.")
    if not request.data_dir.exists():
        raise DataError(f"--data-dir {request.data_dir} does not exist. Give {what}.")
    return request.data_dir


def custom_file(request: DataRequest, name: str, suffix: str, what: str) -> Path:
    """Return the file that --data-dir names, for a data set that is one file. `what` describes it in errors."""
    path = custom_path(request, name, what)
    if path.is_file():
        return path.absolute()
    example = min(path.glob(f"*{suffix}"), default=None)
    hint = f", as in --data-dir {shlex.quote(str(example))}" if example else ""
    raise DataError(f"--data-dir {path} is not a file. --dataset {name} needs {what}{hint}.")
