"""The hardware tests, written once over the few operations that an engine provides on a device."""

import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

Tensor = Any
MIB = 2**20
# The largest error of a product's entry, as a share of a typical entry. Rounding alone stays well below.
_TOLERANCE = {"fp32": 1e-3, "fp32-onednn": 1e-3, "tf32": 2e-2, "fp16": 5e-2, "bf16": 2e-1}
_ROWS_CHECKED_ON_HOST = 8
_SPARE_BUFFERS = 4  # that a full device gives back, for a product under way and for its check


class KernelDevice(Protocol):
    """One device. Only `read` and `wait` wait for it."""

    on_gpu: bool
    pins: bool  # whether `on_host` gives page-locked memory, which a GPU copies at its link's full speed

    def put(self, array: np.ndarray, precision: str = "fp32") -> Tensor:
        """Return a copy on the device that can be written to. Products from now on are in this precision."""

    def on_host(self, array: np.ndarray) -> Tensor: ...
    def read(self, tensor: Tensor) -> np.ndarray: ...
    def wait(self) -> None: ...
    def add(self, target: Tensor, source: Tensor) -> None: ...

    def free_bytes(self) -> int | None:
        """Return how much memory it can still give, or None if the engine cannot tell."""

    def blank(self, like: Tensor) -> Tensor | None:
        """Return a new buffer of this shape and precision, or None if there is no room."""

    def overwrite(self, target: Tensor, source: Tensor) -> None:
        """Write `source` into the very memory of `target`."""

    def multiply(self, a: Tensor, b: Tensor, spare: Tensor | None = None) -> Tensor:
        """Return the matrix product, in the memory of `spare` if the engine can."""

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Copy between the host and the device, into `target` if the engine can, and return the copy."""

    def count_if_unequal(self, a: Tensor, b: Tensor, count: Tensor = 0) -> Tensor:
        """Return `count`, plus 1 if any entries differ or are no numbers."""


class Exchange(Protocol):
    """An all-reduce among some replicas. Every worker calls its methods, whether or not it holds a member."""

    def sums(self) -> list[np.ndarray]:
        """Sum the members' terms once, and return what each local member then holds."""

    def run(self, times: int) -> None: ...


@lru_cache(maxsize=1)
def matrices(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two random matrices whose product has entries of about 1. Zeros would take less power, and run faster."""
    a, b = np.random.default_rng(side).standard_normal((2, side, side), np.float32)
    return a, b / np.float32(side**0.5)


class MatrixProduct:
    def __init__(self, device: KernelDevice, side: int, precision: str) -> None:
        self._device, self.work = device, 2 * side**3 / 1e12
        a, b = matrices(side)
        self._a, self._b = device.put(a, precision), device.put(b, precision)
        self._first = device.multiply(self._a, self._b)
        self._results = deque([device.multiply(self._a, self._b)])  # the oldest first
        self._buffer_bytes = side**2 * (2 if precision in ("fp16", "bf16") else 4)
        rows = np.linspace(0, side - 1, _ROWS_CHECKED_ON_HOST).astype(int)
        expected = a[rows] @ b
        self.first_wrong = not (abs(device.read(self._first)[rows] - expected) <= _TOLERANCE[precision]).all()
        self.checked_results, self.wrong_results = 1, int(self.first_wrong)

    @property
    def buffers(self) -> int:
        """How many checked products it takes to write each buffer once."""
        return len(self._results)

    @property
    def covered_bytes(self) -> int:
        """The memory in which a fault shows: the buffers, the two factors and the first product."""
        return (self.buffers + 3) * self._buffer_bytes

    def cover(self, size_bytes: float, most_buffers: float) -> None:
        """Add buffers for the checked products to take turns in, until so much memory is covered or none is left."""
        while self.covered_bytes < size_bytes and self.buffers < most_buffers:
            if (buffer := self._device.blank(self._first)) is None:
                for _ in range(min(_SPARE_BUFFERS, self.buffers - 1)):
                    self._results.pop()
                return
            self._results.append(buffer)

    def run(self, times: int) -> None:
        for _ in range(times):
            self._results[-1] = self._device.multiply(self._a, self._b, self._results[-1])
        self._device.wait()

    def run_checked(self, times: int) -> int:
        """Multiply into each buffer in turn, compare each product with the first, and return how many differed.

        One kernel on one device repeats itself to the bit, so a tolerance would only hide faults in the low bits.
        """
        wrong: Tensor = 0
        for _ in range(times):
            spare = self._results.popleft()
            self._device.overwrite(spare, self._a)  # it holds the right answer, which would hide a lost write
            self._results.append(self._device.multiply(self._a, self._b, spare))
            wrong = self._device.count_if_unequal(self._results[-1], self._first, wrong)
        self.checked_results += times
        self.wrong_results += (differed := int(self._device.read(wrong)))
        return differed

    def wrong(self) -> bool:
        differs = self._device.count_if_unequal(self._results[-1], self._first)
        return self.first_wrong or bool(self._device.read(differs))


class MemoryPass:
    """Adds one buffer to another in place, which reads two and writes one."""

    def __init__(self, device: KernelDevice, size_bytes: int) -> None:
        self._device, self.work, self._passes = device, 3 * size_bytes / 1e9, 1
        self._values = whole_numbers(size_bytes)
        self._source, self._target = device.put(self._values), device.put(self._values)

    def run(self, times: int) -> None:
        for _ in range(times):
            self._device.add(self._target, self._source)
        self._passes += times
        self._device.wait()

    def wrong(self) -> bool:
        return not np.array_equal(self._device.read(self._target), self._values * np.float32(self._passes))


class Copy:
    def __init__(self, device: KernelDevice, size_bytes: int, *, to_device: bool) -> None:
        self._device, self.work, self._values = device, size_bytes / 1e9, whole_numbers(size_bytes)
        places = (device.on_host, device.put) if to_device else (device.put, device.on_host)
        self._source, self._target = places[0](self._values), places[1](np.zeros_like(self._values))

    def run(self, times: int) -> None:
        for _ in range(times):
            self._target = self._device.copy(self._target, self._source)
        self._device.wait()

    def wrong(self) -> bool:
        return not np.array_equal(self._device.read(self._target), self._values)


@lru_cache(maxsize=2)
def whole_numbers(size_bytes: int) -> np.ndarray:
    """Return random whole numbers below 128, which float32 sums exactly over 100,000 passes."""
    return np.random.default_rng(size_bytes).integers(0, 128, size_bytes // 4, np.uint8).astype(np.float32)


def seconds_of(run: Callable[[int], Any], times: int) -> float:
    began = time.perf_counter()
    run(times)
    return time.perf_counter() - began


def repeats_for(run: Callable[[int], Any], seconds: float, agree: Callable[[float], float] = float) -> int:
    """Warm up, and return how many runs fill `seconds`. Workers that run together `agree` on each time."""
    run(1)  # loads and tunes the kernel
    times = 1
    while (took := agree(seconds_of(run, times))) < seconds / 4:
        times *= 4
    return max(1, round(times * seconds / took))
