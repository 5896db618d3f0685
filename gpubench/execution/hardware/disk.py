"""Measure the storage behind a folder, past the page cache, in files that are gone afterwards."""

import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from gpubench.errors import StoppedBySignal, UsageError, check_utf8
from gpubench.execution.hardware import small_files
from gpubench.execution.launch.signals import Caught, catching
from gpubench.hardware_report import Cause, Disk
from gpubench.storage.folders import user_path
from gpubench.storage.locks_and_space import readable_size
from gpubench.storage.progress import Progress, silent
from gpubench.system.machine import usable_cores

STREAMS, BLOCK_BYTES = 16, 4 * 2**20  # each stream has its own file, which a parallel file system may place anywhere
SECONDS = 3.0  # of each test
FREE_SHARE, MOST_BYTES = 0.1, 8 * 10**9
LEAST_FREE_BYTES = 10**9  # so that FREE_SHARE of it holds a block for each stream
SMALL_FILES, SMALL_READERS = 2048, 64  # eight loaders for each of eight cards
_MOST_PROCESSES = 8  # of readers: one interpreter cannot open files as fast as a good disk serves them
_PREFIX = ".gpubench-disk-"
IN_MEMORY = Cause(
    "disk-in-memory", "Its files stay in memory, so there is no disk to measure.", "Name a folder on the storage."
)
NO_DIRECT_IO = Cause(
    "no-direct-io",
    "Its file system cannot be made to read past its cache, so only writes were measured.",
    "Time its reads with `gpubench diagnose` on data larger than the host's memory.",
)


def check_folder(name: str) -> Path:
    """Return the folder's absolute path, or raise UsageError if it cannot be tested."""
    if not (name and user_path(name).is_dir()):
        raise UsageError(f"--disk {name!r} is not a folder. Name one on the storage that holds the training data.")
    folder = user_path(name).resolve()
    check_utf8(str(folder))
    try:
        tempfile.TemporaryFile(dir=folder, prefix=_PREFIX).close()
    except OSError as error:
        raise UsageError(f"--disk cannot write in {folder}: {error.strerror}. Name another folder there.") from None
    if (free := shutil.disk_usage(folder).free) < LEAST_FREE_BYTES:
        raise UsageError(
            f"--disk needs {readable_size(LEAST_FREE_BYTES)} free, but {folder} has {readable_size(free)}. "
            "Free some space, or name another folder."
        )
    return folder


def measure_disk(folder: Path, progress: Progress = silent, hosts: int = 1) -> Disk:
    """Return the rates, not yet judged. `hosts` may be testing this folder at once, and split its share of space."""
    kind, rates, causes = _file_system(folder), {}, []
    with catching() as caught:
        try:
            with _nameless_files(folder, 1) as (probe,):
                # ZFS may accept direct I/O and still answer from a cache of its own.
                in_memory, direct = _stays_in_memory(probe), _make_direct(probe) and kind != "zfs"
            if in_memory or not direct:
                causes.append(IN_MEMORY if in_memory else NO_DIRECT_IO)
            budget = int(min(MOST_BYTES, FREE_SHARE * shutil.disk_usage(folder).free / hosts))
            for field, rate in () if in_memory else _rates(folder, budget, direct, caught, progress):
                rates[field] = rate
        except OSError as error:
            causes.append(_failed(error))
    if caught.received:
        raise StoppedBySignal(caught.received)
    return Disk(path=str(folder), file_system=kind, causes=causes, **rates)  # type: ignore[arg-type]


def _failed(error: OSError) -> Cause:
    """Return the cause for a test that the system ended. Only an I/O error is the storage's fault."""
    seen = f"The test ended early: {error.strerror}."
    if error.errno == errno.EIO:
        return Cause("disk-errors", seen, "Read the kernel's log, and check the drive or the file server.")
    return Cause("disk-untested", seen, "Check the folder's free space and quota, and test again.")


def _rates(folder: Path, budget: int, direct: bool, caught: Caught, progress: Progress) -> Iterator[tuple[str, float]]:
    """Yield each figure under its name. Without direct I/O only writes can be timed, because they end in a flush."""
    with _nameless_files(folder, STREAMS) as files:
        for file in files:
            _make_direct(file)
        progress("Disk: writing", 0, None, "")
        yield "write_gb_per_second", _gb_per_second(partial(_write, budget // STREAMS), files, caught)
        if not direct or caught.received:
            return
        progress("Disk: reading", 0, None, "")
        yield "read_gb_per_second", _gb_per_second(_read, files, caught)
    progress("Disk: reading small files", 0, None, "")
    with tempfile.TemporaryDirectory(dir=folder, prefix=_PREFIX) as private:  # readers open these by name
        _write_small_files(private, min(SMALL_FILES, budget // small_files.FILE_BYTES), caught)
        if not caught.received:
            yield "small_files_per_second", _files_per_second(private)


def _file_system(folder: Path) -> str | None:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else None


@contextmanager
def _nameless_files(folder: Path, count: int) -> Iterator[list[int]]:
    """Yield the descriptors of files that the system frees however this process ends."""
    with ExitStack() as stack:
        yield [stack.enter_context(tempfile.TemporaryFile(dir=folder, prefix=_PREFIX)).fileno() for _ in range(count)]


def _make_direct(file: int) -> bool:
    """Ask that the file bypass the page cache, and return whether it will."""
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_DIRECT)
    except (OSError, AttributeError):  # macOS has no such flag
        return False
    return True


def _stays_in_memory(file: int) -> bool:
    """Return whether a flushed file cannot be dropped from memory, as on tmpfs, which may accept direct I/O."""
    if not hasattr(os, "posix_fadvise"):
        return False
    resident = (ctypes.c_ubyte * (BLOCK_BYTES // mmap.PAGESIZE))()
    os.write(file, os.urandom(BLOCK_BYTES))
    os.fsync(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    try:
        with mmap.mmap(file, BLOCK_BYTES, access=mmap.ACCESS_READ) as mapped:
            address = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
            ctypes.CDLL(None).mincore(address, ctypes.c_size_t(BLOCK_BYTES), resident)
    except OSError:  # what has no page cache cannot be mapped
        return False
    return all(page & 1 for page in resident)


def _gb_per_second(stream: Callable[[int, mmap.mmap], Iterator[int]], files: list[int], caught: Caught) -> float:
    """Run a stream on each file at once, for at least one block, and return their rate up to the last one's flush."""

    def run(file: int, block: mmap.mmap) -> int:
        moved = 0
        for size in stream(file, block):
            moved += size
            if caught.received or time.perf_counter() - began > SECONDS:
                break
        os.fsync(file)
        return moved

    blocks = [mmap.mmap(-1, BLOCK_BYTES) for _ in files]  # aligned, as direct I/O needs
    for block in blocks:
        block.write(os.urandom(BLOCK_BYTES))  # which no storage can compress
    began = time.perf_counter()
    with ThreadPoolExecutor(len(files)) as pool:
        return sum(pool.map(run, files, blocks)) / (time.perf_counter() - began) / 1e9


def _write(most_bytes: int, file: int, block: mmap.mmap) -> Iterator[int]:
    stamps = np.frombuffer(block, np.uint64)[::512]
    for _ in range(max(1, most_bytes // BLOCK_BYTES)):
        stamps += 1  # makes each 4 KiB unique, so that storage cannot deduplicate them
        yield os.write(file, block)


def _read(file: int, block: mmap.mmap) -> Iterator[int]:
    for offset in itertools.cycle(range(0, os.fstat(file).st_size, BLOCK_BYTES)):
        yield os.preadv(file, [block], offset)


def _write_small_files(folder: str, count: int, caught: Caught) -> None:
    def write(number: int) -> None:
        if caught.received or (number >= SMALL_READERS and time.perf_counter() - began > SECONDS):
            return
        with Path(folder, str(number)).open("xb", buffering=0) as file, mmap.mmap(-1, small_files.FILE_BYTES) as block:
            block.write(os.urandom(len(block)))
            _make_direct(file.fileno())
            file.write(block)

    began = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(write, range(max(count, SMALL_READERS))))


def _files_per_second(folder: str) -> float:
    processes = min(usable_cores(), _MOST_PROCESSES)
    command = [sys.executable, "-IS", small_files.__file__, folder, str(SMALL_READERS // processes), str(SECONDS)]
    # The readers get their own session, so Ctrl-C does not kill them. They stop by themselves after SECONDS.
    with ThreadPoolExecutor(processes) as pool:
        run = partial(subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
        readers = list(pool.map(run, [command] * processes))
    if code := next((reader.returncode for reader in readers if reader.returncode), 0):
        number = code if code > 1 else errno.ECHILD  # a reader exits with its errno; 1 or a signal is a crash
        raise OSError(number, os.strerror(number))
    return sum(float(reader.stdout) for reader in readers)
