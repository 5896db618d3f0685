"""PyTorch behind the engine interface. The functions that it imports and does not call are part of it."""

# ruff: noqa: F401

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpubench.config import RunConfig
from gpubench.engines.torch import kernels
from gpubench.engines.torch.custom_loader import CustomLoader, join_group
from gpubench.engines.torch.model.building import build_module, traced
from gpubench.engines.torch.model.network import Network
from gpubench.engines.torch.random_state import seed_all
from gpubench.engines.torch.replicas import Replicas, start
from gpubench.engines.torch.replicated_model import ReplicatedModel
from gpubench.engines.torch.selfcheck import check_all_reduce, check_operations, framework_facts
from gpubench.engines.torch.trace import operation_seconds
from gpubench.protocol import Job
from gpubench.worker.batches.custom_pipeline import CustomBatches, CustomPipeline
from gpubench.worker.channel import Channel


def build(job: Job, replicas: Replicas, channel: Channel) -> ReplicatedModel:
    config = job.config
    join_group(config)
    seed_all(config.seed)  # the same weights on every replica
    module, task = build_module(job, replicas, channel)
    # From here on, each replica draws its own dropout masks and augmentations.
    seed_all(int(np.random.default_rng([config.seed, replicas.first]).integers(2**63)))
    network = Network(module, config, task).to(replicas.device).train()
    return ReplicatedModel(network, replicas, job, channel)


def tuning(job: Job, model: ReplicatedModel) -> dict[str, Any]:
    cudnn = torch.backends.cudnn.version() if model.replicas.on_gpu else None
    # The library that is loaded: `torch.cuda.nccl.version` gives the one that PyTorch was built against.
    sums_on_gpus = model.replicas.on_gpu and model.replicas.count > 1
    nccl = torch.distributed.ProcessGroupNCCL.get_runtime_nccl_version() if sums_on_gpus else None
    return {
        "step": None if job.kind == "eval" else "compiled" if job.config.compile else "eager",
        "cuda_graphs": model.cuda_graphs if model.replicas.on_gpu else None,
        "strategy": None if job.kind == "eval" or model.replicas.count == 1 else model.objective.strategy,
        "torch_version": str(torch.__version__),
        "cuda_version": torch.version.cuda,
        **({"hip_version": torch.version.hip} if torch.version.hip else {}),
        "cudnn_version": cudnn and str(cudnn),
        "nccl_version": nccl and ".".join(map(str, nccl)),
    }


def custom_batches(config: RunConfig, split: str) -> CustomBatches | None:
    loader = CustomLoader(config, CustomPipeline(config.dataset, config.batch_size), split)
    if loader.missing:
        return None
    batches = ([part.cpu().numpy() for part in pair] for pair in loader.one_pass())
    return CustomBatches(batches, loader.batches, loader.examples)


def devices(replicas: Replicas) -> list[kernels.KernelDevice]:
    return [kernels.KernelDevice(replicas)]


all_reduce = kernels.Exchange


def profiling(folder: Path) -> AbstractContextManager[Any]:
    return torch.profiler.profile(on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder)))
