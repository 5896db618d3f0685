"""Where PyTorch is hooked, and how the hooks stay out of `torch.compile`'s way."""

from __future__ import annotations

import gc
import os
from types import CodeType, FunctionType
from typing import Any

from . import torch_input
from .patches import Condition, Hook, hooked, on_import, patch, timed_as
from .torch_loop import Loop
from .watch import watch

_CHECKPOINT_WRITERS = {"torch": "save", "safetensors.torch": "save_file", "torch.distributed.checkpoint": "save"}


def install(torch: Any) -> None:
    loop, is_traced = Loop(torch), torch.compiler.is_compiling
    os.register_at_fork(after_in_child=loop.reset)

    def around(owner: Any, name: str, hook: Hook, applies: Condition = watch.is_in_script) -> None:
        patch(owner, name, hook, applies, is_traced)

    around(torch.nn.Module, "__call__", loop.forward, loop.looks_at_forward)
    around(torch.autograd, "backward", loop.backward, loop.looks_at_backward)
    around(torch.autograd, "_engine_run_backward", loop.gradients)  # not `grad`, which the compiler knows by name
    around(torch.amp.GradScaler, "step", loop.scaled_update)  # which may skip the optimizer's own step
    around(torch.nn.utils, "clip_grad_norm_", timed_as("optimizer"))
    around(torch.optim.Optimizer, "zero_grad", timed_as("optimizer"))
    around(torch.cuda, "synchronize", loop.explicit_wait, watch.is_on)
    ddp = torch.nn.parallel.DistributedDataParallel
    around(ddp, "_distributed_broadcast_coalesced", timed_as("communication"), watch.is_on)

    data = torch.utils.data
    around(data.DataLoader, "__iter__", loop.start_loader)
    around(data.dataloader._BaseDataLoaderIter, "__next__", loop.next_batch)
    making = torch_input.BatchMaking(data.get_worker_info)
    for fetcher in (data._utils.fetch._MapDatasetFetcher, data._utils.fetch._IterableDatasetFetcher):
        around(fetcher, "fetch", making.hook, watch.is_on)

    # PyTorch passes each optimizer class's `step` through this function when the first instance is made.
    with_profiling = torch.optim.Optimizer.profile_hook_step

    def with_our_hook(step: Any) -> Any:
        loop.has_optimizer = True
        return hooked(with_profiling(step), loop.update, loop.looks_at_update, is_traced)

    torch.optim.Optimizer.profile_hook_step = staticmethod(with_our_hook)

    for name in _CHECKPOINT_WRITERS:
        on_import(name, lambda module: around(module, _CHECKPOINT_WRITERS[module.__name__], timed_as("checkpoint")))
    on_import("torch._dynamo", _never_compile_the_watcher)


def _never_compile_the_watcher(dynamo: Any) -> None:
    """Keep the compiler from taking our functions for the script's, where one is called beside compiled code."""

    def skip(code: CodeType) -> None:
        dynamo.eval_frame.skip_code(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip(constant)

    package = __name__.rpartition(".")[0]
    for found in gc.get_objects():
        if type(found) is FunctionType and found.__globals__.get("__package__") == package:
            skip(found.__code__)
