"""What every model family declares."""

from collections.abc import Callable
from dataclasses import dataclass

from gpubench.models.decoder import Decoder
from gpubench.models.graph import Kit, Layer


@dataclass(frozen=True)
class Architecture:
    depth: int  # 0 in a family that has only one
    version: int
    vocabulary: int


@dataclass(frozen=True)
class Language:
    """What a family of language models assumes of its text."""

    context: int  # the longest sequence
    tokenizer: str  # the default
    vocabulary: int  # of that tokenizer, for a synthetic run


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # a final N stands for the depth
    title: str
    preset: str  # its recipe on a data set whose usual preset is for another family
    body: Callable[[Kit, Layer, Architecture], Layer] | None = None  # from the input to the head's features
    decoder: Decoder | None = None  # in place of a body: a Llama, which is written as one engine's plain module
    engine: str | None = None  # the only one that has it
    dense_width: int | None = None  # of the first layer, in a family without convolutions
    smallest_image: int = 1
    check_depth: Callable[[int], None] | None = None
    weights: str = "none"  # the default --weights for real data
    language: Language | None = None
    convolutional: bool = True
    compiles_well_on_cpu: bool = False  # PyTorch's compiled step is measurably faster there than its eager one

    @property
    def is_transformer(self) -> bool:
        return not self.convolutional and self.dense_width is None
