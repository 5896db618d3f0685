"""A data set that is checked and ready on disk, as the command's process hands it to a worker."""

from typing import Literal

from msgspec import Struct

SPLITS = ("train", "valid", "test")
# The names that --loss takes, and the `Task.loss` of each.
NAMED_LOSSES = {"cross-entropy": "softmax", "binary-cross-entropy": "sigmoid", "mse": "squared", "mae": "absolute"}
IGNORED = -100  # a token's target that counts for nothing, as PyTorch and transformers write it


class ArraySpec(Struct, frozen=True):
    """One example's array."""

    shape: tuple[int, ...]
    dtype: str  # uint8, int64 or float32
    vocabulary: int | None = None  # for inputs that a model looks up: the rows of its table


class ImageSpec(Struct, frozen=True, kw_only=True):
    """What makes an input an image: bytes with channels last, which are framed and then scaled by --normalize."""

    framing: str = "none"  # see `datasets.declaration.Framing`
    pixel_max: int = 255
    stored_shape: tuple[int, int, int] | None = None  # of the pack's images, if they are cropped or resized from one


class Task(Struct, frozen=True, kw_only=True):
    """What a model is for: what it takes, what it should return, and the loss between that and the targets."""

    kind: Literal["classification", "language", "regression", "custom"] = "classification"
    inputs: ArraySpec | None = None  # as the model sees them. None: a custom model decides
    targets: ArraySpec = ArraySpec((), "int64")  # a class; or uint8 [labels], int64 [tokens] or float32 [values]
    outputs: int = 0  # the classes, labels, vocabulary or values. 0: a custom model decides
    loss: Literal["softmax", "sigmoid", "squared", "absolute", "own"] = "softmax"
    image: ImageSpec | None = None
    class_names: list[str] = []
    one_logit: bool = False  # a custom model tells two classes apart by one output, z, which is scored as (0, z)
    # A custom pipeline may give as a token's target the next token, the token itself (which is then shifted, as
    # transformers does), or something else, such as a masked word or a tag.
    token_targets: Literal["next", "inputs", "other"] = "next"
    masks_zero: bool = False  # a Keras model masks its outputs where the input is 0, so those targets do not count

    @property
    def example(self) -> ArraySpec:
        """The `inputs`, once the data or the model has decided them."""
        assert self.inputs is not None
        return self.inputs

    @property
    def multi_label(self) -> bool:
        return self.kind == "classification" and self.targets.shape != ()

    @property
    def metric(self) -> Literal["accuracy", "mean_auc", "loss"]:
        """What validation is judged by."""
        return "loss" if self.kind != "classification" else "mean_auc" if self.multi_label else "accuracy"


class Shard(Struct, frozen=True, kw_only=True):
    """A TFRecord file of `image/encoded` and `image/class/label` examples."""

    path: str
    records: int  # how many can be read from the start of the file
    skip: list[int] = []  # positions among those to leave out as damaged


class Split(Struct, frozen=True, kw_only=True):
    """One part of a data set.

    `index` is an .npz file (no pickles) of arrays with one row per example:

    - `labels`: int32 [n], counted from 0; uint8 [n, classes] for multi-label data; else as `Task.targets` says
    - `names`: str [n], unique within the data set; the rows of a predictions file
    - `groups`: int64 [n], where examples are not independent: the patient
    - `rows`: int64 [n], with a pack: the example's row in it
    - `files`: str [n], where each example is a file: the absolute path of a JPEG or PNG

    With `shards`, the rows follow the records in order.

    A text has no rows. Its `index` is an .npy file of all the part's tokens (uint16 or uint32), and its examples are
    the windows that do not overlap: (tokens - 1) // sequence length. A custom pipeline has no index.
    """

    examples: int  # of a custom pipeline: its batches times the batch size, or 0; counted if several replicas score it
    index: str
    shards: list[Shard] = []


class Dataset(Struct, frozen=True, kw_only=True):
    name: str
    fingerprint: str  # of the contents and the split, never of paths or times
    classes: list[str]
    multi_label: bool = False
    subset: bool = False
    splits: dict[str, Split]  # a part with no examples is left out
    pack: str | None = None  # an .npy file: uint8 [rows, height, width, channels], or [rows, ...] of `task.inputs`
    has_files: bool = False
    label_base: Literal[0, 1] = 0  # of the labels inside `shards`
    skipped_damaged: int = 0
    notes: dict[str, str] = {}  # code -> message; they become the result's warnings
    task: Task | None = None  # where the files decide it; else the data set's declaration does
    user_pipeline: str | None = None  # FILE.py:function
    id_range: list[int] = []  # a pipeline's lowest and highest input, if they are whole numbers
