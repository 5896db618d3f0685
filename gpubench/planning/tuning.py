"""Describe a run's step, from which its engine chooses threads, compilers and layouts by fixed rules."""

import os
import shutil
import sysconfig
from dataclasses import replace
from pathlib import Path

from gpubench import datasets
from gpubench.config import RunConfig
from gpubench.engine_specs import ENGINES, StepFacts, StepKind, Tuning
from gpubench.models import BLOCK_FLAGS, ModelSource, custom
from gpubench.planning.devices import Placement
from gpubench.planning.settings import Settings
from gpubench.result import Devices
from gpubench.system.machine import usable_cores

# Up to about this many multiply-adds in a step's first layer, waking a thread costs more than it saves.
TINY_MULTIPLY_ADDS = 4_000_000
# torch.compile's first start on a CPU takes about as long as it saves in this many steps of the smallest model.
LONG_STEPS = 50_000
LONG_EXAMPLES = 32 * LONG_STEPS


def step_of(mode: str, model: ModelSource, settings: Settings, placement: Placement) -> StepFacts:
    cluster = placement.cluster
    by_blocks = any(map(settings.get, BLOCK_FLAGS))
    compiles_well = model.family is not None and model.family.compiles_well_on_cpu
    return StepFacts(
        kind=_step_kind(model, settings, placement.devices),
        mode=mode,
        devices=placement.devices,
        cores=usable_cores(),
        commands=cluster.local_count if cluster and cluster.source != "Slurm" else 1,  # Slurm gives each its own cores
        model_kind=model.kind,
        is_plain=model.layered and not by_blocks and not custom.parse_loss(settings.get("loss")),
        repays_compiling=compiles_well and _is_long(settings) and has_compiler("CXX", "g++"),
        input_is_ready=mode == "synthetic" or _is_fed_as_packed(settings),
    )


def _step_kind(model: ModelSource, settings: Settings, devices: Devices) -> StepKind:
    """A model that is not built in counts as convolutional."""
    if model.family is None or model.family.convolutional:
        return "convolutional"
    if model.family.dense_width is None:
        return "transformer"
    # The size of custom arrays is not known yet, and shows as 0.
    pixels = settings["batch_size"] * settings.get("image_size", 0) ** 2 * datasets.spec(settings["dataset"]).channels
    # Replicas need threads of their own: one thread would wait for ever in an all-reduce.
    return "tiny" if devices.replicas == 1 and 0 < pixels * model.family.dense_width <= TINY_MULTIPLY_ADDS else "dense"


def _is_long(settings: Settings) -> bool:
    """Tell whether a run is surely long. That is not known of a timed one, of --stop-at, or of a user's epochs.

    Epochs are judged by their examples, so that the rows of a sweep over batch sizes are all compiled or all eager.
    """
    if settings.get("seconds") or settings.get("stop_at"):
        return False
    steps, epochs = settings.get("steps") or 0, settings.get("epochs") or 0
    examples = epochs * (datasets.spec(settings["dataset"]).train_examples or 0)
    return bool(steps or epochs) and (not steps or steps >= LONG_STEPS) and (not epochs or examples >= LONG_EXAMPLES)


def has_compiler(variable: str, default: str) -> bool:
    """Tell whether the compiler that a variable such as CXX names is installed, and Python's headers with it."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    return has_headers and shutil.which(os.environ.get(variable, default)) is not None


def _is_fed_as_packed(settings: Settings) -> bool:
    spec = datasets.spec(settings["dataset"])
    resized = spec.kind == "images" and (spec.framing == "crop" or settings["image_size"] != spec.image_size)
    return settings.get("pipeline", "packed") == "packed" and not resized and not settings.get("input_delay")


def tuning_of(step: StepFacts, config: RunConfig, requested: Settings) -> Tuning:
    crops_jpegs = config.mode == "train" and config.augment and datasets.spec(config.dataset).framing == "box"
    decoding = "fast" if crops_jpegs and config.pipeline != "python" else None
    chosen = ENGINES[config.engine].tuning(step, config, requested)
    return replace(chosen, step_kind=step.kind, jpeg_decoding=decoding)
