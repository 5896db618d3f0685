"""Copy batches to the device, from pinned memory and on a separate CUDA stream."""

import functools
import itertools
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

import numpy as np
import torch
from torch import Tensor

from gpubench.worker.batches.reader import Reader
from gpubench.worker.batches.selection import Selection
from gpubench.worker.batches.source import Source

Pair = tuple[Tensor, Tensor]


class Feed:
    """A selection of a split's examples, as batches on the device."""

    def __init__(self, source: Source, selection: Selection, device: torch.device) -> None:
        self.reader, self._device = Reader(source, selection, functools.partial(tensors, device=device)), device
        if self.reader.ring is not None and device.type == "cuda":
            _pin(self.reader.ring, self)

    def batches(self, first_step: int) -> Generator[Pair, None, None]:
        with closing(self.reader.batches(first_step)) as on_host:
            yield from on_device(on_host, self._device, overwritten=self.reader.ring is not None)


def _pin(array: np.ndarray, owner: object) -> None:
    """Pin an array in place, for as long as `owner` lives. If the driver refuses, `tensors` pins copies."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(array.ctypes.data, array.nbytes, 0)) == 0:
        weakref.finalize(owner, lambda: runtime.cudaHostUnregister(array.ctypes.data))
        return
    with suppress(RuntimeError):  # CUDA reports the failure at the next launch, so trigger and discard it
        torch.ones(1, device="cuda")


def tensors(inputs: np.ndarray, targets: np.ndarray, device: torch.device) -> Pair:
    """Wrap a batch's arrays; for a GPU in pinned memory, from which a copy can overlap the step."""
    pair = torch.from_numpy(inputs), torch.from_numpy(targets)
    return (pair[0].pin_memory(), pair[1].pin_memory()) if device.type == "cuda" else pair


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's copy stream. It is reused because the allocator caches memory per stream."""
    return torch.cuda.Stream(device)


def on_device(
    batches: Iterator[Pair], device: torch.device, *, overwritten: bool = False
) -> Generator[Pair, None, None]:
    """Yield the batches on the device. On a GPU, the next is copied while one is in use.

    If `overwritten`, a batch's host memory is reused as soon as the next batch is requested.
    """
    if device.type != "cuda":
        yield from batches
        return
    copies, ahead = _copy_stream(device), None
    for batch in itertools.chain(batches, [None]):
        ready, compute = ahead, torch.cuda.current_stream(device)
        compute.wait_stream(copies)  # only the device waits, not the host
        if batch is not None:
            with torch.cuda.stream(copies):
                ahead = batch[0].to(device, non_blocking=True), batch[1].to(device, non_blocking=True)
        if ready is not None:
            for tensor in ready:
                tensor.record_stream(compute)  # else the next copy could reuse memory that a step still reads
            yield ready
        # The copy must finish before its source is reused. It has had a whole step, so this seldom waits.
        if overwritten and not copies.query():
            copies.synchronize()
