"""A data set that is checked and ready on disk, as the command's process hands it to a worker."""

from typing import Literal

from msgspec import Struct

SPLITS = ("train", "valid", "test")


class Shard(Struct, frozen=True, kw_only=True):
    """A TFRecord file of `image/encoded` and `image/class/label` examples."""

    path: str
    records: int  # how many can be read from the start of the file
    skip: list[int] = []  # positions among those to leave out as damaged


class Split(Struct, frozen=True, kw_only=True):
    """One part of a data set.

    `index` is an .npz file (no pickles) of arrays with one row per example:

    - `labels`: int32 [n], counted from 0; or uint8 [n, classes] for multi-label data
    - `names`: str [n], unique within the data set; the rows of a predictions file
    - `groups`: int64 [n], where examples are not independent: the patient
    - `rows`: int64 [n], with a pack: the example's row in it
    - `files`: str [n], where each example is a file: the absolute path of a JPEG or PNG

    With `shards`, the rows follow the records in order.
    """

    examples: int
    index: str
    shards: list[Shard] = []


class Dataset(Struct, frozen=True, kw_only=True):
    name: str
    fingerprint: str  # of the contents and the split, never of paths or times
    classes: list[str]
    multi_label: bool = False
    subset: bool = False
    splits: dict[str, Split]  # a part with no examples is left out
    pack: str | None = None  # an .npy file: uint8 [rows, height, width, channels]
    has_files: bool = False
    label_base: Literal[0, 1] = 0  # of the labels inside `shards`
    skipped_damaged: int = 0
    notes: dict[str, str] = {}  # code -> message; they become the result's warnings
