"""Every setting of a run, declared once: flags, preset keys and sweep axes all come from here."""

import dataclasses
import math
import shlex
from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from functools import partial
from typing import Any

from gpubench.errors import UsageError, check_utf8, unknown_name

ENGINE_NAMES = ("tensorflow", "torch")  # the first that is installed is the default

# The modes that a setting applies to.
TRAIN = ("train",)
LOOP = ("train", "synthetic")
DATA = ("train", "eval")
ALL = ("train", "synthetic", "eval")
RECIPE = ()  # a preset key that has no flag

# Upper limits: far above any real run, and low enough that counts derived from them cannot overflow.
_MAX_BATCH = 2**24
_MAX_EPOCHS = 10**12
_MAX_STEPS = 10**15
_MAX_THREADS = 4096


class HelpGroup(StrEnum):
    """The heading under which `--help` lists a setting."""

    EVERYDAY = "Everyday"
    DATA = "Data"
    MODEL = "Model"
    TRAINING = "Training"
    EVALUATION = "Evaluation"
    DEVICES = "Devices"
    LONG_RUNS = "Long runs"
    LOOKING_INSIDE = "Looking inside"


class Is(Flag):
    """The traits of a setting. Code that handles a class of settings calls `settings_where` and keeps no list."""

    FOLDER = auto()
    SOURCE = auto()  # a name, or else the path of a file
    LENGTH = auto()
    DEVICES = auto()  # it selects the devices or their number
    GATE = auto()  # a quality threshold, which decides the exit code
    SCORING = auto()  # it needs evaluation, so it cannot go with --no-eval
    OF_MODEL = auto()  # `eval` takes it from the run
    OF_DATA = auto()  # `eval` takes it from the run, unless it is given another data set
    PER_HOST = auto()  # it may differ between a cluster's hosts, as folders and sources may
    RESUMABLE = auto()  # it may differ between the attempts of one run
    BOOKKEEPING = auto()  # it changes neither what is learned nor how fast, and is not replayed
    SPEED = auto()  # it bears on how long a step or a run's start takes
    NOT_LEARNING = auto()  # it cannot change the weights
    OF_WEIGHTS = auto()  # --weights RUN takes it from that run
    OF_READER = auto()  # it tunes the built-in input pipelines, so a custom one refuses it
    IDENTITY = auto()  # runs that differ in it are different workloads. Its default is left out of series ids
    TWO_WAY = auto()  # a switch that also has a --no- form
    SHOWN_DEFAULT = auto()  # --help shows its default. Other settings get theirs from a preset or a rule


@dataclass(frozen=True)
class Setting:
    """How a setting is checked and shown. The bound `above` is exclusive; `least` and `most` are inclusive."""

    kind: type
    group: HelpGroup
    help: str
    modes: tuple[str, ...] = ALL
    choices: tuple[Any, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None
    metavar: str | None = None
    traits: Is = Is(0)
    engine: str | None = None  # the only one that has it
    data: tuple[str, ...] = ()  # the only kinds of data that have it


def _field(group: HelpGroup, default: Any, kind: type, help: str, modes: tuple[str, ...] = ALL, **rest: Any) -> Any:
    return dataclasses.field(default=default, metadata={"setting": Setting(kind, group, help, modes, **rest)})


_everyday = partial(_field, HelpGroup.EVERYDAY)
_data = partial(_field, HelpGroup.DATA)
_model = partial(_field, HelpGroup.MODEL)
_training = partial(_field, HelpGroup.TRAINING)
_evaluation = partial(_field, HelpGroup.EVALUATION)
_devices = partial(_field, HelpGroup.DEVICES)
_long_runs = partial(_field, HelpGroup.LONG_RUNS)
_looking_inside = partial(_field, HelpGroup.LOOKING_INSIDE)


# fmt: off
@dataclass(frozen=True)
class ProcessConfig:
    """The settings of a worker's process. They are all that a job with no model, such as `hardware`, has."""

    engine: str = _everyday("tensorflow", str, "The framework. Default: $GPUBENCH_ENGINE, else whichever the model or flags need.",
                            choices=ENGINE_NAMES, traits=Is.OF_MODEL)
    all_reduce: str = _devices("auto", str, "The all-reduce algorithm that sums gradients.", LOOP,
                               choices=("auto", "nccl", "ring", "hierarchical", "one-device"),
                               traits=Is.SHOWN_DEFAULT, engine="tensorflow")
    tf32: bool = _devices(True, bool, "Let fp32 use TensorFloat-32 where the GPU has it.",
                          traits=Is.OF_MODEL | Is.SPEED | Is.TWO_WAY)
    onednn: bool = _devices(False, bool, "Use oneDNN's CPU kernels. Default: on, except for TensorFlow's dense models.",
                            traits=Is.SPEED | Is.TWO_WAY)
    intra_op_threads: int = _devices(0, int, "Threads within an operation; 0 is one per core.", least=0,
                                     most=_MAX_THREADS, traits=Is.PER_HOST | Is.SPEED | Is.NOT_LEARNING)
    inter_op_threads: int = _devices(0, int, "Operations that run in parallel; 0 is one per core.", least=0, most=_MAX_THREADS,
                                     traits=Is.PER_HOST | Is.SPEED | Is.NOT_LEARNING, engine="tensorflow")
    peer_timeout: float = _devices(120.0, float, "Seconds to wait for another host.", above=0,
                                   traits=Is.RESUMABLE | Is.NOT_LEARNING | Is.SHOWN_DEFAULT)
    open_ports: bool = _devices(False, bool, "Let a cluster listen on every interface, and on a public address.",
                                traits=Is.PER_HOST | Is.RESUMABLE | Is.BOOKKEEPING)
    timeout: float | None = _long_runs(None, float, "Wall-clock limit in seconds for each run.", above=0,
                                       traits=Is.RESUMABLE)
    hang_timeout: float = _long_runs(1800.0, float, "Fail a run after this many seconds without progress.", above=0,
                                     traits=Is.RESUMABLE | Is.SHOWN_DEFAULT)
    log_placement: bool = _looking_inside(False, bool, "Log each operation's device.",
                                          traits=Is.PER_HOST | Is.RESUMABLE, engine="tensorflow")


@dataclass(frozen=True)
class RunConfig(ProcessConfig):
    """A run's settings. Planning resolves every automatic choice, so a worker makes none."""

    mode: str = "train"
    # The pinned source of the model, the weights and the tokenizer, by name: NAME@COMMIT on the hub, or a folder.
    sources: dict[str, str] | None = None

    config: str | None = _everyday(None, str, "A preset's name, a TOML file, or a run to replay.", LOOP,
                                   metavar="PRESET", traits=Is.SOURCE | Is.BOOKKEEPING)
    dataset: str = _everyday("digits", str, "A data set from `gpubench list`, or FILE.py:function.", metavar="NAME",
                             traits=Is.SOURCE | Is.OF_DATA)
    model: str = _everyday("cnn", str, "A model from `gpubench list`, FILE.keras, FILE.py:function, keras:NAME, "
                           "timm:NAME or hf:NAME.", metavar="NAME", traits=Is.SOURCE | Is.OF_MODEL)
    gpus: str = _everyday("auto", str, "auto (default), all, a count, or cpu.", metavar="N",
                          traits=Is.DEVICES | Is.PER_HOST | Is.RESUMABLE | Is.NOT_LEARNING)
    batch_size: int = _everyday(32, int, "Examples per replica in a step.", least=1, most=_MAX_BATCH, traits=Is.SPEED)
    global_batch_size: int = _everyday(32, int, "Examples in a step over all replicas.", least=1, most=2**31 - 1,
                                       traits=Is.SPEED)
    epochs: float | None = _everyday(None, float, "Passes over the training data.", LOOP, above=0, most=_MAX_EPOCHS,
                                     traits=Is.LENGTH)
    steps: int | None = _everyday(None, int, "Optimizer steps, warm-up included.", LOOP, least=1, most=_MAX_STEPS,
                                  traits=Is.LENGTH)
    seconds: float | None = _everyday(None, float, "Seconds of timed training.", LOOP, above=0, traits=Is.LENGTH)
    precision: str = _everyday("fp32", str, "Compute precision. Weights stay in fp32.", choices=("fp32", "fp16", "bf16"),
                               traits=Is.OF_MODEL | Is.SPEED | Is.SHOWN_DEFAULT)
    seed: int = _everyday(0, int, "Seeds weights, data order, augmentation and dropout.", LOOP, least=0,
                          most=2**31 - 1001, traits=Is.OF_DATA | Is.SHOWN_DEFAULT)
    repeats: int = _everyday(1, int, "Fresh processes to run; repeat i uses seed + i.", least=1, most=1000,
                             traits=Is.BOOKKEEPING)
    tag: str | None = _everyday(None, str, "A label that gives these runs a separate series in the history.", traits=Is.BOOKKEEPING)

    data_dir: str | None = _data(None, str, "A local copy of the data, which is only read.", metavar="DIR",
                                 traits=Is.FOLDER | Is.OF_DATA | Is.RESUMABLE | Is.SPEED)
    cache_dir: str = _data("", str, "Where downloads and prepared data sets are cached.", metavar="DIR",
                           traits=Is.FOLDER | Is.RESUMABLE | Is.BOOKKEEPING)
    image_size: int = _data(0, int, "Height and width of the input images, in pixels.", least=1, most=4096,
                            traits=Is.OF_MODEL, data=("images", "none"))
    sequence_length: int | None = _data(None, int, "Tokens in each text example. Default: the preset's, else the model's context.",
                                        least=1, most=2**20, traits=Is.OF_MODEL, data=("text", "none"))
    tokenizer: str | None = _data(None, str, "chars, a hub name or a tokenizer.json. Default: the model's.", DATA,
                                  metavar="NAME", traits=Is.SOURCE | Is.OF_MODEL | Is.OF_WEIGHTS, data=("text",))
    pipeline: str = _data("packed", str, "The input pipeline.", DATA,
                          choices=("packed", "tfdata", "tfrecord", "python", "pillow", "own"), traits=Is.SPEED)
    parallel_calls: int = _data(0, int, "Input threads or processes; 0 turns parallelism off.", DATA, least=0, most=1024,
                                traits=Is.PER_HOST | Is.SPEED | Is.NOT_LEARNING | Is.OF_READER)
    prefetch: int = _data(2, int, "Batches to prefetch; 0 turns prefetching off.", DATA, least=0, most=1024,
                          traits=Is.SPEED | Is.NOT_LEARNING | Is.OF_READER | Is.SHOWN_DEFAULT)
    augment: bool = _data(True, bool, "Augment training images with random crops and flips.", TRAIN, traits=Is.SPEED | Is.TWO_WAY)
    split_scheme: str = _data("patient", str, "How chestxray is split.", DATA, choices=("patient", "official"),
                              traits=Is.OF_DATA | Is.SHOWN_DEFAULT)
    split_seed: int = _data(0, int, "Seed for splitting a data set that has no splits.", DATA, least=0, traits=Is.OF_DATA)
    holdout: float | None = _data(None, float, "Fraction of the training data to validate on, if there is no validation split.",
                                  TRAIN, above=0, most=0.5, traits=Is.OF_DATA)
    label_base: int | None = _data(None, int, "Whether labels in TFRecord shards start at 0 or 1.", DATA, choices=(0, 1),
                                   traits=Is.OF_DATA)
    skip_damaged: bool = _data(False, bool, "Leave out and count damaged images.", DATA, traits=Is.OF_DATA)
    input_delay: float = _data(0.0, float, "Delay each batch by this many seconds, to simulate slow storage.", TRAIN,
                               least=0, most=3600, traits=Is.SPEED)

    weights: str = _model("none", str, "Initial weights: none, imagenet, a file, a model folder, a hub name or a run.", metavar="SOURCE",
                          traits=Is.SOURCE)
    resnet_version: int = _model(2, int, "1 is post-activation, 2 pre-activation.", choices=(1, 2),
                                 traits=Is.OF_MODEL | Is.OF_WEIGHTS | Is.SPEED)
    data_format: str = _model("channels_last", str, "Memory layout of convolutions.",
                              choices=("channels_last", "channels_first"), traits=Is.SPEED)
    normalize: str = _model("unit", str, "How pixels are scaled before the model.",
                            choices=("none", "unit", "symmetric", "standardize", "imagenet"),
                            traits=Is.OF_MODEL | Is.OF_WEIGHTS, data=("images", "arrays", "none"))
    outputs: str = _model("logits", str, "What a custom model returns.", choices=("logits", "probabilities"),
                          traits=Is.OF_MODEL)

    optimizer: str = _training("adam", str, "The optimizer.", LOOP,
                               choices=("sgd", "momentum", "adam", "adamw", "rmsprop"), traits=Is.SPEED)
    loss: str | None = _training(None, str, "cross-entropy, binary-cross-entropy, mse, mae or FILE.py:function. "
                                 "Default: chosen from the targets.", metavar="NAME", traits=Is.SOURCE | Is.OF_MODEL)
    accumulate: int = _training(1, int, "Gradient accumulation: batches per replica in each optimizer step.", LOOP, least=1, most=4096,
                                traits=Is.SPEED | Is.IDENTITY)
    lr: float = _training(1e-3, float, "Learning rate, used as given and not scaled with the batch.", LOOP, above=0)
    weight_decay: float = _training(0.0, float, "L2 penalty; for adamw, decoupled weight decay.", LOOP, least=0)
    warmup_steps: int = _training(10, int, "Initial steps, which train but are not timed.", LOOP, least=0,
                                  most=_MAX_STEPS, traits=Is.SHOWN_DEFAULT)
    base_lr: float | None = _training(None, float, "Learning rate, before it is scaled with the batch.", RECIPE, above=0)
    base_lr_batch: int | None = _training(None, int, "The batch size that base_lr is for.", RECIPE, least=1)
    momentum: float = _training(0.9, float, "The momentum optimizer's coefficient.", RECIPE, least=0, most=1)
    lr_decay: float = _training(0.0, float, "The learning rate is divided by 1 + this x step.", RECIPE, least=0)
    lr_drops: tuple[float, ...] = _training((), tuple, "Epochs at which the learning rate falls tenfold.", RECIPE)
    lr_drops_of: float | None = _training(None, float, "The run length that lr_drops was written for; drops scale with --epochs.", RECIPE, above=0)
    lr_warmup_steps: int = _training(0, int, "Steps over which the learning rate rises to its peak.", RECIPE, least=0,
                                     most=_MAX_STEPS)
    lr_cosine_to: float | None = _training(None, float, "Cosine decay to this fraction of the peak learning rate by the "
                                           "last step.", RECIPE, least=0, most=1)
    betas: tuple[float, ...] = _training((0.9, 0.999), tuple, "Beta 1 and beta 2 of adam and adamw.", RECIPE)
    clip_norm: float | None = _training(None, float, "The largest L2 norm of all gradients together.", RECIPE, above=0)
    bf16_where_fast: bool = _training(False, bool, "Default to bf16 on GPUs that support it.", RECIPE)
    decay_batch_norm: bool = _training(True, bool, "Weight decay covers batch norm too.", RECIPE)

    split: str = _evaluation("test", str, "The split to evaluate on.", DATA, choices=("valid", "test"),
                             traits=Is.OF_DATA | Is.SHOWN_DEFAULT)
    eval_examples: int | None = _evaluation(None, int, "Score and validate on only this many examples.", DATA, least=1,
                                            traits=Is.SCORING | Is.SPEED)
    no_eval: bool = _evaluation(False, bool, "Skip evaluation.", TRAIN, traits=Is.SPEED)
    eval_every: float = _evaluation(1.0, float, "Epochs between validations; 0 for none.", TRAIN, least=0,
                                    most=_MAX_EPOCHS, traits=Is.SHOWN_DEFAULT)
    keep_best: bool = _evaluation(False, bool, "Keep and evaluate the weights with the best validation score.", TRAIN,
                                  traits=Is.SCORING)
    stop_at: float | None = _evaluation(None, float, "Stop at this validation accuracy (multi-label: mean AUC; text and "
                                        "regression: loss).", TRAIN, above=0, traits=Is.SCORING)
    min_accuracy: float | None = _evaluation(None, float, "Exit 3 below this accuracy.", DATA, least=0, most=1,
                                             traits=Is.GATE)
    min_auc: float | None = _evaluation(None, float, "Exit 3 below this mean AUC.", DATA, least=0, most=1,
                                        traits=Is.GATE)
    max_loss: float | None = _evaluation(None, float, "Exit 3 above this loss.", DATA, least=0, traits=Is.GATE)

    gpu_ids: str | None = _devices(None, str, "Which of the visible GPUs, such as 3,5.", metavar="LIST",
                                   traits=Is.DEVICES | Is.PER_HOST | Is.RESUMABLE | Is.NOT_LEARNING)
    cpu_replicas: int = _devices(1, int, "Replicas on the CPU.", least=1, most=64, traits=Is.DEVICES)
    local_workers: int = _devices(1, int, "Worker processes on this host.", least=1, most=64,
                                  traits=Is.DEVICES | Is.SPEED)
    loss_scale: str = _devices("dynamic", str, "Loss scale for fp16: dynamic, or a fixed number.", LOOP, metavar="N")
    xla: bool = _devices(False, bool, "Compile with XLA. Default: on, except where it slows a CPU.",
                         traits=Is.SPEED | Is.TWO_WAY, engine="tensorflow")
    compile: bool = _devices(False, bool, "Compile with torch.compile, for --engine torch. Default: in some long CPU runs.",
                             traits=Is.SPEED | Is.TWO_WAY, engine="torch")
    shard: bool = _devices(False, bool, "Shard a transformer's weights and optimizer over all replicas, by FSDP2.",
                           traits=Is.SPEED | Is.IDENTITY | Is.NOT_LEARNING | Is.TWO_WAY, engine="torch")
    recompute: bool = _devices(False, bool, "Keep only each block's input, and compute the rest again in the backward pass.", LOOP,
                               traits=Is.SPEED | Is.IDENTITY | Is.NOT_LEARNING | Is.TWO_WAY, engine="torch")
    lora: int = _model(0, int, "Freeze a transformer, and train LoRA adapters of this rank; 0 trains all of it.", least=0, most=4096,
                       metavar="RANK", traits=Is.OF_MODEL | Is.OF_WEIGHTS | Is.SPEED | Is.IDENTITY, engine="torch")
    fused: bool = _devices(True, bool, "Use fused kernels; --no-fused uses the framework's defaults.",
                           traits=Is.OF_MODEL | Is.SPEED | Is.TWO_WAY)
    lock_timeout: float = _devices(3600.0, float, "Seconds to wait while another benchmark has the device.", least=0,
                                   traits=Is.PER_HOST | Is.RESUMABLE | Is.NOT_LEARNING | Is.SHOWN_DEFAULT)

    runs_dir: str = _long_runs("", str, "Where run folders go.", metavar="DIR",
                               traits=Is.FOLDER | Is.RESUMABLE | Is.BOOKKEEPING)
    checkpoint_every: float = _long_runs(600.0, float, "Seconds between checkpoints.", TRAIN, above=0,
                                         traits=Is.RESUMABLE | Is.SHOWN_DEFAULT)
    keep_checkpoints: int = _long_runs(2, int, "How many checkpoints to keep.", TRAIN, least=1,
                                       traits=Is.RESUMABLE | Is.SHOWN_DEFAULT)

    tensorboard: bool = _looking_inside(False, bool, "Write TensorBoard events.", LOOP)
    profile: str | None = _looking_inside(None, str, "Profile steps A to B-1, which are then not timed.", LOOP, metavar="A:B")
    benchmark_log_dir: str | None = _looking_inside(None, str, "Write metric.log and benchmark_run.log here.",
                                                    metavar="DIR", traits=Is.FOLDER | Is.RESUMABLE | Is.BOOKKEEPING)
    summary: bool = _looking_inside(False, bool, "Print the model's layers.", traits=Is.PER_HOST | Is.RESUMABLE)
    eager: bool = _looking_inside(False, bool, "Run without graphs: slow, for debugging.",
                                  traits=Is.SPEED, engine="tensorflow")

    def __post_init__(self) -> None:
        # Paths are absolute by now, so this also checks names from the working folder and the environment.
        for value in vars(self).values():
            if isinstance(value, str):
                check_utf8(value)

    def source(self, name: str) -> str:
        """Return the name of a model, weights or a tokenizer as this run has pinned it."""
        return (self.sources or {}).get(name, name)
# fmt: on


SETTINGS: dict[str, Setting] = {
    field.name: field.metadata["setting"] for field in dataclasses.fields(RunConfig) if field.metadata
}


def settings_where(traits: Is) -> tuple[str, ...]:
    """Return the settings that have any of these traits."""
    return tuple(name for name, setting in SETTINGS.items() if setting.traits & traits)


def identity_of(config: RunConfig) -> dict[str, Any]:
    """Return the settings that are part of a workload's identity, where they differ from their defaults."""
    values = {name: getattr(config, name) for name in settings_where(Is.IDENTITY)}
    return {name: value for name, value in values.items() if value != getattr(RunConfig, name)}


def flag(name: str) -> str:
    """Return a setting's command-line flag, such as `--batch-size`."""
    return "--" + name.replace("_", "-")


def as_flags(settings: dict[str, Any]) -> str:
    """Return the flags that give these settings, such as `--batch-size 32 --no-compile`."""
    return " ".join(
        flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {shlex.quote(str(value))}"
        for name, value in settings.items()
    )


def used_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings to store in a result. For `eval`, those that only affect training are None."""
    unused = {name for name, setting in SETTINGS.items() if config.mode == "eval" and "eval" not in setting.modes}
    unused -= {"holdout"}  # eval takes it from the run
    return {name: None if name in unused else value for name, value in dataclasses.asdict(config).items()}


def check_setting(name: str, value: Any, where: str | None = None) -> Any:
    """Return `value` as the setting's type, or raise UsageError. Text, as from flags and sweep axes, is parsed."""
    if name not in SETTINGS:
        error = unknown_name("setting", name, ["lr"] if name == "learning_rate" else SETTINGS)
        raise UsageError(f"{where}: {error}") if where else error
    setting = SETTINGS[name]
    label = f"{where}: {name}" if where else flag(name)
    if setting.kind is str and "://" in str(value):  # never echoed or stored: it may hold a password
        raise UsageError(f"{label} takes no URL. Download the file first, or see `gpubench download --mirror`.")
    if "\0" in str(value):
        raise UsageError(f"{label} has a NUL character in {value!r}. Remove it.")
    try:
        checked = _convert(setting, value)
    except (TypeError, ValueError, OverflowError, KeyError):
        raise UsageError(f"{label} must be {_KINDS[setting.kind]}, not {value!r}.") from None
    if setting.choices and checked not in setting.choices:
        raise UsageError(f"{label}: {unknown_name('value', str(value), map(str, setting.choices))}")
    if setting.least is not None and checked < setting.least:
        raise UsageError(f"{label} must be at least {setting.least}, not {value}.")
    if setting.above is not None and checked <= setting.above:
        raise UsageError(f"{label} must be above {setting.above}, not {value}.")
    if setting.most is not None and checked > setting.most:
        raise UsageError(f"{label} must be at most {setting.most}, not {value}.")
    return checked


_KINDS = {
    int: "a whole number with no comma",
    float: "a number with no comma",
    bool: "true or false",
    str: "text",
    tuple: "a list of positive numbers",
}
_ALIASES = {"tf": "tensorflow", "pytorch": "torch"}
_TRUTH = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


def _convert(setting: Setting, value: Any) -> Any:
    kind, word = setting.kind, str(value).strip().lower()
    if kind is bool:
        return _TRUTH[word]
    if kind is tuple and isinstance(value, list | tuple) and all(_number(item) > 0 for item in value):
        return tuple(map(_number, value))
    if kind is str and isinstance(value, str | int | float) and not isinstance(value, bool):
        return _ALIASES.get(word, word) if setting.choices else str(value)
    if kind is float or (kind is int and _number(value).is_integer()):
        return kind(_number(value))
    raise ValueError(value)


def _number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)
