"""The operations that the hardware tests are made of."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, distributed

from gpubench.engines.torch.cpu_operations import onednn_product
from gpubench.engines.torch.model.network import DTYPES
from gpubench.engines.torch.replicas import Replicas


class KernelDevice:
    def __init__(self, replicas: Replicas) -> None:
        self._device, self.wait = replicas.device, replicas.wait
        self.on_gpu = self.pins = replicas.on_gpu
        self._uses_onednn = False

    def put(self, array: np.ndarray, precision: str = "fp32") -> Tensor:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        self._uses_onednn = precision == "fp32-onednn"
        return torch.tensor(array, device=self._device).to(DTYPES.get(precision, torch.float32))

    def on_host(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory() if self.pins else torch.tensor(array)

    def read(self, tensor: Tensor) -> np.ndarray:
        return np.asarray(tensor.float().cpu().numpy())

    def add(self, target: Tensor, source: Tensor) -> None:
        target.add_(source)

    def free_bytes(self) -> int | None:
        if not self.on_gpu:
            return None
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]

    def blank(self, like: Tensor) -> Tensor | None:
        try:
            return torch.empty_like(like)
        except torch.OutOfMemoryError:
            return None

    def overwrite(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def multiply(self, a: Tensor, b: Tensor, spare: Tensor | None = None) -> Tensor:
        if self.on_gpu:
            torch.cuda.set_device(self._device)  # each thread has its own current device
        if self._uses_onednn and (product := onednn_product(a, b)) is not NotImplemented:
            return product
        return torch.mm(a, b, out=spare)

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        return target.copy_(source, non_blocking=True)

    def count_if_unequal(self, a: Tensor, b: Tensor, count: Tensor | int = 0) -> Tensor:
        return (a != b).any().int() + count


class Exchange:
    def __init__(self, replicas: Replicas, members: list[int], term: Callable[[int], np.ndarray]) -> None:
        self._replicas = replicas
        self._group = distributed.new_group(members) if len(members) < replicas.count else None
        self._own = [torch.tensor(term(replicas.first), device=replicas.device)] if replicas.first in members else []

    def sums(self) -> list[np.ndarray]:
        self.run(1)
        sums = [tensor.cpu().numpy().copy() for tensor in self._own]
        for tensor in self._own:
            tensor.zero_()  # sums in place would grow to infinity, and a link carries any numbers equally fast
        return sums

    def run(self, times: int) -> None:
        for tensor in self._own * times:
            distributed.all_reduce(tensor, group=self._group)
        self._replicas.wait()
