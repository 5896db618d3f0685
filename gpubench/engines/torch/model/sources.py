"""Build a model that is not built in: from the user's file, from timm or from transformers."""

import inspect
import json
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gpubench import models
from gpubench.config import RunConfig
from gpubench.engines.torch.model import state_dicts
from gpubench.engines.torch.random_state import seed_all
from gpubench.errors import UsageError, unknown_name
from gpubench.models import hub
from gpubench.models.pretrained import locate_weights
from gpubench.planning.compatibility import check_context
from gpubench.planning.memory import ModelSize, check_fits, out_of_memory, replicas_on_this_host
from gpubench.protocol import Job
from gpubench.storage.folders import user_path
from gpubench.system.machine import usable_memory_bytes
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


def read_if_it_fits(job: Job, device: torch.device, shape: tuple[int, ...], outputs: int) -> Any:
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
    name = source.name
    if source.kind == "timm":
        import timm

        if not timm.is_model(name):
            raise unknown_name("timm model", name, timm.list_models())
        sized = {"img_size": shape[1:]} if timm.get_pretrained_cfg_value(name, "fixed_input_size") else {}
        return timm.create_model(name, pretrained=False, num_classes=outputs, in_chans=shape[0], **sized)
    return _Logits(_causal_language_model(config, name))


def _causal_language_model(config: RunConfig, name: str) -> Any:
    """Return the model of hf:NAME. Its architecture is always NAME's, wherever the weights come from."""
    from transformers import AutoModelForCausalLM

    architecture = _configuration(config.source(name), config.model)
    check_context(config, config.sequence_length or 0, getattr(architecture, "max_position_embeddings", None))
    loads = config.weights != "none" and is_loaded_with_model(config, path := locate_weights(config))
    with torch.device("meta") if loads else nullcontext():
        model = AutoModelForCausalLM.from_config(architecture, trust_remote_code=False, dtype=torch.float32)
    return state_dicts.load_strictly(model, path) if loads else model


def _configuration(source: str, model: str) -> Any:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    folder = user_path(source) if user_path(source).is_dir() else hub.snapshot(source)
    if not (folder / "config.json").is_file():
        raise UsageError(f"{model} has no config.json, so it is no model of transformers.")
    kind = json.loads((folder / "config.json").read_bytes()).get("model_type")
    own = "Build it in a file of your own, and give --model FILE.py:build."
    if kind not in CONFIG_MAPPING:
        raise UsageError(f"The installed transformers does not know the type of {model} ({kind}). {own}")
    if CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"{model} is a {kind} model, and hf: is for causal language models. {own}")
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def mask_padding(model: nn.Module) -> None:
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
