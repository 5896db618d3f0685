"""The network as training calls it: compiled if the run asks, with its gradients averaged over the replicas."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from gpubench.engines.torch.model.blocks import is_sharded, pause_for_shards
from gpubench.engines.torch.model.network import Network
from gpubench.engines.torch.random_state import unchanged
from gpubench.engines.torch.replicas import Replicas, WorkClock

_AFTER_BACKWARD = "all-reduce after backward"
_TRIAL_PASSES = 3  # a model that skips layers may show its checkpoints only in some
# Newer releases of PyTorch deprecate the second name.
_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"


class Objective:
    """DistributedDataParallel averages the gradients while the backward pass runs.

    A custom model may leave parameters out of any step, which that must look for. With reentrant checkpointing it
    cannot, so such a model's gradients are averaged after the pass.
    """

    def __init__(self, network: Network, replicas: Replicas, trial_loss: Callable[[int], Tensor], graphs: bool) -> None:
        self._replicas, self._weights = replicas, [weight for weight in network.parameters() if weight.requires_grad]
        self._parallel, self.strategy = None, None
        self.clock = WorkClock(replicas)
        if is_sharded(network.model):
            self.strategy = "FSDP2"  # it sums every batch's gradients at once: kept whole, they would not fit
            pause_for_shards(network.model, self.clock)
        elif replicas.count > 1 and not network.built_in and self._is_reentrant(network, trial_loss):
            self.strategy = _AFTER_BACKWARD
        elif replicas.count > 1:
            self.strategy = "DistributedDataParallel"
            self._parallel = DistributedDataParallel(
                network,
                init_sync=False,  # all drew the same weights, and a resumed run's statistics differ on purpose
                gradient_as_bucket_view=True,
                find_unused_parameters=not network.built_in,
                **{_SYNC_BUFFERS: False},  # each replica keeps its own batch-norm statistics
            )
            # It logs its own timings in its first ten steps and then in every hundredth, which waits for the GPU.
            self._parallel._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        self.loss: Callable[[Tensor, Tensor], Tensor] = self._parallel or network
        if network.config.compile and not network.by_blocks:
            self.loss = torch.compile(self.loss, mode="reduce-overhead" if graphs else None, dynamic=False)

    def _is_reentrant(self, network: Network, trial_loss: Callable[[int], Tensor]) -> bool:
        with unchanged(network):
            network.train()
            seeds = range(self._replicas.first, _TRIAL_PASSES * self._replicas.count, self._replicas.count)
            found = any(_has_checkpoint(trial_loss(seed)) for seed in seeds)
        return self._replicas.anywhere(found)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Within, gradients stay on this replica."""
        return self._parallel.no_sync() if self._parallel else nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass. Callbacks at its end await the sums, so an earlier one pauses the clock."""
        if self._replicas.count > 1:
            loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(self.clock.pause))
        loss.backward()
        self.clock.resume()

    def finish_backward(self) -> None:
        """Leave every replica with the mean gradients. A parameter that none used keeps having none."""
        if self.strategy != _AFTER_BACKWARD:
            return
        self.clock.pause()
        users = self._replicas.total(np.array([weight.grad is not None for weight in self._weights], np.float64))
        used = [weight for weight, count in zip(self._weights, users, strict=True) if count]
        for weight in used:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        flat = torch.cat([weight.grad.flatten() for weight in used]).div_(self._replicas.count)
        distributed.all_reduce(flat)
        for weight, mean in zip(used, flat.split([weight.numel() for weight in used]), strict=True):
            weight.grad.copy_(mean.view(weight.shape))
        self.clock.resume()


def _has_checkpoint(loss: Tensor) -> bool:
    """Tell whether the loss's graph has a node that runs a backward pass of its own, which hides its parameters."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return any("checkpoint" in node.name().lower() for node in seen)
