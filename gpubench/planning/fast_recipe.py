"""The settings with which a built-in model shows what a GPU can do: half precision, compiled, and a large batch.

They follow from the model and the card by fixed rules, never by trial, so that two nights run the same experiment.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpubench import models
from gpubench.config import RunConfig
from gpubench.machine_info import Gpu
from gpubench.models.flops import product_weights
from gpubench.planning.compatibility import declared_task
from gpubench.planning.engine_choice import applies
from gpubench.planning.memory import FILLED_SHARE, ModelSize
from gpubench.planning.precision import has_tensor_cores
from gpubench.planning.tuning import has_compiler

WEIGHT_BYTES = 20  # a weight, its gradient, two optimizer states, and copies in half precision
MOST_EXAMPLES = 4096
MOST_TOKENS = 2**16
MOST_INPUT_VALUES = 256 * 224 * 224 * 3  # the batch at which ResNet-50's rates are published


def settings(config: RunConfig, gpus: Sequence[Gpu], typed: Mapping[str, Any], replicas: int) -> dict[str, Any]:
    """Return the recipe's settings, less those that a flag decides. XLA needs none: it is on for every GPU run."""
    recipe: dict[str, Any] = {}
    if not typed.keys() & {"precision", "tf32"}:
        recipe["precision"] = precision(config.model, gpus, shard=config.shard)
    memory = min(gpu.memory_bytes or 0 for gpu in gpus)
    if memory and not typed.keys() & {"batch_size", "global_batch_size"}:
        recipe["batch_size"] = batch_size(config, recipe.get("precision", config.precision), memory, replicas)
    if applies("compile", config.engine) and "compile" not in typed and _can_compile(gpus):
        recipe["compile"] = True
    return recipe


def precision(model: str, gpus: Sequence[Gpu], *, shard: bool = False) -> str:
    """Return bf16 for transformers and fp16 for convolutions, whose batch norm cuDNN has only in fp16."""
    preferred = ("fp16",) if models.find(model)[0].convolutional else ("bf16",) if shard else ("bf16", "fp16")
    return next((half for half in preferred if has_tensor_cores(half, gpus)), "fp32")


def batch_size(config: RunConfig, precision: str, memory_bytes: int, replicas: int = 1) -> int:
    """Return the largest power of two that surely fits on either engine, up to what keeps any card busy."""
    if size := ModelSize.of_family(models.parse(config.model)):
        fitting = size.examples_that_fit(replace(config, precision=precision), replicas, memory_bytes)
        return _power_of_two(min(fitting, MOST_TOKENS / (config.sequence_length or 1)))
    layers = models.layers_of(config.model, config.resnet_version, declared_task(config))
    value_bytes = 4 if precision == "fp32" else 2
    values = sum(math.prod(layer.shape) for layer in layers)
    # Unfused attention keeps its scores, their softmax and a gradient; the loss keeps two copies of float32 logits.
    values += sum(3 * layer.options["heads"] * layer.shape[0] ** 2 for layer in layers if layer.kind == "attention")
    example_bytes = value_bytes * values + 8 * math.prod(layers[-1].shape)
    room = FILLED_SHARE * memory_bytes - WEIGHT_BYTES * sum(map(product_weights, layers[1:]))
    most = min(room // example_bytes, MOST_INPUT_VALUES // math.prod(layers[0].shape), MOST_EXAMPLES)
    return _power_of_two(most)


def _power_of_two(most: float) -> int:
    return int(2 ** int(math.log2(max(most, 1))))


def _can_compile(gpus: Sequence[Gpu]) -> bool:
    """Tell whether Triton has what it needs: a card with tensor cores, and a C compiler with Python's headers."""
    return has_tensor_cores("fp16", gpus) and (has_compiler("CC", "gcc") or has_compiler("CC", "clang"))
