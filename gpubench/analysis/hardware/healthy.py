"""Judge one figure: against what its kind of card and its link reach when healthy, and against its siblings."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from gpubench.analysis.hardware.cards import card_of
from gpubench.hardware_report import COPIES, DeviceReport, Figure, HardwareReport, PcieLink, Verdict

# The least share of the rated figure that counts as healthy. Each lies below what such cards sustain, and above half
# of it. Most published figures are the best of several short runs, which a card under a power cap cannot keep up.
LOW = {
    "full": {"fp32": 0.62, "tf32": 0.55, "fp16": 0.62, "bf16": 0.62, "memory": 0.60},
    "capped": {"fp32": 0.35, "tf32": 0.40, "fp16": 0.40, "bf16": 0.40, "memory": 0.60},
    "low-power": {"fp32": 0.25, "tf32": 0.25, "fp16": 0.30, "bf16": 0.30, "memory": 0.60},
    "geforce": {"fp32": 0.62, "tf32": 0.78, "fp16": 0.78, "bf16": 0.78, "memory": 0.60},
    # AMD's cards reach less of their ratings. The best bf16 runs of Instincts are at 0.51 to 0.63, and AMD passes an
    # MI300X at 0.58 in fp32 and 0.69 to 0.79 in memory. ROCm's libraries may run tf32 as fp32, so it has the same
    # least rate. An RX 7900 XTX is published at 0.72 to 0.81, and in fp32 at 0.37 to 0.44.
    "instinct": {"fp32": 0.42, "tf32": 0.42 / 4, "fp16": 0.38, "bf16": 0.38, "memory": 0.55},
    "radeon": {"fp32": 0.28, "fp16": 0.55, "bf16": 0.55, "memory": 0.55},
}
COPY_LOW = 0.52  # a link of half the width, or a generation older, cannot reach this
# A card that boosts its clock can pass its rating, but not by this factor. Then the timing or the name is wrong.
MOST_OF_RATED = 1.5
# These generations count two fp32 units for each core in their rating, which a matrix product cannot keep busy.
_DOUBLED_FP32, DOUBLED_FP32_LOW = ("8.6", "8.9", "12.0"), 0.42

# Healthy siblings differ by up to a tenth under a power limit. Copies differ more, by the socket that they cross.
SIBLING_LOW, SIBLING_COPY_LOW = 0.85, 0.65

FULL_WIDTH = 16  # of every card in the table
OLDEST_HOST = 3  # a host that offers an older PCIe generation than this is set up wrongly
NARROWEST_UPLINK = PcieLink(OLDEST_HOST, 8)  # that is assumed where the way to the CPU is hidden


def reference(device: DeviceReport, figure: Figure) -> tuple[float | None, float]:
    """Return the rated figure, and the least share of it that is healthy."""
    if figure.test in COPIES:
        link = narrowest_link(device)
        return gb_per_second(link) if link else None, COPY_LOW
    if not (card := card_of(device)):
        return None, 0.0
    low = LOW[card.kind].get(figure.precision or figure.test, 0.0)
    if figure.precision == "fp32" and card.compute_capability in _DOUBLED_FP32:
        low = min(low, DOUBLED_FP32_LOW)
    return card.tflops(figure.precision) if figure.precision else card.memory_gbps, low


def gb_per_second(link: PcieLink) -> float:
    """Return what a link carries in one direction, before the packets' overhead."""
    per_lane = 0.25 * link.generation if link.generation < 3 else 2 ** (link.generation - 3) * 128 / 130
    return float(per_lane * link.width)


def built_link(device: DeviceReport) -> PcieLink | None:
    """Return the best link that the card and its slot share. None if that is unknown, or is not PCIe."""
    card, state = card_of(device), device.state
    newest = card.pcie_gen if card else state.max_pcie_width and state.max_pcie_generation
    if not newest or device.is_mig:
        return None
    offered = [state.max_pcie_generation or newest, *(slot.generation for slot in state.pcie_route[:1])]
    widths = [state.max_pcie_width or FULL_WIDTH, *(slot.width for slot in state.pcie_route[:1])]
    # These are sold for slots of either width, and a virtual machine does not show which it has.
    if card and card.kind == "low-power" and state.pcie_width == 8 and not state.pcie_route:
        widths.append(8)
    return PcieLink(min(newest, max(min(offered), OLDEST_HOST)), min(widths))


def narrowest_link(device: DeviceReport) -> PcieLink | None:
    """Return the link that limits the card's copies, as built: its own, or a switch's uplink. Neither is a fault."""
    own = built_link(device)
    uplinks = [PcieLink(max(link.generation, OLDEST_HOST), link.width) for link in device.state.pcie_route[1:]]
    return own and min([own, *uplinks], key=gb_per_second)


def share_of_siblings(value: float, values: Sequence[float], quantile: float = 0.75) -> float | None:
    """Return `value` over the typical one of `values`, which include it. None if it is alone.

    The typical one is at `quantile`, rounded up. The default is high, so that slow cards do not lower their own bar.
    """
    typical = sorted(values)[int(quantile * len(values))] if len(values) > 1 else 0
    return value / typical if typical > 0 else None


class Siblings:
    """The rates that cards are held against: those of the idle GPUs of a machine, or of all a cluster's hosts."""

    def __init__(self, reports: Sequence[HardwareReport]) -> None:
        # By a card's name and the test, and then by the card's memory.
        self._rates: dict[object, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for report in reports:
            for at, device in enumerate(report.devices):
                for figure in device.tests:
                    rated = reference(device, figure)[0]  # so a copy is held only against those that are wired alike
                    if not (figure.wrong or is_implausible(figure, rated)):
                        self._add(device, (figure.test, figure.precision, rated), figure.value)
                if report.burn_in:
                    self._add(device, "burn-in", report.burn_in.devices[at].last_tflops or 0.0)

    def _add(self, device: DeviceReport, test: object, rate: float) -> None:
        if device.uuid and not device.state.other_use:
            self._rates[device.name, test][device.memory_bytes or 0].append(rate)

    def share(self, device: DeviceReport, test: object, rate: float) -> float | None:
        """Return `rate` over the typical one of the device's model in this test. None if it has no siblings."""
        own, by_memory = device.memory_bytes or 0, self._rates[device.name, test]
        # Turning ECC on takes a sixteenth of some cards' memory.
        sizes = [size for size in by_memory if min(size, own) >= 0.9 * max(size, own)]
        return share_of_siblings(rate, [other for size in sizes for other in by_memory[size]])


def judge_figure(figure: Figure, device: DeviceReport, siblings: Siblings) -> Figure:
    """Return the figure with its references and its verdict."""
    rated, low = reference(device, figure)
    share = siblings.share(device, (figure.test, figure.precision, rated), figure.value)
    figure = structs.replace(figure, rated=rated, expected_low=rated and rated * low, of_siblings=share)
    return structs.replace(figure, verdict=_verdict(figure, device))


def is_implausible(figure: Figure, rated: float | None) -> bool:
    return figure.test not in COPIES and rated is not None and figure.value > MOST_OF_RATED * rated


def _verdict(figure: Figure, device: DeviceReport) -> Verdict:
    """Only a reference that is met gives `ok`: siblings can show that a card is slow, but they may all be."""
    if figure.wrong:
        return "faulty"
    if device.state.other_use or is_implausible(figure, figure.rated):
        return "unknown"
    least_share = SIBLING_COPY_LOW if figure.test in COPIES else SIBLING_LOW
    if figure.pinned is not False and figure.of_siblings is not None and figure.of_siblings < least_share:
        return "slow"
    if not (low := figure.expected_low):
        return "unknown"
    if figure.value >= low:
        return "ok"
    return "unknown" if figure.test in COPIES and _may_be_the_hosts_limit(figure, low, device) else "slow"


def _may_be_the_hosts_limit(copy: Figure, low: float, device: DeviceReport) -> bool:
    """Say whether a copy may fall short with nothing broken: for the host's memory if unpinned, or a hidden uplink."""
    generation, width = device.state.pcie_generation, device.state.pcie_width
    if generation and width and gb_per_second(PcieLink(generation, width)) < low:
        return False
    is_hidden = not device.state.pcie_route
    return copy.pinned is False or (is_hidden and copy.value >= COPY_LOW * gb_per_second(NARROWEST_UPLINK))
