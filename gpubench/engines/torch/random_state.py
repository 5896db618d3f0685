"""The global random states that custom code may draw on: Python's, NumPy's and PyTorch's on the CPU."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class SeparateRandom:
    """Within, random numbers come from a separate seeded state, which continues from one use to the next."""

    def __init__(self, seed: int) -> None:
        generators = random.Random(seed), np.random.RandomState(seed), torch.Generator().manual_seed(seed)
        self._other: tuple[Any, ...] = generators[0].getstate(), generators[1].get_state(), generators[2].get_state()

    def _swap(self, *_: object) -> None:
        python, numpy, pytorch = self._other
        self._other = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)

    __enter__ = __exit__ = _swap


@contextmanager
def unchanged(model: nn.Module) -> Iterator[None]:
    """Undo what passes within do to the model's mode and statistics, and to every global random state."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    training, python, numpy = model.training, random.getstate(), np.random.get_state()
    with torch.random.fork_rng(list({weight.device for weight in model.parameters() if weight.is_cuda})):
        try:
            yield
        finally:
            model.train(training)
            random.setstate(python)
            np.random.set_state(numpy)
            with torch.no_grad():
                for buffer, kept in buffers:
                    buffer.copy_(kept)
