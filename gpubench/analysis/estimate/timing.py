"""Turn a step's trace into time on a card."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from gpubench.analysis.estimate.memory import OPTIMIZER_SLOTS, value_bytes
from gpubench.analysis.estimate.trace import StepTrace
from gpubench.analysis.hardware.cards import RatedCard
from gpubench.analysis.hardware.healthy import reference
from gpubench.config import RunConfig
from gpubench.hardware_report import DeviceReport, Figure
from gpubench.makers import generation_accelerates

Bound = Literal["matmul", "memory", "host", "links"]

RANGE = 1.33  # the range reaches from the estimate divided by this to the estimate times this
_OVER_HEALTHY_MINIMUM = 1.15  # what a card sustains in matrix products, over the least that `hardware` accepts
_HALF_OVER_FP32 = 2.0  # the least that tensor cores gain
_KERNEL_SECONDS = 2e-6  # on the card, for a kernel that does next to nothing
_LAUNCHES_AROUND = 10  # the host's work around the passes, such as the input and the update, counted in launches
_SUSTAINED_BANDWIDTH = 0.88  # of the rated figure
_NVLINK_SHARE = 0.45  # an all-reduce's bus bandwidth, of NVLink's rating in both directions
_PCIE_GB_PER_SECOND = {3: 8.0, 4: 14.0, 5: 22.0}  # the same through the host
_CARDS_IN_A_HOST, _NETWORK_GB_PER_SECOND = 8, 360.0  # beyond one host: eight adapters of 400 Gbit/s


@dataclass(frozen=True)
class Constants:
    """What `python -m benchmarks.fit_estimate` fits to published rates. None is for one model or one card."""

    product_share: float = 0.99  # of the sustained matrix rate, in large products
    convolution_share: float = 1.0
    attention_share: float = 0.61
    overlapped_bytes: float = 0.54  # the share of those operations' own traffic that their arithmetic does not hide
    value_seconds: float = 5.4e-13  # what a kernel spends on each value that it moves, even from endlessly fast memory
    fused_bytes: float = 0.36  # the share of the other operations' traffic that is left after compiling
    transposes: float = 1.2  # further passes over a convolution's tensors, if tensor cores get them channels-first
    launch_seconds: float = 6.8e-5  # the host's time for an eager operation
    exposed_links: float = 0.51  # the share of communication that computing does not hide


FITTED = Constants()


@dataclass(frozen=True)
class Speeds:
    """A card's sustained figures. Those that `hardware` has measured on it outrank the table's."""

    card: RatedCard
    measured: Mapping[str, float] = field(default_factory=dict)  # TFLOP/s by precision, and GB/s under "memory"
    card_pace: float = 1.0  # how much faster than estimated a stored run has shown the cards to be
    host_pace: float = 1.0  # and the host

    def tflops(self, precision: str) -> float | None:
        figure = Figure(test="matmul", precision=precision, value=0, unit="TFLOP/s")
        rated, healthy_share = reference(DeviceReport(name=self.card.name, uuid="GPU"), figure)
        # Some makers publish no such rating for cards that do have the units.
        if not rated and precision != "fp32" and generation_accelerates(self.card.compute_capability, precision):
            half = self.card.fp16_tflops or self.card.bf16_tflops or _HALF_OVER_FP32 * self.card.fp32_tflops
            rated = half / 2 if precision == "tf32" else half
        return self.measured.get(precision) or (rated and rated * healthy_share * _OVER_HEALTHY_MINIMUM) or None

    def gb_per_second(self) -> float:
        return self.measured.get("memory") or self.card.memory_gbps * _SUSTAINED_BANDWIDTH

    def link_gb_per_second(self, cards: int) -> float:
        if not (self.card.nvlink_to_all and self.card.nvlink_gbps):
            return _PCIE_GB_PER_SECOND[min(self.card.pcie_gen or 5, 5)]
        bus = self.card.nvlink_gbps * _NVLINK_SHARE
        return bus if cards <= _CARDS_IN_A_HOST else min(bus, _NETWORK_GB_PER_SECOND)


def step_time(
    trace: StepTrace, config: RunConfig, speeds: Speeds, cards: int, constants: Constants = FITTED
) -> tuple[float, Bound]:
    """Return the seconds of one optimizer step, and what takes most of them.

    Arithmetic and traffic add up, since few operations overlap the two well. The host works beside the card.
    """
    batches = config.accumulate * config.batch_size / trace.examples
    plain = (config.tf32 and speeds.tflops("tf32")) or speeds.tflops("fp32") or 0.0
    dense = plain if config.precision == "fp32" else speeds.tflops(config.precision) or plain
    rates = {
        "product": dense * constants.product_share,
        "convolution": dense * constants.convolution_share,
        "attention": dense * constants.attention_share,
        "float32": plain,
    }
    arithmetic = batches * sum(flops / (rates[kind] * 1e12) for kind, flops in trace.flops.items())
    moved = batches * _moved_bytes(trace, config, dense != speeds.tflops("fp32"), constants)
    traffic = (moved + _update_bytes(trace, config, cards)) / 1e9 / speeds.gb_per_second()
    traffic += moved / value_bytes(config) * constants.value_seconds
    links = constants.exposed_links * _link_bytes(trace, config, cards) / 1e9 / speeds.link_gb_per_second(cards)
    launches = config.accumulate * trace.launches * (constants.fused_bytes if config.compile else 1)
    traffic += launches * _KERNEL_SECONDS
    is_one_graph = config.compile and cards == config.accumulate == 1 and not trace.largest_block
    host = (_LAUNCHES_AROUND + (0 if is_one_graph else launches)) * constants.launch_seconds
    device: dict[Bound, float] = {"matmul": arithmetic, "memory": traffic, "links": links}
    on_host, on_card = host / speeds.host_pace, sum(device.values()) / speeds.card_pace
    return (on_host, "host") if on_host > on_card else (on_card, max(device, key=device.__getitem__))


def paces(trace: StepTrace, config: RunConfig, speeds: Speeds, cards: int, seconds: float) -> tuple[float, float]:
    """Return the cards' and the host's pace, at which a step takes the seconds that were measured.

    A step that the host bounds says of the cards only that they kept up.
    """
    estimated, bound = step_time(trace, config, speeds, cards)
    on_card = step_time(trace, config, speeds, cards, replace(FITTED, launch_seconds=0))[0]
    return max(1, on_card / seconds) if bound == "host" else estimated / seconds, estimated / seconds


def _moved_bytes(trace: StepTrace, config: RunConfig, on_tensor_cores: bool, constants: Constants) -> float:
    moved = dict.fromkeys(("product", "convolution", "attention", "other"), 0.0) | trace.moved_bytes
    transposed = on_tensor_cores and config.data_format == "channels_first" and not config.compile
    return (
        constants.overlapped_bytes * (moved["product"] + moved["convolution"] + moved["attention"])
        + (constants.transposes * moved["convolution"] if transposed else 0)
        + (constants.fused_bytes if config.compile else 1) * moved["other"]
    )


def _update_bytes(trace: StepTrace, config: RunConfig, cards: int) -> float:
    """Return a fused update's traffic: it reads the gradient, and reads and writes the weight and each slot."""
    passes = 3 + 2 * OPTIMIZER_SLOTS[config.optimizer] + (3 if config.clip_norm else 0)
    return 4 * passes * trace.trained / (cards if config.shard else 1)


def _link_bytes(trace: StepTrace, config: RunConfig, cards: int) -> float:
    """Return what each card sends. Sharded, each batch gathers the weights twice and scatters its gradients."""
    if not config.shard:
        return 2 * 4 * trace.trained * (cards - 1) / cards
    gathered = 2 * value_bytes(config) * (trace.trained + trace.frozen)
    return config.accumulate * (gathered + 4 * trace.trained) * (cards - 1) / cards
