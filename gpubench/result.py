"""The result of one run: speed, quality and conditions together. What was not measured is None."""

from typing import Any, Literal

from msgspec import Struct, defstruct, field, structs

from gpubench.config import SETTINGS, Is, settings_where
from gpubench.errors import GpubenchError
from gpubench.machine_info import Machine, Resources
from gpubench.script_result import Script

FORMAT = 1

# The files of a run folder.
RESULT_FILE = "result.json"
LOG_FILE = "worker.log"
MONITOR_FILE = "monitor.jsonl"
PREDICTIONS_FILE = "predictions.csv"
ROC_FILE = "roc.json"
LOCK_FILE = ".lock"  # held for as long as the run is alive
WEIGHTS_FILE = "weights.npz"
ADAPTER_FOLDER = "adapter"  # LoRA's, as peft saves them
TRAINED_ON_FILE = "trained-on.npz"
CHECKPOINTS_FOLDER = "checkpoints"

MISSING_GPUS = "unavailable"  # Devices.name when the requested GPUs were absent; series ids hash this spelling
_SEE_LOG = " See {}."

Mode = Literal["train", "synthetic", "eval", "score", "script"]
TaskKind = Literal["classification", "language", "regression", "custom"]
Status = Literal["running", "ok", "failed", "interrupted"]


class Notice(Struct, frozen=True):
    """A warning. Programs act on `code`; `message` is for people."""

    code: str
    message: str


class Failure(Struct, frozen=True, omit_defaults=True):
    """Why a run failed. Kinds include usage, data, device, out-of-memory, non-finite-loss, timeout and worker-died."""

    kind: str
    message: str
    cause: str | None = None  # a code that is finer than the kind, for choosing advice
    log: str | None = None  # the worker's log file, if the message points to it

    @classmethod
    def of(cls, error: GpubenchError) -> "Failure":
        return cls(error.kind, str(error), error.cause)

    @classmethod
    def with_log(cls, kind: str, reason: str, log: object) -> "Failure":
        """Return a failure whose message ends by pointing to a log file."""
        return cls(kind, reason + _SEE_LOG.format(log), log=str(log))

    @property
    def reason(self) -> str:
        """The message without its pointer to the log, for use after the log has been deleted."""
        return self.message.removesuffix(_SEE_LOG.format(self.log))


class Devices(Struct, frozen=True, kw_only=True):
    kind: Literal["cpu", "gpu"]
    name: str
    uuids: list[str] = []  # of the GPUs on this host
    replicas: int = 1  # over all workers
    workers: int = 1


class Batch(Struct, frozen=True, kw_only=True):
    per_replica: int
    global_: int = field(name="global")


class RequestedBatch(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The batch size that stays fixed as the number of replicas changes. Only one is set."""

    per_replica: int | None = None
    global_: int | None = field(name="global", default=None)


class RunLength(Struct, frozen=True, kw_only=True):
    epochs: float | None = None
    steps: int | None = None
    seconds: float | None = None


_IDENTITY = [(name, SETTINGS[name].kind | None, None) for name in settings_where(Is.IDENTITY)]
_IdentitySettings: Any = defstruct("_IdentitySettings", _IDENTITY, frozen=True, kw_only=True)


class Workload(_IdentitySettings, Struct, frozen=True, kw_only=True):
    """What makes two runs the same experiment. A field is None where it does not apply, or was never found out.

    Series ids hash the fields that are not None, so a new field must be None for every existing workload. Each setting
    with the trait `Is.IDENTITY` is a field too, and is None at its default.
    """

    mode: str | None = None
    model: str | None = None  # a custom model is identified by the hash of its file, as is a custom loss
    resnet_version: int | None = None
    dataset: str | None = None
    fingerprint: str | None = None
    image_size: int | None = None
    batch: RequestedBatch | None = None
    optimizer: str | None = None
    length: RunLength | None = None
    precision: str | None = None
    pipeline: str | None = None
    engine: str | None = None  # None for TensorFlow
    sequence_length: int | None = None
    tokenizer: str | None = None
    loss: str | None = None
    weights: str | None = None  # the published weights that `eval` scored
    command: str | None = None  # of a watched script

    def without(self, *names: str) -> "Workload":
        return structs.replace(self, **dict.fromkeys(names))

    @property
    def job(self) -> "Workload":
        """What is learned from which data, without the choices of how to run it."""
        ways = "batch", "optimizer", "length", "precision", "pipeline", "engine", "accumulate", "shard", "recompute"
        return self.without("mode", *ways)


class Examples(Struct, frozen=True, kw_only=True):
    train: int | None = None
    valid: int | None = None
    test: int | None = None


class DataInfo(Struct, frozen=True, kw_only=True):
    name: str
    fingerprint: str | None = None  # None for synthetic data
    examples: Examples = Examples()
    subset: bool = False
    task: TaskKind = "classification"
    multi_label: bool = False
    classes: list[str] = []
    skipped_damaged: int = 0


class ModelInfo(Struct, frozen=True, kw_only=True):
    name: str
    input_shape: list[int]  # of one example; for an image, height, width and channels
    parameters: int  # trainable
    sequence_length: int | None = None  # of a language model
    flops_per_example: float | None = None  # of training: the forward and the backward pass


class Block(Struct, frozen=True, kw_only=True):
    """Consecutive steps that were timed together. In a long run, adjacent blocks are merged and their sums kept."""

    first_step: int
    steps: int
    examples: int
    seconds: float
    loss: float | None  # the task's mean loss, without weight decay


class Throughput(Struct, frozen=True, kw_only=True):
    examples_per_second: float
    examples: int
    seconds: float
    tokens_per_second: float | None = None  # for a language model
    tokens_per_second_per_gpu: float | None = None
    flops_per_second: float | None = None  # the model's, over all devices
    mfu: float | None = None  # that as a share of the devices' rated peak at the run's precision


class Expected(Struct, frozen=True, kw_only=True):
    """An estimate of the throughput that a run's cards should reach. It is no measurement."""

    examples_per_second: float
    low: float
    high: float


class RankWork(Struct, frozen=True, kw_only=True):
    """How much of a timed step one rank spends on its own work. For the rest it sums gradients, or waits."""

    rank: int
    host: str | None = None
    steps: int
    step_seconds: float
    work_seconds: float  # in a step: input, both passes and the update
    error_seconds: float  # the standard error of that mean


class Times(Struct, frozen=True, kw_only=True):
    startup_seconds: float | None = None
    warmup_seconds: float | None = None
    train_seconds: float | None = None
    eval_seconds: float | None = None  # validation cycles and the final score
    checkpoint_seconds: float | None = None
    paused_seconds: float | None = None  # time suspended during training steps; not counted in throughput
    wall_seconds: float | None = None


class ClassQuality(Struct, frozen=True, kw_only=True):
    name: str
    positives: int
    auc: float | None
    low: float | None = None
    high: float | None = None


class Quality(Struct, frozen=True, kw_only=True):
    split: str
    examples: int
    split_examples: int | None = None  # more than `examples` when the score is partial
    loss: float | None = None
    accuracy: float | None = None  # None for multi-label data
    top5_accuracy: float | None = None
    mean_auc: float | None = None  # over the classes that have an AUC
    mean_auc_low: float | None = None
    mean_auc_high: float | None = None
    interval_method: str | None = None
    classes: list[ClassQuality] = []
    metrics: dict[str, float | None] = {}  # language: perplexity; regression: mae, rmse and r2


class RocCurves(Struct, frozen=True, kw_only=True):
    """A run's `roc.json`: per class, thinned points as (false-positive rates, true-positive rates)."""

    format: int = 1
    curves: dict[str, tuple[list[float], list[float]]]


class Inference(Struct, frozen=True, kw_only=True):
    """The speed of forward passes over full global batches that are already in host memory."""

    examples_per_second: float
    batches: int
    latency_median_seconds: float
    latency_p95_seconds: float
    latency_p99_seconds: float


class Validation(Struct, frozen=True, kw_only=True):
    """One validation pass, and the training since the previous one."""

    epoch: float
    step: int
    train_seconds: float  # since step 0, with the warm-up and without compiling or pauses
    train_loss: float | None
    lr: float
    examples_per_second: float | None
    loss: float | None
    accuracy: float | None
    mean_auc: float | None
    metrics: dict[str, float | None] = {}


class Target(Struct, frozen=True, kw_only=True):
    """Time to quality: `--stop-at`. Steps and seconds are None if it was not reached."""

    metric: Literal["accuracy", "mean_auc", "loss"]
    value: float
    reached: bool
    steps: int | None = None
    seconds: float | None = None


class Gate(Struct, frozen=True, kw_only=True):
    """The outcome of `--min-accuracy`, `--min-auc` or `--max-loss`."""

    metric: Literal["accuracy", "mean_auc", "loss"]
    minimum: float | None
    maximum: float | None = None  # for the loss, which has no minimum
    value: float | None
    passed: bool


class Attempt(Struct, frozen=True, kw_only=True):
    """One execution of a run. Each resume adds another."""

    started_at: str
    first_step: int
    last_step: int
    status: Status
    wall_seconds: float | None
    # Set only in resumed runs. Otherwise they would repeat the result's own fields.
    machine: Machine | None = None
    worker_machines: list[Machine] = []
    devices: Devices | None = None


class Result(Struct, frozen=True, kw_only=True, tag_field="kind", tag="run"):
    """Everything that is stored about one run, as `result.json`."""

    format: int = FORMAT
    id: str
    group: str
    tag: str | None = None
    started_at: str  # ISO 8601, UTC
    run_dir: str
    mode: Mode
    status: Status
    error: Failure | None = None
    warnings: list[Notice] = []
    config: dict[str, Any] = {}  # a RunConfig
    requested: dict[str, Any] = {}  # preset and flags before resolving: what `--config RUN` replays
    workload: Workload = Workload()
    replaced_defaults: dict[str, Any] = {}  # the preset's values of the settings that the fast recipe changed
    cell: dict[str, Any] | None = None  # in a sweep: this run's value on each axis
    machine: Machine = Machine()
    worker_machines: list[Machine] = []  # on several hosts: each worker's, chief first
    devices: Devices | None = None  # None for score
    batch: Batch | None = None
    data: DataInfo
    model: ModelInfo | None = None
    tuning: dict[str, Any] = {}  # the worker's automatic choices, and its framework's build
    source_run: str | None = None  # for eval: the id of the run that was scored
    steps: int | None = None
    skipped_steps: int | None = None  # updates that fp16 loss scaling skipped
    blocks: list[Block] = []
    throughput: Throughput | None = None
    expected: Expected | None = None  # for PyTorch on known GPUs
    ranks: list[RankWork] = []  # of several PyTorch replicas, in the last attempt that timed any steps
    slowest_rank: int | None = None  # the one that holds the others back, if any
    time: Times = Times()
    quality: Quality | None = None
    inference: Inference | None = None
    validation: list[Validation] = []
    best_step: int | None = None  # with --keep-best: the step whose weights were kept and scored
    target: Target | None = None
    gates: list[Gate] = []
    attempts: list[Attempt] = []
    resources: Resources = Resources()
    script: Script | None = None  # for `diagnose -- COMMAND`

    @property
    def engine(self) -> str | None:
        """The run's `--engine`, or None if it ran no model."""
        return None if self.mode == "score" else self.config.get("engine")

    @property
    def engine_version(self) -> str | None:
        return self.engine and (self.machine.versions.get(self.engine) or self.tuning.get(f"{self.engine}_version"))

    @property
    def is_compiled(self) -> bool:
        return bool(self.config.get("xla") or self.config.get("compile"))

    @property
    def sequence_length(self) -> int | None:
        """The tokens in each example of a language run. None for other tasks."""
        return (self.model and self.model.sequence_length) or self.workload.sequence_length
