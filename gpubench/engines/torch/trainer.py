"""The training step, and blocks of it in which the host never reads from the device."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpubench.engines.torch import feed, shard_files
from gpubench.engines.torch.custom_loader import CustomLoader
from gpubench.engines.torch.feed import Pair
from gpubench.engines.torch.model.network import Network
from gpubench.engines.torch.objective import Objective
from gpubench.engines.torch.optimizers import build_optimizer, decayed, set_step
from gpubench.engines.torch.replicas import Replicas
from gpubench.engines.torch.whole_step import WholeStep
from gpubench.errors import DataError
from gpubench.protocol import Length
from gpubench.storage.arrays import Arrays, prefixed, under
from gpubench.worker.batches.custom_pipeline import CustomPipeline
from gpubench.worker.batches.source import Source, synthetic_batch
from gpubench.worker.channel import Channel
from gpubench.worker.schedule import INITIAL_LOSS_SCALE, STEPS_TO_DOUBLE
from gpubench.worker.weights.warm_start import check_fit

# Compiling, recording CUDA graphs and laying out DistributedDataParallel's buckets each take a pass.
_REHEARSALS = 3


class Trainer:
    def __init__(
        self,
        network: Network,
        objective: Objective,
        replicas: Replicas,
        source: Source | CustomPipeline | None,
        length: Length,
        channel: Channel,
        whole_step: bool,
    ) -> None:
        """With `whole_step`, each step is one compiled graph, and `objective` is not called."""
        self._network, self._objective, self._replicas = network, objective, replicas
        self._config, self._source, self._length, device = network.config, source, length, replicas.device
        self._optimizer = build_optimizer(network, self._config)
        self._whole_step = WholeStep(network, self._optimizer) if whole_step else None
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._scaler, self._skipped = None, torch.zeros((), device=device)
        if self._config.precision == "fp16":
            self._fixed_scale = None if self._config.loss_scale == "dynamic" else float(self._config.loss_scale)
            self._scaler = torch.amp.GradScaler(
                device.type, self._fixed_scale or INITIAL_LOSS_SCALE, growth_interval=STEPS_TO_DOUBLE
            )
        self._batches: Iterator[Pair] = iter(())
        self.buffered_steps, self.chunk_steps = 0, 1
        self.own_seconds: Sequence[float] = ()
        if isinstance(source, Source):
            order = source.training_order(replicas.workers, replicas.worker_index)
            self._feed = feed.Feed(source, order, device)
            self.chunk_steps = self._feed.reader.chunk_steps
        elif source:
            loader = CustomLoader(self._config, source, "train")
            self._batches = feed.on_device(loader.endless(network.task, replicas, channel), device)
            self.buffered_steps = -(-loader.buffered // self._config.accumulate)
        else:  # one batch that stays on the device
            arrays = synthetic_batch(self._config, network.task, replicas.first)
            self._batches = itertools.repeat(
                (torch.from_numpy(arrays[0]).to(device), torch.from_numpy(arrays[1]).to(device))
            )

    @property
    def skipped_steps(self) -> int | None:
        return int(self._skipped) if self._scaler else None

    def start_input(self, step: int) -> None:
        if isinstance(self._source, Source):  # a custom pipeline goes on from where it is
            if isinstance(self._batches, Generator):
                self._batches.close()
            self._batches = self._feed.batches(step)

    def read_block(self, steps: int) -> None:
        for _ in range(steps * self._config.accumulate):
            next(self._batches)
        self._replicas.wait()

    def run_block(self, first_step: int, steps: int) -> float:
        if not self._network.training:
            self._network.train()
        if steps == 0:
            self._rehearse()
        total = torch.zeros((), device=self._replicas.device)
        clock = self._objective.clock
        clock.start()
        for step in range(first_step, first_step + steps):
            set_step(self._optimizer, self._config, self._length, step)
            if self._whole_step:
                total.add_(self._whole_step(*next(self._batches), step))
            else:
                self._backward(self._batches, total)
                self._update()
            clock.end_step()
        self._replicas.wait()
        self.own_seconds = clock.stop()
        return float(total) / self._replicas.count

    def _backward(self, batches: Iterator[Pair], total: Tensor) -> None:
        """Leave the mean gradient of one step's batches over all replicas, and add their mean loss to `total`."""
        count = self._config.accumulate
        if self._config.compile:
            torch.compiler.cudagraph_mark_step_begin()
        for number in range(1, count + 1):
            with self._objective.accumulating() if number < count else nullcontext():
                loss = self._objective.loss(*next(batches))
                loss = loss / count if count > 1 else loss
                total.add_(loss.detach())
                self._objective.backward(self._scaler.scale(loss) if self._scaler else loss)
        self._objective.finish_backward()

    def _update(self) -> None:
        optimizer, scaler = self._optimizer, self._scaler
        if self._config.clip_norm:
            if scaler:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self._weights, self._config.clip_norm)
        if scaler:
            scaler.step(optimizer)
            # The scaler keeps no count, and its scale does not show a skip when that is fixed.
            self._skipped += sum(scaler._found_inf_per_device(optimizer).values()) > 0
            scaler.update(self._fixed_scale)
        else:
            optimizer.step()
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _rehearse(self) -> None:
        """Run the passes that compile, and undo what they change, so that this cost is start-up and no step's."""
        if not (self._config.compile or self._replicas.count > 1):
            return
        state = {name: tensor.clone() for name, tensor in self._replica_state().items()}
        fed = self._source.fed if isinstance(self._source, Source) else None
        arrays = synthetic_batch(self._config, self._network.task, 0, fed)
        batches = itertools.repeat(tuple(torch.from_numpy(array).to(self._replicas.device) for array in arrays))
        if self._whole_step:
            self._whole_step.compile(*next(batches))
            return
        for _ in range(_REHEARSALS):
            self._backward(batches, torch.zeros((), device=self._replicas.device))
            self._forget_gradients()
        self._set_replica_state(state)

    def weight_penalty(self) -> float:
        if self._config.optimizer == "adamw":  # its decay is no part of the objective
            return 0.0
        squares = (float(weight.detach().square().sum()) for weight in decayed(self._network, self._config))
        return self._config.weight_decay / 2 * sum(squares)

    def _replica_state(self) -> dict[str, Tensor]:
        """Return what differs between replicas: batch-norm statistics, and the random state that dropout draws on."""
        device = self._replicas.device
        random = torch.cuda.get_rng_state(device) if self._replicas.on_gpu else torch.get_rng_state()
        stored = self._network.state_dict().keys()
        return {"random": random, **{name: buffer for name, buffer in self._network.named_buffers() if name in stored}}

    def _set_replica_state(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._replica_state().items():
            tensor.copy_(state[name])
        if self._replicas.on_gpu:
            torch.cuda.set_rng_state(state["random"], self._replicas.device)
        else:
            torch.set_rng_state(state["random"])

    def _shared_state(self) -> dict[str, Tensor]:
        slots = {
            f"{place}/{name}": slot
            for place, weight in enumerate(self._weights)
            for name, slot in self._optimizer.state[weight].items()
        }
        kept = self._network.named_parameters()
        weights = {name: weight.detach() for name, weight in kept if weight.requires_grad or not self._config.lora}
        return {**prefixed("model", weights), **prefixed("optimizer", slots), "skipped_steps": self._skipped}

    def snapshot(self) -> Arrays:
        own = {name: tensor.cpu().numpy()[None] for name, tensor in self._replica_state().items()}
        scale: dict[str, Any] = self._scaler.state_dict() if self._scaler else {}
        shared = {} if self._config.shard else self._shared_state()
        return {
            **prefixed("torch", {name: tensor.cpu().numpy().copy() for name, tensor in shared.items()}),
            **({"frozen_checksum": self._frozen_checksum()} if self._config.lora else {}),
            **prefixed("replicas", self._replicas.gather_arrays(own)),
            **prefixed("loss_scale", {name: np.array(value) for name, value in scale.items()}),
        }

    def _frozen_checksum(self) -> np.ndarray:
        frozen = (weight for weight in self._network.parameters() if not weight.requires_grad)
        return shard_files.checksum(frozen, self._replicas)

    def save_shards(self, folder: Path) -> Arrays:
        return shard_files.save(self._shared_state(), folder, self._replicas)

    def load_shards(self, folder: Path, recorded: Arrays) -> None:
        shard_files.load(self._shared_state(), folder, recorded, self._replicas)

    def restore(self, arrays: Arrays) -> None:
        if self._config.lora and arrays["frozen_checksum"] != self._frozen_checksum():
            raise DataError("The frozen weights have changed since the checkpoint, so its adapters no longer fit them.")
        shared, stored = {} if self._config.shard else self._shared_state(), under("torch", arrays)
        check_fit(shared, stored, "the checkpoint")
        for name, tensor in shared.items():
            tensor.copy_(torch.tensor(stored[name]))
        saved, place = under("replicas", arrays), self._replicas.first
        if place < len(saved["random"]):  # a sharded run may go on with more replicas, which keep their fresh seeds
            self._set_replica_state({name: torch.tensor(copies[place]) for name, copies in saved.items()})
        if self._scaler:
            self._scaler.load_state_dict({name: value.item() for name, value in under("loss_scale", arrays).items()})
