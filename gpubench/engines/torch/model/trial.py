"""Run a model on made-up examples, and leave it as it was."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from gpubench.storage.arrays import Arrays
from gpubench.worker.custom_model import Trial
from gpubench.worker.model_outputs import named_tensors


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


class ModuleTrial(Trial):
    def weights(self) -> dict[int, np.ndarray]:
        weights = enumerate(self.model.parameters())
        return {place: weight.detach().numpy() for place, weight in weights if weight.dtype == torch.float32}

    @torch.no_grad()
    def call(self, batch: np.ndarray, replaced: dict[int, np.ndarray]) -> Arrays:
        weights = list(self.model.parameters())
        kept = {place: weights[place].data for place in replaced}
        try:
            for place, value in replaced.items():
                weights[place].data = torch.as_tensor(value)
            with unchanged(self.model):
                self.model.train(self.training)
                returned = self.model(torch.from_numpy(batch.copy()))
        finally:
            for place, value in kept.items():
                weights[place].data = value
        return {name: tensor.float().numpy() for name, tensor in named_tensors(returned, Tensor, self.name).items()}
