"""Build a run's model on its device: with adapters, sharded, recomputed and compiled as the run asks."""

import zlib
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from msgspec import structs
from torch import nn

from gpubench import models
from gpubench.analysis.estimate.trace import StepTrace
from gpubench.config import RunConfig
from gpubench.dataset_info import Task
from gpubench.engines.torch.model import blocks, custom_model, lora
from gpubench.engines.torch.model.dry_run import trace_step, unpacked_sequences
from gpubench.engines.torch.model.layers import torch_module
from gpubench.engines.torch.model.llama import Llama, rotary_tables
from gpubench.engines.torch.model.network import Network
from gpubench.engines.torch.model.weights import Weight
from gpubench.engines.torch.replicas import Replicas
from gpubench.errors import UsageError
from gpubench.models.graph import pooled_before_relu
from gpubench.protocol import Job
from gpubench.result import Devices
from gpubench.worker.channel import Channel


def build_module(job: Job, replicas: Replicas, channel: Channel) -> tuple[nn.Module, Task]:
    """Return the model, and the task with whatever the data left open filled in from it."""
    config, task, source = job.config, job.task, models.parse(job.config.model)
    if source.family:
        module = _built_in(job)
    else:
        module, task = custom_model.load(job, replicas.device, channel.warn)
    found = _apply_flags(module, config, task)
    if config.shard and replicas.count > 1:
        blocks.shard(module, found, config, replicas)
    if isinstance(module, Llama):
        _initialise(module, config.seed, replicas.device)
    return module.to(replicas.device), task


def traced(job: Job, task: Task | None = None) -> StepTrace:
    """Trace a training step, on a fresh model without weights. `task` is the job's, as a model has completed it."""
    config, source = replace(job.config, compile=False, weights="none"), models.parse(job.config.model)
    task, is_one_graph = task or job.task, job.config.compile and not source.runs_by_blocks(config)
    job = structs.replace(job, config=config, task=task, devices=Devices(kind="cpu", name=""))
    if source.family or source.kind == "hf":
        with torch.device("meta"):
            module = _built_in(job) if source.family else custom_model.read_module(config, (), 0)
    else:  # only a trial with real values tells what it takes and returns
        module, task = custom_model.load(job, torch.device("cpu"), lambda code, message: None)
    found = _apply_flags(module, config, task)
    with nullcontext() if is_one_graph else unpacked_sequences():
        return trace_step(Network(module, config, task), found)


def _apply_flags(module: nn.Module, config: RunConfig, task: Task) -> list[nn.Module]:
    """Lay out, adapt, recompute and compile as the run asks, and return the blocks if it treats them apart."""
    source = models.parse(config.model)
    if config.data_format == "channels_last" and (source.layered or task.image):
        module.to(memory_format=torch.contiguous_format if config.shard else torch.channels_last)
    if not source.runs_by_blocks(config):
        return []
    found = blocks.find_blocks(module, config.model)
    if config.lora:
        lora.add_adapters(module, found, config)
    blocks.set_forward(found, config)
    return found


def _built_in(job: Job) -> nn.Module:
    config, family = job.config, models.find(job.config.model)[0]
    if family.decoder:
        with torch.device("meta"):  # no process ever holds more than its shard
            return Llama(family.decoder, job.task.outputs, job.task.example.shape[0])
    layers = models.layers_of(config.model, config.resnet_version, job.task)
    lone = [layer for layer in layers if layer.kind == "batch_norm" and np.prod(layer.shape[:-1]) == 1]
    if lone and config.batch_size == 1 and job.kind != "eval":
        raise UsageError(f"PyTorch cannot train the batch norm {lone[0].name} on one value. Use --batch-size 2.")
    layers = pooled_before_relu(layers) if config.fused else layers
    return torch_module(layers, config.batch_size, in_blocks=models.parse(config.model).runs_by_blocks(config))


def _initialise(model: Llama, seed: int, device: torch.device) -> None:
    """Draw each weight whole from a seed of its own, and keep this replica's slice: sharding changes no value."""
    model.to_empty(device=device)
    model.rotary.copy_(rotary_tables(model.shape, model.tokens))
    generator = torch.Generator(device)
    for name, weight in model.named_parameters():
        generator.manual_seed(zlib.crc32(f"{seed} {lora.plain_name(name)}".encode()))
        draw = lora.initial_value if ".lora_" in name else model.initial_value
        Weight(weight).write(draw(name, weight.shape, generator))
