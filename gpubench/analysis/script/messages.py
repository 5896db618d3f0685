"""The messages that `gpubench.watcher` sends from each process of a watched command."""

from msgspec import Struct

Place = tuple[str, int, str]  # file, line and function
# The part that hooks marked, the part that the stack shows, the innermost line of the user's, and seconds.
Sample = tuple[str, str, Place | None, float]


class Facts(Struct, tag_field="kind", tag="facts", kw_only=True):
    """What is known of a process. A message has only the facts that are new."""

    pid: int = 0
    parent_pid: int = 0
    python: str = ""
    training: bool = False  # a model has recorded gradients, so a step may be on its way
    engine: str | None = None
    version: str | None = None
    keras: str | None = None
    rank: int = 0
    ranks: int = 1
    device: str = "cpu"
    gpus: list[int] = []  # as CUDA or HIP numbers them under `gpu_masks`
    gpu_masks: dict[str, str] = {}  # CUDA_VISIBLE_DEVICES and its like
    peak_bytes: int | None = None
    precision: str | None = None
    tf32: bool = False
    input_hidden: bool = False  # Keras fetches the batches inside its compiled step
    loader_workers: int | None = None  # None without a DataLoader
    loader_unpinned: bool = False
    waits: list[Place] = []  # the lines that wait for the GPU in most steps
    start_up_samples: list[Sample] = []  # all so far, until it takes a step
    leaving: bool = False  # it has taken its last step, and exits when its connection is closed
    fault: str | None = None  # why the watcher gave up


class Step(Struct, tag_field="kind", tag="step", kw_only=True):
    steps: int  # more than one under Keras' steps_per_execution
    began: float  # Unix seconds, on the host
    ended: float
    parts: dict[str, float]  # seconds; on a GPU, by its events
    samples: list[Sample] = []
    compiled: bool = False
    examples: int | None = None
    uncounted: str | None = None  # why there is no count of examples
    tokens: int | None = None
    shape: list[int] | None = None  # of one example
    flops: int | None = None  # these two come with the first steps only
    flops_unknown: str | None = None

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


class Batches(Struct, tag_field="kind", tag="batches", kw_only=True):
    """The time that a DataLoader has spent making batches since the last such message."""

    in_worker: bool
    seconds: float
    cpu_seconds: float
    samples: list[Sample]


Message = Facts | Step | Batches
