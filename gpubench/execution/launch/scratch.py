"""Temporary folders that go away even after `kill -9`: whoever makes the next one removes those left behind."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpubench.errors import RunError

_PREFIX = "gpubench-"


@contextmanager
def scratch_folder(keep_after: type[Exception] | tuple[()] = RunError) -> Iterator[Path]:
    """Yield a private temporary folder. By default it is kept after a RunError, which may point to a log in it.

    A folder in use is locked. It is also marked with this host's name, because other hosts may not see the lock.
    """
    mark = f".scratch-{socket.gethostname()}"
    for stale in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(stale):
            if stale.lstat().st_uid == os.getuid() and (stale / mark).exists():
                shutil.rmtree(stale)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with _locked(folder, wait=True), ExitStack() as removal:
        removal.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            (folder / mark).touch()
            yield folder
        except keep_after:
            removal.pop_all()
            (folder / mark).unlink(missing_ok=True)
            raise


@contextmanager
def _locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
