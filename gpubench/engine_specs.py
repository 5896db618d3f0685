"""What the rest of gpubench knows of each engine, without importing its framework.

An engine is its name in `config.ENGINE_NAMES` and a folder `gpubench/engines/NAME`, whose `spec.py` defines `SPEC`.
"""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gpubench.config import ENGINE_NAMES, ProcessConfig, RunConfig
from gpubench.result import Devices

# The parts of `worker.engine_api` that an engine may lack. Every engine trains.
Capability = Literal["scoring", "profiling", "kernels", "tracing"]
StepKind = Literal["tiny", "dense", "transformer", "convolutional"]
Env = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class StepFacts:
    """The facts about a training step from which an engine chooses its defaults."""

    kind: StepKind
    mode: str
    devices: Devices
    cores: int  # that this command may use
    commands: int  # that share those cores, this one included
    model_kind: str  # see `models.ModelSource`
    is_plain: bool  # a built-in list of layers, which runs whole and not block by block, with a built-in loss
    repays_compiling: bool  # on a CPU: the model gains from it, the run is long enough, and there is a C++ compiler
    input_is_ready: bool  # its batches need no work: they are synthetic, or go from a pack with no resize or delay

    def is_lone_cpu_update(self, settings: Mapping[str, Any]) -> bool:
        """Tell whether one CPU replica takes a fused update after every batch, so that it can all be one graph."""
        if self.mode == "eval" or self.devices.kind == "gpu" or self.devices.replicas > 1:
            return False
        return settings.get("fused", True) and settings.get("accumulate", 1) == 1


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The choices that have no flag. None: it does not apply."""

    step_kind: str | None = None
    all_reduce: str | None = None
    keep_memory: bool | None = None
    jpeg_decoding: str | None = None
    executor: str | None = None
    xla_loop: bool | None = None
    whole_step: bool | None = None
    gpu_thread_mode: str | None = None
    persistent_batch_norm: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Installation:
    """What an engine's installed files tell `doctor`, without the framework being imported."""

    probe: Mapping[str, Any] = field(default_factory=dict)  # in place of a worker's report, if there is none
    capabilities: list[tuple[int, int]] = field(default_factory=list)  # that the wheel was compiled for
    unloadable: dict[str, str] = field(default_factory=dict)  # each library's loader error
    missing_compiler_files: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Fixes:
    """What `doctor` advises for each fault of an engine."""

    cpu_build: str = "Install a build with CUDA."
    rocm_build: str = "Install a build for ROCm."
    libraries: str = "Reinstall its CUDA libraries."
    unseen_gpu: str = "Take any other CUDA off LD_LIBRARY_PATH."
    old_card: str = "Install a build for an older CUDA, or leave the card out with --gpu-ids."
    new_card: str = "Install a build for a newer CUDA."
    compiler: str = ""
    compiler_files: str = ""
    all_reduce: str = ""  # besides the advice for NCCL


class EngineSpec:
    title: str
    install: str  # how to get it
    packages: tuple[str, ...]  # whose versions bear on every run; the framework first
    libraries: tuple[str, ...] = ()  # of models, whose versions bear on some
    import_prefixes: tuple[str, ...] = ()  # a file is written for this engine if it imports a package that begins so
    unused_imports: tuple[str, ...] = ()  # that the framework imports if they are installed, and no worker needs
    makers: tuple[str, ...] = ("NVIDIA",)  # whose cards it runs on
    process_per_replica: bool  # else one process drives all of a host's devices
    listens_on_all_addresses: bool = False  # its server cannot be given one
    obeys_isa_limit: bool = True  # that of ONEDNN_MAX_CPU_ISA
    pipelines: tuple[str, ...]
    file_pipeline: str  # the default for images of many sizes
    shard_pipeline: str  # the one that reads TFRecord shards
    compile_setting: str = ""  # the switch for its compiler, if it has one
    compiler: str = ""
    compiles_on_gpus: bool = False  # by default
    other_cpu_products: tuple[str, ...] = ()  # fp32 products by a second library, which may be the faster one
    fixes: Fixes = Fixes()
    instead: Mapping[str, str] = {}  # what to do in place of another engine's setting
    capabilities: tuple[Capability, ...] = ("scoring", "profiling", "kernels")

    def defaults(self, step: StepFacts, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of the settings that nobody gave. They follow from fixed rules, never from trials."""
        return {}

    def tuning(self, step: StepFacts, config: RunConfig, requested: Mapping[str, Any]) -> Tuning:
        return Tuning()

    def environment(self, env: Env, config: ProcessConfig, uuids: Sequence[str], cluster: Any) -> Env:
        """Return `env` with the engine's variables, for a worker on these GPUs, which may be one of a `Cluster`."""
        return env

    def installation(self, env: Mapping[str, str], uuids: Sequence[str], build: Mapping[str, Any]) -> Installation:
        """Examine the installation as a worker on these GPUs would see it. `build` is a worker's report, if any."""
        return Installation()

    def compiles(self, config: ProcessConfig) -> bool:
        return getattr(config, self.compile_setting, False)

    def refusal(self, step: StepFacts, config: RunConfig) -> str | None:
        """Return why the engine cannot run this, if it cannot."""
        return None


ENGINES: dict[str, EngineSpec] = {
    name: importlib.import_module(f"gpubench.engines.{name}.spec").SPEC for name in ENGINE_NAMES
}
