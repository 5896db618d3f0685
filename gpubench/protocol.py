"""What crosses the process boundary: one job in, a stream of events out, each a line of JSON."""

import re
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from gpubench.config import ProcessConfig, RunConfig
from gpubench.dataset_info import Dataset, Task
from gpubench.engine_specs import Tuning
from gpubench.hardware_report import AllReduce, Figure, TestName
from gpubench.result import LOG_FILE, Block, Devices, Inference, ModelInfo, Notice, RankWork, Target, Validation

SCORES_FILE = "scores.npz"  # `outputs`, their `targets` and `positions` in the split, and any custom `loss`
# cuDNN, cuBLAS and the C++ runtime each have their own words for it.
OUT_OF_MEMORY = re.compile(
    r"out of memory|OUT_OF_MEMORY|ALLOC_FAILED|OOM when|failed to allocate|can't allocate memory|bad_alloc", re.I
)
NCCL_FIX = (
    "NCCL_DEBUG=WARN tells more. Try NCCL_P2P_DISABLE=1 (if that helps, turn off ACS or the "
    "IOMMU), or a larger /dev/shm in a container (--shm-size 8g)."
)


class Length(Struct, frozen=True, kw_only=True):
    """A run's length and schedule, in steps."""

    steps_per_epoch: int | None = None
    last_step: int | None = None  # None: until `seconds` have been timed
    lr_drop_steps: list[int] = []
    validate_every_steps: int | None = None
    profile_steps: tuple[int, int] | None = None


class HardwareWork(Struct, frozen=True, kw_only=True):
    """What a hardware job measures."""

    tests: list[TestName]
    precisions: list[list[str]]  # of each replica's matrix products: "fp32", "tf32", "fp16", "bf16" or an engine's own
    free_bytes: list[int]  # of each replica
    near_cores: list[list[int]] = []  # of each GPU: those of its own socket, where Linux says
    all_reduce: bool = False
    burn_in_seconds: float = 0.0


class NetworkWork(Struct, frozen=True, kw_only=True):
    """What the test of a cluster's network needs. The lists are by host."""

    addresses: list[str]
    floors: list[float]  # the least GB/s that its adapters should reach, or 0
    message_bytes: int


class ProcessJob(Struct, frozen=True, kw_only=True, tag=True):
    """What any worker needs. `probe`, `hardware` and `network` need no more; the other kinds are a `Job`."""

    kind: Literal["train", "eval", "export", "diagnose", "inspect_pipeline", "probe", "hardware", "network", "trace"]
    config: ProcessConfig
    devices: Devices
    run_dir: str
    worker_index: int = 0
    rendezvous: str | None = None  # where processes of one replica each meet: a file:// or tcp:// address
    interface: str | None = None  # the only one on which the worker's ports may take connections
    scratch_dir: str | None = None  # for temporary files; it is removed when the job ends
    tuning: Tuning = Tuning()
    hardware: HardwareWork | None = None
    network: NetworkWork | None = None

    @property
    def log(self) -> Path:
        """This worker's log file."""
        return Path(self.run_dir) / (f"worker-{self.worker_index}.log" if self.worker_index else LOG_FILE)


class Job(ProcessJob, frozen=True, kw_only=True):
    """Work on a model."""

    config: RunConfig
    task: Task = Task()
    length: Length = Length()
    dataset: Dataset | None = None  # None for synthetic data
    weights_file: str | None = None
    resume: bool = False
    requested: list[str] = []  # the settings that a flag or a preset gave, and not a rule
    export_dir: str | None = None
    variants: list[dict[str, Any]] = []  # for `trace`: the settings that each trace changes


class Event(Struct, frozen=True, kw_only=True, tag=True):
    """Any event also tells the parent that the worker is alive."""


class Phase(Event, frozen=True):
    """The worker has begun something, such as "Compiling and warming up" or "Scoring"."""

    name: str
    code: str | None = None  # for a parent that acts on the phase: "measuring", or the name of one of doctor's checks
    done: int | None = None
    total: int | None = None
    limit_seconds: float | None = None  # if the next event takes longer, the worker is stuck


class Ready(Event, frozen=True):
    """The model is built and the devices are checked."""

    model: ModelInfo
    tuning: dict[str, Any]
    summary: str | None = None


class Cycle(Struct, frozen=True):
    """Sums over the training since the last validation. Examples and seconds count timed blocks only."""

    steps: int = 0
    loss_sum: float = 0.0
    examples: int = 0
    seconds: float = 0.0

    def plus(self, block: Block, timed: bool) -> "Cycle":
        examples, seconds = (block.examples, block.seconds) if timed else (0, 0.0)
        loss_sum = self.loss_sum + (block.loss or 0.0) * block.steps
        return Cycle(self.steps + block.steps, loss_sum, self.examples + examples, self.seconds + seconds)

    @property
    def examples_per_second(self) -> float | None:
        return self.examples / self.seconds if self.seconds else None


class Record(Struct, frozen=True, kw_only=True):
    """All that training has measured. A checkpoint holds one, so a resumed run carries it on."""

    steps: int = 0
    cycle: Cycle = Cycle()
    blocks: list[Block] = []
    validation: list[Validation] = []
    best_step: int | None = None
    target: Target | None = None
    compile_seconds: float = 0.0  # tracing, and each attempt's first step, in which kernels are built
    warmup_seconds: float = 0.0  # the other untimed steps
    eval_seconds: float = 0.0
    checkpoint_seconds: float = 0.0
    paused_seconds: float = 0.0  # suspended during steps that went untimed
    paused_on_clock_seconds: float = 0.0  # suspended during steps that had to stay timed


class Recorded(Event, frozen=True):
    """The record as it stands: sent at the start, after each pause and at the end."""

    record: Record


class Stepped(Event, frozen=True):
    """A block has ended."""

    block: Block
    timed: bool
    ended_at: float  # Unix seconds
    fraction: float | None = None  # of the whole run that is done


class Scored(Event, frozen=True):
    """The scores are in SCORES_FILE."""

    seconds: float
    inference: Inference | None = None
    timed: tuple[float, float] | None = None  # Unix seconds, while `inference` was measured


class Warned(Event, frozen=True):
    notice: Notice


class Measured(Event, frozen=True):
    """Findings of the diagnose, inspect_pipeline, probe and trace jobs, and the trace of a training job's step."""

    values: dict[str, Any]


class KernelStarted(Event, frozen=True):
    device: int
    test: TestName


class KernelMeasured(Event, frozen=True):
    device: int
    figure: Figure


class AllReduceMeasured(Event, frozen=True):
    """All-reduces that ran at the same time: one within a host, or a round of the network's test."""

    exchanges: list[AllReduce]


class BurnInMeasured(Event, frozen=True):
    """Sent each second of a burn-in. The lists are by device: the last rate, and the counts of results so far."""

    seconds: float
    tflops: list[float]
    wrong: list[int]
    checked: list[int]
    memory_share: float | None = None  # of the free memory, on the device where the least is covered


class Finished(Event, frozen=True):
    interrupted: bool = False
    skipped_steps: int | None = None
    peak_bytes: int | None = None  # of the fullest GPU, by the framework's allocator
    ranks: list[RankWork] = []


class Failed(Event, frozen=True):
    kind: str
    message: str
    cause: str | None = None  # for a device error: "gpus-unseen", "xla" or "compile"


HardwareEvent = KernelStarted | KernelMeasured | AllReduceMeasured | BurnInMeasured
AnyEvent = Phase | Ready | Recorded | Stepped | Scored | Warned | Measured | HardwareEvent | Finished | Failed
