"""Tuning choices, as fixed rules: last night's run and tonight's must be the same experiment."""

from dataclasses import dataclass
from typing import Any

from gpubench.hardware.machine import usable_cores
from gpubench.models.base import Family
from gpubench.result import Devices

# Up to about this many multiply-adds in a step's widest layer, waking a thread costs more than it saves.
TINY_MULTIPLY_ADDS = 4_000_000


@dataclass(frozen=True)
class Rules:
    xla: bool
    onednn: bool = False
    threads: int = 0  # within an operation and across them; 0 is one per core
    executor: str = "DEFAULT"


# By device kind and kind of step. The CPU rows come from measurements (docs/performance.md), which never
# set a GPU default: those rows are TensorFlow's own, plus XLA.
RULES = {
    ("cpu", "tiny"): Rules(xla=False, threads=1, executor="SINGLE_THREADED_EXECUTOR"),
    ("cpu", "dense"): Rules(xla=False),
    ("cpu", "convolutional"): Rules(xla=False, onednn=True),
    ("gpu", "tiny"): Rules(xla=True),
    ("gpu", "dense"): Rules(xla=True),
    ("gpu", "convolutional"): Rules(xla=True),
}


def step_kind(family: Family | None, pixels_per_step: int, devices: Devices) -> str:
    """The user's own model, which has no family, counts as convolutional."""
    if family is None or family.dense_width is None:
        return "convolutional"
    # Replicas need threads of their own: one thread would wait for ever in an all-reduce.
    return "tiny" if devices.replicas == 1 and pixels_per_step * family.dense_width <= TINY_MULTIPLY_ADDS else "dense"


def defaults(devices: Devices, step: str, asked: dict[str, Any]) -> dict[str, Any]:
    """The settings that the rules give where `asked` is silent."""
    rules = RULES[devices.kind, step]
    xla = asked.get("xla", rules.xla and not asked.get("eager"))
    # cuDNN's fp32 kernels prefer channels first; tensor cores prefer last, and XLA picks for itself.
    first = devices.kind == "gpu" and step == "convolutional" and not xla and asked.get("precision", "fp32") == "fp32"
    return {
        "xla": xla,
        "onednn": rules.onednn,
        "intra_op_threads": rules.threads,
        "inter_op_threads": rules.threads,
        "data_format": "channels_first" if first else "channels_last",
        "parallel_calls": min(usable_cores(), 64),
    }


def unflagged(devices: Devices, step: str, asked: dict[str, Any]) -> dict[str, Any]:
    """The choices that have no flag. The single-threaded executor would ignore --inter-op-threads."""
    plain = asked.get("inter_op_threads", 1) != 1 or asked.get("eager")
    # Left to itself, TensorFlow takes NCCL within a host but a slow gRPC ring across hosts.
    all_reduce = asked.get("all_reduce", "auto").replace("auto", "nccl" if devices.kind == "gpu" else "ring")
    return {
        "step_kind": step,
        "all_reduce": all_reduce if devices.replicas > 1 else None,
        "executor": Rules.executor if plain else RULES[devices.kind, step].executor,
    }
