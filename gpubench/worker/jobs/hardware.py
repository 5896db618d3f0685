"""Test each device in turn, then the all-reduce, then all devices at once."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gpubench import protocol
from gpubench.hardware_report import COPIES, AllReduce, Figure, TestName
from gpubench.protocol import AllReduceMeasured, Finished, HardwareWork, Phase, ProcessJob
from gpubench.worker.channel import Channel
from gpubench.worker.engine_api import Engine, Replicas
from gpubench.worker.kernels import (
    MIB,
    Copy,
    KernelDevice,
    MatrixProduct,
    MemoryPass,
    matrices,
    repeats_for,
    seconds_of,
    whole_numbers,
)

# A figure is the median of several turns: one slow turn is noise, and the best would hide throttling.
TURNS, TURN_SECONDS = 5, 0.15
_SUM_TURN_SECONDS = 0.05
_PATTERN_BYTES = 256 * MIB  # a longer message repeats its values, to spare the host's memory
# Far larger than any cache, by whether the device is a GPU. Less free memory makes them smaller.
_MATRIX_SIDE = {True: 8192, False: 2048}
_BUFFER_BYTES = {True: 512 * MIB, False: 256 * MIB}
_MESSAGE_BYTES = {True: (4096, MIB, 16 * MIB, 256 * MIB), False: (4096, MIB, 16 * MIB)}
_BYTES_PER_ENTRY = 64  # of a matrix: four matrices and the check's temporaries, twice over
BURN_IN_SHARE = 0.9  # of the free memory; the rest is for the checks and the libraries
# A CPU shares its memory with all else on the host, and would take many minutes to fill it once.
_MOST_BUFFERS = {True: math.inf, False: 8}
_SLOW_SECONDS = 0.005  # a small product that takes longer is emulated, and the full one would take minutes


def run(engine: Engine, job: ProcessJob, replicas: Replicas, channel: Channel) -> Finished:
    work = job.hardware
    assert work is not None
    devices = dict(enumerate(engine.devices(replicas), start=replicas.first))
    on_gpu = job.devices.kind == "gpu"
    channel.send(Phase(name="Measuring the hardware", code="measuring"))
    if on_gpu:  # fill the caches of random data now, in all workers at once, and not while the others wait
        matrices(_MATRIX_SIDE[True])
        for size in (_BUFFER_BYTES[True], _BUFFER_BYTES[True] // 2) if "memory" in work.tests else ():
            whole_numbers(size)
    for place, test, precision in _tests(work):
        channel.send(protocol.KernelStarted(place, test))
        with _on_cores(work.near_cores[place] if test in COPIES and work.near_cores else []):
            local = _measure(devices[place], test, precision, work.free_bytes[place]) if place in devices else (0, 0)
        value, wrong = replicas.total(np.array(local, np.float64)).tolist()  # the other workers wait here
        pinned = devices[replicas.first].pins if test in COPIES else None
        unit: Any = "TFLOP/s" if test == "matmul" else "GB/s"
        figure = Figure(test=test, precision=precision, value=value, unit=unit, wrong=bool(wrong), pinned=pinned)
        channel.send(protocol.KernelMeasured(place, figure))
    if work.all_reduce:
        for members, size_bytes in _exchanges(replicas.count, on_gpu, min(work.free_bytes)):
            # Broken peer-to-peer usually shows as a hang.
            name = f"Testing the all-reduce of devices {', '.join(map(str, members))}"
            channel.send(Phase(name=name, code="all_reduce", limit_seconds=job.config.peer_timeout))
            channel.send(AllReduceMeasured(all_reduces(engine, replicas, [members], size_bytes, _SUM_TURN_SECONDS)))
    if work.burn_in_seconds:
        _burn_in(devices, work, replicas, channel)
    replicas.barrier()
    return Finished()


def _tests(work: HardwareWork) -> Iterator[tuple[int, TestName, str | None]]:
    for place, test in itertools.product(range(len(work.free_bytes)), work.tests):
        for precision in work.precisions[place] if test == "matmul" else [None]:
            yield place, test, precision


@contextmanager
def _on_cores(cores: Sequence[int]) -> Iterator[None]:
    """Keep this thread on those of `cores` that it may use, if any. Memory that it takes is then their socket's."""
    allowed = os.sched_getaffinity(0) if cores else set()
    with ExitStack() as restore:
        if near := allowed.intersection(cores):
            restore.callback(os.sched_setaffinity, 0, allowed)
            os.sched_setaffinity(0, near)
        yield


def _matrix_product(device: KernelDevice, precision: str, free_bytes: int) -> MatrixProduct:
    side = _MATRIX_SIDE[device.on_gpu]
    while side**2 * _BYTES_PER_ENTRY > free_bytes:
        side //= 2
    if not device.on_gpu and precision != "fp32":
        small = MatrixProduct(device, side // 8, precision)
        if seconds_of(small.run, 1) > _SLOW_SECONDS:
            return small
    return MatrixProduct(device, side, precision)


def _measure(device: KernelDevice, test: str, precision: str | None, free_bytes: int) -> tuple[float, bool]:
    """Return the test's rate, and whether its result was wrong."""
    size_bytes = min(_BUFFER_BYTES[device.on_gpu], free_bytes // 8 // MIB * MIB)
    kernel: MatrixProduct | MemoryPass | Copy
    if precision:
        kernel = _matrix_product(device, precision, free_bytes)
    elif test == "memory":
        kernel = MemoryPass(device, size_bytes)
    else:
        kernel = Copy(device, size_bytes // 2, to_device=test == "host_to_device")
    times = repeats_for(kernel.run, TURN_SECONDS)
    seconds = statistics.median(seconds_of(kernel.run, times) for _ in range(TURNS))
    return kernel.work * times / seconds, kernel.wrong()


def _exchanges(count: int, on_gpu: bool, free_bytes: int) -> Iterator[tuple[list[int], int]]:
    """Yield all devices at each size, then each neighbouring pair: a slow card shows in both of its pairs."""
    sizes = [size for size in _MESSAGE_BYTES[on_gpu] if size <= free_bytes // 8]
    yield from ((list(range(count)), size) for size in sizes)
    if count > 2:
        yield from ((sorted([place, (place + 1) % count]), sizes[-1]) for place in range(count))


def all_reduces(
    engine: Engine, replicas: Replicas, groups: list[list[int]], size_bytes: int, turn_seconds: float
) -> list[AllReduce]:
    """Check and time an all-reduce in each group of replicas, all at the same time."""
    pattern = whole_numbers(min(size_bytes, _PATTERN_BYTES))
    copies = size_bytes // pattern.nbytes
    # Making a group is collective, even for workers outside it.
    exchanges = [
        engine.all_reduce(replicas, ranks, lambda rank: np.tile(pattern * (rank % 16 + 1), copies)) for ranks in groups
    ]
    own = next((place for place, ranks in enumerate(groups) if replicas.first in ranks), 0)
    expected = pattern * sum(rank % 16 + 1 for rank in groups[own])
    wrong = replicas.of_each(any((total.reshape(copies, -1) != expected).any() for total in exchanges[own].sums()))
    times = repeats_for(exchanges[own].run, turn_seconds, lambda seconds: float(replicas.of_each(seconds).max()))
    turns = [replicas.of_each(seconds_of(exchanges[own].run, times)) / times for _ in range(TURNS)]
    found, size = [], copies * pattern.nbytes
    for ranks in groups:
        seconds = statistics.median(float(turn[ranks].max()) for turn in turns)
        bus = size / seconds * 2 * (len(ranks) - 1) / len(ranks) / 1e9  # as nccl-tests defines it
        is_wrong = bool(wrong[ranks].any())
        found.append(AllReduce(devices=ranks, bytes=size, seconds=seconds, bus_gb_per_second=bus, wrong=is_wrong))
    return found


def _burn_in(devices: dict[int, KernelDevice], work: HardwareWork, replicas: Replicas, channel: Channel) -> None:
    """Load all devices at once, in the precision that draws the most power, and report each second."""
    made = [_covering_product(devices[at], work.precisions[at][-1], work.free_bytes[at]) for at in devices]
    products, shares = [product for product, _ in made], replicas.gather(np.array([[share] for _, share in made]))
    with ThreadPoolExecutor(len(products)) as pool:
        batches = list(pool.map(_warm_up, products))
        replicas.barrier()
        began, seconds = time.perf_counter(), 0.0
        while seconds < work.burn_in_seconds:
            last = zip(list(pool.map(_load_for_a_second, products, batches)), products, strict=True)
            rows = [
                (rate, each.wrong_results, each.checked_results, time.perf_counter() - began) for rate, each in last
            ]
            rates, wrong, checked, elapsed = replicas.gather(np.array(rows)).T
            seconds = float(elapsed[0])
            totals = wrong.astype(int).tolist(), checked.astype(int).tolist()
            channel.send(protocol.BurnInMeasured(seconds, rates.tolist(), *totals, float(shares.min())))


def _covering_product(device: KernelDevice, precision: str, free_bytes: int) -> tuple[MatrixProduct, float]:
    """Return a product whose buffers fill the device, and the share of its free memory that they cover."""
    free_bytes = min(free_bytes, device.free_bytes() or free_bytes)  # the libraries have taken some by now
    product = _matrix_product(device, precision, free_bytes)
    product.cover(BURN_IN_SHARE * free_bytes, _MOST_BUFFERS[device.on_gpu])
    return product, product.covered_bytes / free_bytes


def _warm_up(product: MatrixProduct) -> int:
    """Write each buffer, so that the shortest burn-in covers all. Return how many products fill a tenth of a second."""
    product.run_checked(product.buffers)
    return repeats_for(product.run_checked, 0.1)


def _load_for_a_second(product: MatrixProduct, batch: int) -> float:
    """Return the rate, with the checks on the clock."""
    began, before = time.perf_counter(), product.checked_results
    while (seconds := time.perf_counter() - began) < 1:
        product.run_checked(batch)
    return product.work * (product.checked_results - before) / seconds
