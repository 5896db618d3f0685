"""What the readers of users' data share: the names of a data set's parts, and seeded splits."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from gpubench.datasets.declaration import DataRequest
from gpubench.errors import DataError, UsageError, first_few

# The usual names on disk, and the split that each means.
PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
UNSPLIT = "all"  # the part of images that are not split yet

Part = TypeVar("Part")


def words_of(name: str) -> list[str]:
    """Return the words of a name such as seg_train or PublicTest, in lower case and without digits."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\dA-Za-z_]+", name)]


def parts_named_in(name: str) -> set[str]:
    return {PART_NAMES[word] for word in words_of(name) if word in PART_NAMES}


def untrained_notes(learned: set[int], scored: set[int], classes: list[str]) -> dict[str, str]:
    """Return a warning about classes that are only scored. Refuse parts that count their classes differently."""
    if not learned or not (unseen := sorted(scored - learned)):
        return {}
    numbered = len(learned) > 1 and all(map(str.isdecimal, classes))
    if numbered and any(scored == {label + shift for label in learned} for shift in (-1, 1)):
        raise DataError(
            f"The training labels start at {classes[min(learned)]} and the test labels at {classes[min(scored)]}, so "
            "one class would have two numbers. Count them alike in all parts."
        )
    names = first_few(classes[label] for label in unseen)
    return {"untrained-classes": f"{len(unseen):,} class(es) are scored but have no training example: {names}."}


def as_splits(parts: Mapping[str, Part]) -> dict[str, Part]:
    """Return the parts by split. If there is no test part, the validation part becomes the test split."""
    return {"test" if part == "valid" and "test" not in parts else part: parts[part] for part in sorted(parts)}


def seeded_order(keys: Iterable[str], seed: int) -> list[str]:
    """Shuffle keys by a hash, so that the result depends on neither their order nor a library's version."""
    return sorted(keys, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())


def share_of(count: int, share: float) -> int:
    return int(count * share + 0.5)


def held_out(count: int, request: DataRequest, unit: str) -> list[int]:
    """Return which of `count` examples or shards --holdout sets aside. It takes at least one, and leaves one."""
    if count < 2:
        raise DataError(f"--holdout sets whole {unit}s aside, and there is only one to train on. Leave it out.")
    order = seeded_order(map(str, range(count)), request.split_seed)
    return sorted(map(int, order[: min(max(share_of(count, request.holdout or 0), 1), count - 1)]))


def unused_holdout(request: DataRequest) -> dict[str, str]:
    message = "--holdout was not used: the data has a validation part already."
    return {"holdout-unused": message} if request.holdout else {}


def refuse_holdout(request: DataRequest, name: str) -> None:
    if request.holdout is not None:
        raise UsageError(f"--holdout {request.holdout:g}: {name} has a validation part already. Leave it out.")
