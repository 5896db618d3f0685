"""How slow work on files tells its caller where it is, without knowing about terminals."""

from collections.abc import Callable

# (what is being done, how much is done, of how much if known, "bytes" or the name of the things counted)
Progress = Callable[[str, int, int | None, str], None]


def silent(task: str, done: int, total: int | None, unit: str) -> None:
    """Report to nobody."""
