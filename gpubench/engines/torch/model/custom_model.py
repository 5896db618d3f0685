"""Load a model that is not built in (the user's file, timm's or transformers'), and check that it fits the data."""

import inspect
import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor, nn

from gpubench import models
from gpubench.config import RunConfig
from gpubench.dataset_info import ArraySpec, ImageSpec, Task
from gpubench.engines.torch.model import state_dicts
from gpubench.engines.torch.random_state import seed_all, unchanged
from gpubench.errors import UsageError, unknown_name
from gpubench.models import hub
from gpubench.models.pretrained import locate_weights
from gpubench.planning.compatibility import check_context
from gpubench.planning.memory import ModelSize, check_fits, out_of_memory, replicas_on_this_host
from gpubench.protocol import Job
from gpubench.storage.arrays import Arrays
from gpubench.storage.folders import user_path
from gpubench.system.machine import usable_memory_bytes
from gpubench.worker import custom_model as checks
from gpubench.worker.weights.warm_start import is_loaded_with_model

_LARGE_SHARE = 1 / 16  # of the host's memory


class _Logits(nn.Module):
    """Makes a causal language model of transformers return its logits alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, use_cache=False).logits


class _Large(BaseException):
    """Ends the building of a large model before it fills the memory. No `except Exception` of the user's stops it."""


class _ModuleTrial(checks.Trial):
    def weights(self) -> dict[int, np.ndarray]:
        weights = enumerate(self.model.parameters())
        return {place: weight.detach().numpy() for place, weight in weights if weight.dtype == torch.float32}

    @torch.no_grad()
    def call(self, batch: np.ndarray, replaced: dict[int, np.ndarray]) -> Arrays:
        weights = list(self.model.parameters())
        kept = {place: weights[place].data for place in replaced}
        try:
            for place, value in replaced.items():
                weights[place].data = torch.as_tensor(value)
            with unchanged(self.model):
                self.model.train(self.training)
                returned = self.model(torch.from_numpy(batch.copy()))
        finally:
            for place, value in kept.items():
                weights[place].data = value
        tensors = checks.named_tensors(returned, Tensor, self.name)
        return {name: tensor.float().numpy() for name, tensor in tensors.items()}


def load(job: Job, device: torch.device, warn: Callable[[str, str], None]) -> tuple[nn.Module, Task]:
    """Return the model, and the task with whatever the data left open filled in from the model."""
    config, task = job.config, job.task
    name, inputs, images = config.model, checks.offered_inputs(config, task), task.image is not None or not task.inputs
    shape = (inputs.shape[2], *inputs.shape[:2]) if images else inputs.shape
    with checks.refusing_errors(f"Cannot load the model {name}"):
        model = _read_if_it_fits(job, device, shape, task.outputs or checks.FREE_CLASSES)
    if not isinstance(model, nn.Module):
        raise checks.wrong_type_error(name, model, "torch.nn.Module")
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
    looks_up = isinstance(first, nn.Embedding) and (task.example.dtype == "int64" or task.image)
    vocabulary = _table(model, first).num_embeddings if looks_up else None
    batch = torch.rand(2, *task.example.shape)
    if task.example.dtype == "int64":  # not all 0, which is often padding
        batch = batch * (vocabulary or 2)
    batch = batch.permute(0, 3, 1, 2) if task.image else batch.to(getattr(torch, task.example.dtype))
    task = _ModuleTrial(model, job).completed_task(task, batch.numpy(), vocabulary, warn)
    if vocabulary and (task.kind != "language" or config.pipeline == "own"):  # windows of a text have no padding
        _mask_padding(model)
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


def _read_if_it_fits(job: Job, device: torch.device, shape: tuple[int, ...], outputs: int) -> Any:
    """Build the model. One that turns out large is first sized on the meta device, and refused if it cannot fit."""
    config, host_bytes, values = job.config, usable_memory_bytes(), [0]

    def count(module: nn.Module, name: str, weight: Tensor) -> None:
        values[0] += 0 if nn.parameter.is_lazy(weight) else weight.numel()
        if 4 * values[0] > _LARGE_SHARE * host_bytes:
            raise _Large

    with suppress(_Large), nn.modules.module.register_module_parameter_registration_hook(count):
        return read_module(config, shape, outputs)
    try:
        with torch.device("meta"):
            weights = list(read_module(replace(config, weights="none"), shape, outputs).parameters())
    except Exception:  # it needs real values, so it is simply built
        weights = []
    total = sum(weight.numel() for weight in weights)
    frozen = sum(weight.numel() for weight in weights if not weight.requires_grad)
    card_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    adaptable = models.parse(config.model).has_blocks
    check_fits(ModelSize(total - frozen, frozen), config, job.devices, card_bytes, adaptable=adaptable)
    if (needed := 4 * total * replicas_on_this_host(config, job.devices)) > host_bytes:
        raise out_of_memory(config, needed, host_bytes, "the host, where each replica first builds it", [])
    seed_all(config.seed)
    return read_module(config, shape, outputs)


def read_module(config: RunConfig, shape: tuple[int, ...], outputs: int) -> Any:
    source = models.parse(config.model)
    if source.file:
        return source.file.build(shape, outputs)
    if source.kind != "timm":
        return _Logits(_causal_language_model(config, source.name))
    import timm

    if not timm.is_model(source.name):
        raise unknown_name("timm model", source.name, timm.list_models())
    sized = {"img_size": shape[1:]} if timm.get_pretrained_cfg_value(source.name, "fixed_input_size") else {}
    return timm.create_model(source.name, pretrained=False, num_classes=outputs, in_chans=shape[0], **sized)


def _causal_language_model(config: RunConfig, name: str) -> Any:
    """Return the model of hf:NAME. Its architecture is always NAME's, wherever the weights come from."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

    source = config.source(name)
    folder = user_path(source) if user_path(source).is_dir() else hub.snapshot(source)
    file = folder / "config.json"
    kind = json.loads(file.read_bytes()).get("model_type") if file.is_file() else "no config.json"
    if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"{config.model} ({kind}) is no causal language model that the installed transformers knows, as hf: needs. "
            "Build it in a file of your own, and give --model FILE.py:build."
        )
    architecture = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    check_context(config, config.sequence_length or 0, getattr(architecture, "max_position_embeddings", None))
    loads = config.weights != "none" and is_loaded_with_model(config, path := locate_weights(config))
    with torch.device("meta") if loads else nullcontext():
        model = AutoModelForCausalLM.from_config(architecture, trust_remote_code=False, dtype=torch.float32)
    return state_dicts.load_strictly(model, path) if loads else model


def _mask_padding(model: nn.Module) -> None:
    """Give a model of transformers its `attention_mask`, for which a pair of inputs and targets has no place.

    The rule is that of transformers' `generate`: hide the padding token, unless that also ends a text.
    """
    model = model.model if isinstance(model, _Logits) else model
    settings = getattr(model, "config", None)
    padding, ends = getattr(settings, "pad_token_id", None), getattr(settings, "eos_token_id", None)
    if padding is None or padding in (ends if isinstance(ends, list) else [ends]):
        return

    def with_mask(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        ids = args[0] if args else kwargs["input_ids"]
        return args, kwargs | {"attention_mask": (ids != padding).long()}

    if "attention_mask" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(with_mask, with_kwargs=True)
