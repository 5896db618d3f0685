"""Delete the weights and checkpoints of runs, and nothing else."""

import os
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from gpubench.result import CHECKPOINTS_FOLDER, LOCK_FILE, WEIGHTS_FILE, Result
from gpubench.storage.runs.history import is_live


@dataclass(frozen=True)
class Pruned:
    """What became of a run's weights and checkpoints. The fields are the keys of `prune --json`."""

    id: str
    run_dir: str
    state: Literal["deleted", "would-delete", "running", "error"]
    bytes: int = 0
    error: str | None = None


def weights_and_checkpoints(run: Result) -> list[Path]:
    paths = [Path(run.run_dir, name) for name in (WEIGHTS_FILE, CHECKPOINTS_FOLDER)]
    return [path for path in paths if os.path.lexists(path)]


def _is_folder(path: Path) -> bool:
    """Return whether `path` is a real folder. A symbolic link is not, so its target is never deleted."""
    return path.is_dir() and not path.is_symlink()


def _size_bytes(path: Path) -> int:
    return sum(map(_size_bytes, path.iterdir())) if _is_folder(path) else path.lstat().st_size


def _may_run_elsewhere(run: Result) -> bool:
    """Return whether a run that looks abandoned belongs to another host.

    It may be live, because some network file systems do not share locks between hosts.
    """
    abandoned = run.error is not None and run.error.kind == "abandoned"
    return abandoned and run.machine.host not in ("", socket.gethostname())


def prune(run: Result, *, dry_run: bool) -> Pruned:
    """Delete one run's weights and checkpoints, unless it is live, and return the outcome."""
    if is_live(Path(run.run_dir)) or _may_run_elsewhere(run):
        return Pruned(run.id, run.run_dir, "running")
    try:
        paths = weights_and_checkpoints(run)
        size_bytes = sum(map(_size_bytes, paths))
        if dry_run:
            return Pruned(run.id, run.run_dir, "would-delete", size_bytes)
        with FileLock(Path(run.run_dir, LOCK_FILE), timeout=0):  # so that a resume cannot start meanwhile
            for path in paths:
                if _is_folder(path):
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
    except Timeout:
        return Pruned(run.id, run.run_dir, "running")
    except OSError as error:
        message = f"Cannot delete {error.filename or run.run_dir}: {error.strerror}."
        return Pruned(run.id, run.run_dir, "error", error=message)
    return Pruned(run.id, run.run_dir, "deleted", size_bytes)
