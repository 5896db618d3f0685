"""A log file that other processes print to through a pipe, so that their secrets never reach the disk."""

import os
import select
import threading
from contextlib import suppress
from pathlib import Path

from gpubench.storage.atomic import writing
from gpubench.storage.scrubbing import scrub

_PIPE_BYTES = 1 << 20  # no less than a pipe holds


class ScrubbedLog:
    """Appends what is written to `pipe` to a file. Give `pipe` to a process, then close it."""

    def __init__(self, path: Path) -> None:
        with writing(path):
            self._file = path.open("ab", buffering=0)
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        self._source, self.pipe = os.fdopen(read_end, "rb", 0), os.fdopen(write_end, "wb", 0)
        self._unfinished, self._lock = b"", threading.RLock()
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        waiting = select.poll()
        waiting.register(self._source)
        while waiting.poll() and self.catch_up():
            pass
        with self._lock:
            self._source.close()

    def catch_up(self) -> bool:
        """Store the lines that have arrived, and return whether more may come. Half a line may hold half a secret."""
        with self._lock:
            data = b"" if self._source.closed else self._source.read(_PIPE_BYTES)  # None if nothing has arrived
            text = self._unfinished + (data or b"")
            complete = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            self._store(text, len(text) if data == b"" or len(text) - complete > _PIPE_BYTES else complete)
            return data != b""

    def _store(self, text: bytes, end: int) -> None:
        self._unfinished = text[end:]
        if end and not self._file.closed:
            with suppress(OSError):  # on a full disk the writer must still not block
                self._file.write(os.fsencode(scrub(os.fsdecode(text[:end]))))

    def close(self) -> None:
        """Store the rest, without waiting for a stray process that still holds the pipe."""
        with self._lock:
            self.catch_up()
            self._store(self._unfinished, len(self._unfinished))
            self._file.close()
