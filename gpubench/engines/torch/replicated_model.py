"""A network on this process's device: the model that the worker's jobs drive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpubench import models
from gpubench.engines.torch import feed
from gpubench.engines.torch.feed import Pair
from gpubench.engines.torch.model import flops, state_dicts, weights
from gpubench.engines.torch.model.blocks import is_sharded
from gpubench.engines.torch.model.llama import Llama
from gpubench.engines.torch.model.lora import plain_name, save_adapters
from gpubench.engines.torch.model.network import Network
from gpubench.engines.torch.objective import Objective
from gpubench.engines.torch.replicas import Replicas
from gpubench.engines.torch.trainer import Trainer
from gpubench.protocol import Job, Length
from gpubench.result import ADAPTER_FOLDER, WEIGHTS_FILE
from gpubench.storage.arrays import Arrays, LazyArray, save_arrays
from gpubench.worker.batches.custom_pipeline import CustomPipeline
from gpubench.worker.batches.selection import InOrder
from gpubench.worker.batches.source import Source, synthetic_batch
from gpubench.worker.channel import Channel
from gpubench.worker.custom_model import refusing_errors
from gpubench.worker.weights.hub import for_built_in
from gpubench.worker.weights.warm_start import LayerWeights


class ReplicatedModel:
    def __init__(self, network: Network, replicas: Replicas, job: Job, channel: Channel) -> None:
        # A diagnosis without data is the lone replica that several are compared with, and their step is not one graph.
        may_use_graphs = job.kind == "train" or (job.kind == "diagnose" and job.dataset is not None)
        self._channel, self.whole_step = channel, bool(job.tuning.whole_step) and may_use_graphs
        self.network, self.replicas, self.config, self.task = network, replicas, network.config, network.task
        self._layered, self._sharded = models.parse(self.config.model).layered, is_sharded(network.model)
        self._weights, self._layers = weights.named(network.model, layered=self._layered)
        compiled_whole = self.config.compile and not network.by_blocks
        self._predict = torch.compile(network.predict) if compiled_whole else network.predict
        # A graph replays a whole pass in one launch. It cannot hold an all-reduce, nor gradients between batches.
        suits_graphs = replicas.on_gpu and replicas.count == self.config.accumulate == 1
        self.cuda_graphs = compiled_whole and suits_graphs and may_use_graphs

    def parameters(self) -> int:
        return sum(weight.numel() for weight in self.network.parameters() if weight.requires_grad)

    def summary(self) -> str:
        return "\n".join(f"{name:<56}{tuple(weight.shape)}" for name, weight in self.network.model.named_parameters())

    def read_weights(self) -> dict[str, Any]:
        if self.config.shard or self.config.lora:  # such a model may be too large for the host in float32
            return {name: LazyArray(weight.shape, weight.read) for name, weight in self._weights.items()}
        return {name: weight.read() for name, weight in self._weights.items()}

    def save_weights(self, folder: Path) -> None:
        """Write weights.npz, and any adapters, from the chief. Collective: every replica helps to gather each shard."""
        trained = [(key, tensor) for key, tensor in self.network.model.named_parameters() if tensor.requires_grad]
        adapters = {plain_name(key): weights.Weight(tensor).read() for key, tensor in trained if self.config.lora}
        if self.replicas.is_chief:
            save_arrays(folder / WEIGHTS_FILE, self.read_weights())
            if adapters:
                save_adapters(folder / ADAPTER_FOLDER, adapters, self.config)
        elif self._sharded:
            for weight in self._weights.values():
                weight.whole()

    def write_weights(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self._weights[name].write(array)

    def read_state_dict(self, path: Path) -> Arrays:
        if isinstance(self.network.model, Llama):
            return state_dicts.for_llama(self.network.model, path, self.config.model)
        if self._layered:
            return for_built_in(state_dicts.read(path), self._weights)
        return state_dicts.for_module(self.network.model, path)

    def layer_weights(self) -> list[LayerWeights]:
        return self._layers

    def trainable_copies(self) -> Iterator[tuple[str, list[np.ndarray]]]:
        for name, weight in self._weights.items():
            if weight.tensor.requires_grad:
                yield name, [weight.whole().sum(-1).cpu().numpy() if self._sharded else weight.read()]

    @contextmanager
    def averaged_statistics(self) -> Iterator[None]:
        buffers = self.network.named_buffers() if self.replicas.count > 1 else ()
        statistics = {name: buffer for name, buffer in buffers if ".running_" in name}
        own = {name: buffer.cpu().numpy().copy()[None] for name, buffer in statistics.items()}
        for name, copies in self.replicas.gather_arrays(own).items():
            statistics[name].copy_(torch.tensor(copies.mean(axis=0, dtype=np.float64)))
        try:
            yield
        finally:
            for name, copies in own.items():
                statistics[name].copy_(torch.tensor(copies[0]))

    @cached_property
    def objective(self) -> Objective:
        """Made once, because it hooks into the parameters. Collective."""
        return Objective(self.network, self.replicas, self._trial_loss, self.cuda_graphs)

    def trainer(self, source: Source | CustomPipeline | None, length: Length) -> Trainer:
        return Trainer(self.network, self.objective, self.replicas, source, length, self._channel, self.whole_step)

    def batches(self, source: Source, selection: InOrder) -> Callable[[], Iterator[Pair]]:
        return partial(feed.Feed(source, selection, self.replicas.device).batches, 0)

    def batch_of(self, inputs: np.ndarray, targets: np.ndarray) -> Pair:
        return feed.tensors(inputs, targets, self.replicas.device)

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """A sharded pass needs every replica, so one that has run out of batches repeats a made-up one for the rest."""
        yield
        if self._sharded:
            made_up = self.batch_of(*synthetic_batch(self.config, self.task, 0))
            while self.replicas.anywhere(False):
                self._outputs(made_up)
            self.network.model.reshard()  # without a backward pass, the weights outside the blocks stay gathered

    def predict(self, batch: Pair) -> np.ndarray:
        if self._sharded:
            self.replicas.anywhere(True)
        return self._outputs(batch)

    @torch.no_grad()
    def _outputs(self, batch: Pair) -> np.ndarray:
        if self.network.training:
            self.network.eval()
        return self._predict(*(part.to(self.replicas.device, non_blocking=True) for part in batch)).cpu().numpy()

    @torch.no_grad()
    def mean_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        return float(self.network.loss(*self._on_device(outputs, targets)))

    def _on_device(self, *arrays: np.ndarray) -> list[torch.Tensor]:
        return [torch.tensor(array, device=self.replicas.device) for array in arrays]

    def _trial_loss(self, seed: int = 0) -> torch.Tensor:
        """Return the loss of two random examples, or of one if that is the batch."""
        inputs, targets = synthetic_batch(self.config, self.task, seed)
        with refusing_errors(f"{self.config.model} fails on a made-up batch"):
            return self.network(*self._on_device(inputs[:2], targets[:2]))

    @cached_property
    def _multiply_adds(self) -> tuple[int, int]:
        with torch.compiler.set_stance("force_eager") if self.network.by_blocks else nullcontext():
            return flops.multiply_adds(self.network, self._trial_loss)

    def multiply_adds(self) -> tuple[float, float]:
        (forward, both), examples = self._multiply_adds, min(2, self.config.batch_size)
        return forward / examples, both / examples
