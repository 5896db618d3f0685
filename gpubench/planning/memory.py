"""Work out the memory that a model needs, and refuse one that surely cannot fit before it is built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpubench.analysis.estimate.memory import state_bytes, value_bytes
from gpubench.config import RunConfig, as_flags
from gpubench.errors import UsageError
from gpubench.models import ModelSource
from gpubench.models.decoder import Decoder
from gpubench.result import Devices
from gpubench.system.machine import usable_memory_bytes

TOO_LARGE = "model-too-large"  # the cause of a refusal for lack of memory, which brings its own advice
FILLED_SHARE = 0.85  # of a card's memory. The rest is for the framework, workspaces and fragmentation
_LOGIT_BYTES = 6  # half-precision logits, their gradient, and a chunk in float32
_SUGGESTED_RANK = 8


@dataclass(frozen=True)
class ModelSize:
    """A model's counts before LoRA. Only a Llama's shape is known, so other models' activations count as none."""

    trained: int
    frozen: int = 0
    decoder: Decoder | None = None
    vocabulary: int = 0

    @classmethod
    def of_family(cls, model: ModelSource) -> "ModelSize | None":
        if not (model.family and model.family.decoder and model.family.language):
            return None
        decoder, vocabulary = model.family.decoder, model.family.language.vocabulary
        return cls(decoder.parameters(vocabulary), 0, decoder, vocabulary)

    def state_bytes(self, config: RunConfig, replicas: int) -> float:
        """Return one replica's weights, gradients and optimizer state."""
        if not config.lora:
            return state_bytes(self.trained, self.frozen, config, replicas)
        adapters = self.decoder.adapter_parameters(config.lora) if self.decoder else 0
        return state_bytes(adapters, self.trained + self.frozen, config, replicas)

    def example_bytes(self, config: RunConfig) -> float:
        """Return what an eager training pass keeps for one example."""
        if self.decoder is None or config.mode == "eval":
            return 0
        kept = value_bytes(config) * self.decoder.kept_values(recompute=config.recompute)
        return (config.sequence_length or 0) * (kept + _LOGIT_BYTES * self.vocabulary)

    def examples_that_fit(self, config: RunConfig, replicas: int, memory_bytes: float) -> float:
        """Return the batch that surely fits in this memory, even in eager mode. Under 1, none surely does."""
        # Autocast's half-precision copies of the weights are kept for the backward pass, unless they are gathered anew.
        copies = 0 if config.shard or config.lora or config.precision == "fp32" else 2 * self.trained
        room = FILLED_SHARE * memory_bytes - self.state_bytes(config, replicas) - copies
        return room / max(self.example_bytes(config), 1)


def replicas_on_this_host(config: RunConfig, devices: Devices) -> int:
    return devices.replicas // devices.workers * config.local_workers


def check_fits(
    size: ModelSize, config: RunConfig, devices: Devices, card_bytes: int | None, *, adaptable: bool
) -> None:
    """Refuse a model whose state alone cannot fit. It is `adaptable` if it can take --shard, --recompute and --lora."""
    room, where = room_of(config, devices, card_bytes)
    if room and (needed := size.state_bytes(config, devices.replicas)) > room:
        capacity = partial(size.examples_that_fit, memory_bytes=room)
        fixes = fitting_flags(config, devices.replicas, capacity, adaptable=adaptable, on_gpus=devices.kind == "gpu")
        raise out_of_memory(config, needed, room, where, fixes)


def room_of(config: RunConfig, devices: Devices, card_bytes: int | None) -> tuple[float | None, str]:
    """Return the bytes that one replica can use, if that is known, and where they are."""
    if devices.kind == "gpu":
        return card_bytes, "each GPU"
    on_this_host = replicas_on_this_host(config, devices)
    return usable_memory_bytes() / on_this_host, "the host" if on_this_host == 1 else "the host for each replica"


def out_of_memory(config: RunConfig, needed: float, room: float, where: str, fixes: list[str]) -> UsageError:
    sizes = f"{needed / 1e9:,.1f} GB of memory on {where}, which has {room / 1e9:,.1f} GB"
    advice = f"It may fit with {', or with '.join(fixes)}." if fixes else "Use a smaller model, or more memory."
    return UsageError(f"{config.model} needs {sizes}. {advice}", kind="out-of-memory", cause=TOO_LARGE)


def fitting_flags(
    config: RunConfig, replicas: int, capacity: Callable[[RunConfig, int], float], *, adaptable: bool, on_gpus: bool
) -> list[str]:
    """Return flags with which it would fit: a smaller batch, recomputation or adapters, and the fewest sharded cards.

    `capacity` gives the largest batch that fits with some settings on so many replicas, by a formula or from a trace.
    """

    def fitting(changes: dict[str, Any], count: int = replicas) -> str | None:
        """Return these changes as flags, with the largest halving of the batch that fits, if any does."""
        most = capacity(replace(config, **changes, batch_size=1) if changes else config, count)
        batch = config.batch_size
        while batch and batch > most:
            batch //= 2
        smaller = {"batch_size": batch} if batch < config.batch_size else {}
        return as_flags(changes | smaller) if batch else None

    fixes = [fitting({})]
    trains = config.mode != "eval"
    recompute = {"recompute": True} if trains and not config.recompute else {}
    if adaptable and recompute:
        fixes.append(fitting(recompute))
    if adaptable and trains and not config.lora:
        fixes.append(fitting({"lora": _SUGGESTED_RANK} | recompute))
    if adaptable and on_gpus:  # replicas on one CPU share its memory, so sharding gains nothing
        precision = {"precision": "fp32"} if config.precision == "fp16" else {}  # sharding refuses fp16
        counts = [replicas * 2**doublings for doublings in range(8) if replicas * 2**doublings > 1]
        sharded = (fitting({"gpus": str(count), "shard": True} | precision | recompute, count) for count in counts)
        fixes.append(next(filter(None, sharded), None))
    return list(filter(None, fixes))
