"""Lock devices, so that one user's benchmarks run on each device one at a time.

Each device has a lock file, which its holders keep under a shared `flock`. The kernel releases it however they exit.
A guard file makes acquiring several devices atomic, so overlapping sets cannot deadlock.
"""

import fcntl
import hashlib
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from gpubench.errors import RunError, UsageError
from gpubench.storage.folders import user_path
from gpubench.storage.progress import Progress, silent
from gpubench.storage.scrubbing import scrub

# Cron sets neither $TMPDIR nor $XDG_RUNTIME_DIR, and several hosts may share a home folder.
SHARED_FOLDER = Path("/tmp")
_POLL_SECONDS = 0.1
_GUARD_SECONDS = 2.0  # the guard is held for microseconds, unless its holder is suspended


class _Holder(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of a lock file: who holds the device."""

    format: int = 1
    pid: int
    command: str
    since: str
    share: str | None

    def __str__(self) -> str:
        return f"{'the cluster of ' if self.share else ''}process {self.pid} (`{self.command}`, since {self.since})"


@contextmanager
def hold_devices(
    uuids: Sequence[str], *, timeout: float, share_key: str | None = None, progress: Progress = silent
) -> Iterator[None]:
    """Lock these GPUs, or the CPU if there are none, waiting up to `timeout` seconds.

    The lock is not re-entrant: another thread waits as another process does. Holders with the same `share_key` (the
    host processes of one cluster) share a device. `progress` is told once of each holder that is waited for.
    """
    given = os.environ.get("GPUBENCH_LOCK_DIR")
    folder = user_path(given).absolute() if given else SHARED_FOLDER / f"gpubench-locks-{os.getuid()}"
    devices = {folder / (re.sub(r"[^\w-]", "_", name) + ".lock"): name for name in uuids or ["CPU"]}
    share = None if share_key is None else hashlib.sha256(os.fsencode(share_key)).hexdigest()
    deadline, reported = time.monotonic() + timeout, None
    with ExitStack() as held:
        while busy := _try_acquire(folder, devices, share, held):
            if time.monotonic() >= deadline:
                advice = "try later, or raise --lock-timeout."
                raise RunError(f"{busy}. Gave up after {timeout:g} seconds: {advice}", kind="device-busy")
            if busy != reported:
                progress(f"{busy}. Waiting up to {timeout:g} seconds.", 0, None, "")
                reported = busy
            time.sleep(_POLL_SECONDS)
        yield


def _try_acquire(folder: Path, devices: dict[Path, str], share: str | None, held: ExitStack) -> str | None:
    """Lock all the devices until `held` closes and return None, or lock none and return who holds one."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.environ.get("GPUBENCH_LOCK_DIR") and (folder.is_symlink() or folder.stat().st_uid != os.getuid()):
            raise OSError("it is a link, or another user's")
        with (folder / "guard").open("ab") as guard, ExitStack() as opened:
            if not _lock(guard, fcntl.LOCK_EX, _GUARD_SECONDS):
                return f"A suspended gpubench process holds {folder / 'guard'}"
            for path, name in devices.items():
                file = opened.enter_context(path.open("a+b", buffering=0))
                if is_free := _lock(file, fcntl.LOCK_EX):
                    _write_holder(file, share)
                holder = _read_holder(path)
                is_ours = is_free or (share and holder and holder.share == share)
                if not (is_ours and _lock(file, fcntl.LOCK_SH)):
                    return f"{'The CPU' if name == 'CPU' else name} is in use by {holder or 'another benchmark'}"
            held.enter_context(opened.pop_all())
            return None
    except OSError as error:
        raise UsageError(
            f"Cannot keep device locks in {folder}: {error.strerror or error}. "
            "Set GPUBENCH_LOCK_DIR to a folder of yours on a local disk."
        ) from error


def _lock(file: BinaryIO, kind: int, wait_seconds: float = 0.0) -> bool:
    deadline = time.monotonic() + wait_seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.002)


def _write_holder(file: BinaryIO, share: str | None) -> None:
    words = shlex.join(["gpubench", *sys.argv[1:]]).encode(errors="replace").decode()
    since = time.strftime("%Y-%m-%d %H:%M:%S")
    file.truncate(0)
    with suppress(OSError):  # on a full disk the lock still works; only the holder's name is missing
        file.write(msgspec.json.encode(_Holder(pid=os.getpid(), command=scrub(words)[:200], since=since, share=share)))


def _read_holder(path: Path) -> _Holder | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=_Holder)
    return None
