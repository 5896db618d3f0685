"""A custom DataLoader, or any other iterable of batches, sharded so that each example goes to one replica."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import distributed
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from gpubench import models
from gpubench.config import RunConfig
from gpubench.dataset_info import IGNORED, Task
from gpubench.engines.torch.feed import Pair
from gpubench.engines.torch.random_state import SeparateRandom
from gpubench.errors import UsageError
from gpubench.worker.batches.custom_pipeline import CustomPipeline, is_one_hot, is_unsharded
from gpubench.worker.channel import Channel
from gpubench.worker.custom_model import wrong_type_error
from gpubench.worker.engine_api import Replicas

_BATCHES_PER_BROADCAST = 1024


def join_group(config: RunConfig) -> None:
    """Give a custom pipeline the process group that it finds under torchrun, even for one replica."""
    if config.pipeline == "own" and not distributed.is_initialized():
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)


class CustomLoader:
    """One part of the custom pipeline, which every replica opens under the same seed."""

    def __init__(self, config: RunConfig, pipeline: CustomPipeline, split: str) -> None:
        join_group(config)
        self._pipeline = pipeline
        self._built_in = models.parse(config.model).layered
        self._shared_random = SeparateRandom(config.seed)  # the same on every replica, unlike the one for dropout
        with self._shared_random:
            self._loader = loader = self._pipeline.open(split)
        self.missing = loader is None
        if type(loader).__module__.startswith("tensorflow") or not (self.missing or isinstance(loader, Iterable)):
            raise wrong_type_error(pipeline.name, loader, "DataLoader")
        # Batches made ahead: those that the DataLoader's workers prefetch, and the one being copied to the GPU.
        self.buffered = getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", 0) or 0) + 1
        # The sampler of a map-style DataLoader, which says what each batch holds before any of it is loaded.
        indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self.batches = _length(loader)
        self._sampler = loader.batch_sampler if indexed and self.batches is not None else None
        complete = type(self._sampler) is BatchSampler and not loader.batch_sampler.drop_last
        self.examples = _length(loader.batch_sampler.sampler) if complete else None

    def _pair(self, batch: Any) -> Pair:
        inputs, targets = map(torch.as_tensor, self._pipeline.pair(batch))
        # PyTorch's images have their channels first, and a built-in model takes them last. This copies nothing.
        return inputs.permute(0, 2, 3, 1) if self._built_in and inputs.ndim == 4 else inputs, targets

    def one_pass(self) -> Iterator[Pair]:
        return self._pairs(self._loader)

    def _pairs(self, loader: Any) -> Iterator[Pair]:
        """Yield one pass. A stream decides its examples as it runs, so it runs under the shared random state."""
        scope = self._shared_random if self._sampler is None else nullcontext()
        with scope:
            batches = iter(loader)
        while True:
            with scope:
                batch = next(batches, None)
            if batch is None:
                return
            yield self._pair(batch)

    def _replica_batches(self, replicas: Replicas, channel: Channel) -> Callable[[], Iterator[Pair]]:
        """Return a function that gives this replica's batches of one epoch. Collective."""
        count, size = replicas.count, self._pipeline.batch_size
        if count == 1 or self._pipeline.is_shorter(replicas, self.batches):
            return self.one_pass
        if self._sampler is not None:
            dealt = copy.copy(self._loader)
            vars(dealt)["batch_sampler"] = _DealtBatches(self._sampler, size)  # a DataLoader refuses the assignment
            return partial(self._pairs, dealt)
        with self._shared_random:
            batches = iter(self._loader)
            peeked = list(itertools.islice(batches, self._pipeline.peeked_batches))
        if batches is self._loader:  # it can be read only once
            self._loader = itertools.chain(peeked, batches)
        if not is_unsharded(replicas, [[part.cpu().numpy() for part in self._pair(each)] for each in peeked], channel):
            return self.one_pass

        def every_nth() -> Iterator[Pair]:
            full = (pair for pair in self.one_pass() if len(pair[0]) >= size)
            return (group[replicas.first] for group in zip(*[full] * count, strict=False))

        return every_nth

    def endless(self, task: Task, replicas: Replicas, channel: Channel) -> Generator[Pair, None, None]:
        """Yield training batches endlessly. Short ones are dropped: they would overstate throughput."""
        size, dtypes = self._pipeline.batch_size, [getattr(torch, spec.dtype) for spec in (task.example, task.targets)]
        replica_batches = self._replica_batches(replicas, channel)
        for epoch in itertools.count():
            _set_epoch(self._loader, epoch)
            empty = True
            for inputs, targets in replica_batches():
                self._pipeline.check_shapes(tuple(inputs.shape), tuple(targets.shape), task.example.shape)
                if len(inputs) == size:
                    self._pipeline.check_targets(task, targets.cpu().numpy())
                    empty, targets = False, targets.argmax(1) if is_one_hot(task, targets.shape) else targets
                    targets = targets.reshape(size, *task.targets.shape).to(dtypes[1])
                    if task.token_targets == "inputs":
                        targets = torch.nn.functional.pad(targets[:, 1:], (0, 1), value=IGNORED)
                    yield inputs.to(dtypes[0]), targets
            if empty:
                raise UsageError(
                    f"{self._pipeline.name} has run out of batches. Return a DataLoader, which can be iterated again, "
                    "with a full batch for each replica."
                )


class _DealtBatches:
    """A batch sampler that deals out the full batches of the first replica's sampler, whose order all then follow."""

    def __init__(self, sampler: Iterable[Any], size: int) -> None:
        self._sampler, self._size = sampler, size

    def __iter__(self) -> Iterator[Any]:
        rank, count = distributed.get_rank(), distributed.get_world_size()
        full = (batch for batch in self._sampler if len(batch) >= self._size)
        while True:
            dealt = [list(itertools.islice(full, _BATCHES_PER_BROADCAST * count)) if rank == 0 else []]
            distributed.broadcast_object_list(dealt, 0, device=torch.device("cpu"))
            yield from dealt[0][rank : len(dealt[0]) // count * count : count]
            if len(dealt[0]) < _BATCHES_PER_BROADCAST * count:
                return


def _set_epoch(loader: Any, epoch: int) -> None:
    """Tell the loader's parts of a new epoch, through any wrappers. Else a DistributedSampler repeats its order."""
    pending, seen = [loader], set()
    while pending:
        if (part := pending.pop()) is not None and id(part) not in seen:
            seen.add(id(part))
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
            pending += [getattr(part, name, None) for name in ("loader", "batch_sampler", "sampler", "dataset")]


def _length(loader: Any) -> int | None:
    with suppress(TypeError):
        return len(loader) if isinstance(loader, Sized) else None
    return None
