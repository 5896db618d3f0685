"""Name runs and groups, and own a run's folder while it is being written."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from gpubench.errors import UsageError
from gpubench.result import LOCK_FILE
from gpubench.storage.atomic import make_folder, write_error


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _stamped(*words: str) -> str:
    return "-".join([f"{datetime.now(UTC):%Y%m%d-%H%M%S}", *words, secrets.token_hex(2)])


def new_group() -> str:
    return _stamped()


def new_run_id(name: str) -> str:
    return _stamped(re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:32] or "run")


@contextmanager
def owning(run_dir: Path) -> Iterator[None]:
    """The system frees the lock when its holder dies, so it also tells a live run from a dead one."""
    lock = FileLock(make_folder(run_dir) / LOCK_FILE)
    try:
        lock.acquire(timeout=1)  # `check` and `prune` hold it for a moment
    except Timeout:
        raise UsageError(f"Run {run_dir.name} is in use by another process.") from None
    except OSError as error:
        raise write_error(run_dir, error) from error
    try:
        yield
    finally:
        lock.release()
