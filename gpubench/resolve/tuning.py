"""Tuning choices, as fixed rules: last night's run and tonight's must be the same experiment."""

from dataclasses import dataclass
from typing import Any

from gpubench.hardware.machine import usable_cores


@dataclass(frozen=True)
class Rules:
    xla: bool
    onednn: bool = False
    intra_op_threads: int = 0
    inter_op_threads: int = 0
    grappler_off: tuple[str, ...] = ()


# Keyed by device kind and by whether the model has convolutions. The CPU rows come from measurements
# (docs/performance.md), which never set a GPU default: those rows are TensorFlow's own, plus XLA.
RULES = {
    ("cpu", False): Rules(xla=False),
    ("cpu", True): Rules(xla=False, onednn=True),
    ("gpu", False): Rules(xla=True),
    ("gpu", True): Rules(xla=True),
}


def defaults(kind: str, convolutional: bool, asked: dict[str, Any]) -> dict[str, Any]:
    """The settings that the rules give where `asked` is silent."""
    rules = RULES[kind, convolutional]
    xla = asked.get("xla", rules.xla and not asked.get("eager"))
    # cuDNN's fp32 kernels prefer channels first; tensor cores prefer last, and XLA picks for itself.
    first = kind == "gpu" and convolutional and not xla and asked.get("precision", "fp32") == "fp32"
    return {
        "xla": xla,
        "onednn": rules.onednn,
        "intra_op_threads": rules.intra_op_threads,
        "inter_op_threads": rules.inter_op_threads,
        "data_format": "channels_first" if first else "channels_last",
        "parallel_calls": min(usable_cores(), 64),
    }


def unflagged(kind: str, convolutional: bool) -> dict[str, Any]:
    return {"grappler_off": list(RULES[kind, convolutional].grappler_off)}
