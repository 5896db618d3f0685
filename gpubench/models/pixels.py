"""The arithmetic of `--normalize`, which each engine does on the device so that only bytes cross to it."""

from typing import Any

import numpy as np

from gpubench.dataset_info import Task

SMALLEST_PROBABILITY = 1e-30  # keeps the log of a probability finite without merging any that differ
# The mean and the deviation that each --normalize takes from pixels between 0 and 1.
SCALINGS: dict[str, tuple[Any, Any]] = {
    "imagenet": (np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)),
    "symmetric": (0.5, 0.5),
    "unit": (0, 1),
}


def scale_and_shift(kind: str, task: Task) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return what pixels are multiplied by, and what is then subtracted; None where nothing is done."""
    if kind not in SCALINGS or not (task.image and task.inputs):
        return None, None
    mean, deviation = SCALINGS[kind]
    if np.ndim(mean) and task.inputs.shape[-1] != len(mean):
        mean, deviation = mean.mean(keepdims=True), deviation.mean(keepdims=True)
    shift = np.array(mean / deviation, np.float32)
    return np.array(1 / (task.image.pixel_max * deviation), np.float32), shift if shift.any() else None
