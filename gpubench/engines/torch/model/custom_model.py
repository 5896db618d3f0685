"""Load a model that is not built in (the user's file, timm's or transformers'), and check that it fits the data."""

from collections.abc import Callable
from contextlib import suppress

import torch
from msgspec import structs
from torch import nn

from gpubench.config import RunConfig
from gpubench.dataset_info import ArraySpec, ImageSpec, Task
from gpubench.engines.torch.model.sources import mask_padding, read_if_it_fits
from gpubench.engines.torch.model.trial import ModuleTrial
from gpubench.errors import UsageError
from gpubench.protocol import Job
from gpubench.worker import custom_model as checks


def load(job: Job, device: torch.device, warn: Callable[[str, str], None]) -> tuple[nn.Module, Task]:
    """Return the model, and the task with whatever the data left open filled in from the model."""
    config, task = job.config, job.task
    name, inputs, images = config.model, checks.offered_inputs(config, task), task.image is not None or not task.inputs
    shape = (inputs.shape[2], *inputs.shape[:2]) if images else inputs.shape
    with checks.refusing_errors(f"Cannot load the model {name}"):
        model = read_if_it_fits(job, device, shape, task.outputs or checks.FREE_CLASSES)
    if not isinstance(model, nn.Module):
        raise checks.wrong_type_error(config.engine, name, model, "torch.nn.Module")
    if hasattr(model, "training_step") and config.mode != "eval":
        raise checks.custom_step_error(name, "training_step")
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    checks.check_trainable(name, [str(weight.dtype).removeprefix("torch.") for weight in trainable])
    if task.kind == "language" and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise UsageError(
            f"{name} is an encoder-decoder, whose decoder would not get the targets. Give both sequences as one input "
            "to a module that splits them, and the loss as --loss FILE.py:function."
        )
    first = next(module for module in model.modules() if list(module.parameters(recurse=False)))
    task = task if task.inputs else _free_task(first, inputs, config, task)
    assert task.inputs is not None
    looks_up = isinstance(first, nn.Embedding) and (task.inputs.dtype == "int64" or task.image)
    vocabulary = _table(model, first).num_embeddings if looks_up else None
    batch = torch.rand(2, *task.inputs.shape)
    if task.inputs.dtype == "int64":  # not all 0, which is often padding
        batch = batch * (vocabulary or 2)
    batch = batch.permute(0, 3, 1, 2) if task.image else batch.to(getattr(torch, task.inputs.dtype))
    task = ModuleTrial(model, job).completed_task(task, batch.numpy(), vocabulary, warn)
    if vocabulary and (task.kind != "language" or config.pipeline == "own"):  # windows of a text have no padding
        mask_padding(model)
    return model, task


def _table(model: nn.Module, first: nn.Embedding) -> nn.Embedding:
    """Return the table of tokens. A model of transformers says which that is; positions may come first."""
    for module in model.modules():
        with suppress(AttributeError, RuntimeError):
            if isinstance(table := module.get_input_embeddings(), nn.Embedding):
                return table
    return first


def _free_task(first: nn.Module, offered: ArraySpec, config: RunConfig, task: Task) -> Task:
    """Read from the first layer what a synthetic run without a data set should feed: a module declares no input."""
    if isinstance(first, nn.Embedding):
        return structs.replace(task, inputs=ArraySpec((config.sequence_length or checks.FREE_SEQUENCE,), "int64"))
    if isinstance(first, nn.Linear) and not isinstance(first, nn.LazyLinear) and not config.image_size:
        return structs.replace(task, inputs=ArraySpec((first.in_features,), "float32"))
    channels = getattr(first, "in_channels", None) or offered.shape[2]
    return structs.replace(task, inputs=ArraySpec((*offered.shape[:2], channels), "uint8"), image=ImageSpec())
