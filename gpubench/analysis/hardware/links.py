"""Judge the all-reduces, and find the pair or card that drags the rest down."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from gpubench.analysis.hardware.cards import card_of
from gpubench.analysis.hardware.healthy import NARROWEST_UPLINK, gb_per_second, narrowest_link, share_of_siblings
from gpubench.hardware_report import AllReduce, Cause, DeviceReport, Verdict
from gpubench.makers import AMD, maker_of

Blame = tuple[int | None, Verdict, Cause]  # first the device's position, or None if no single card explains it

PAIR_LOW = 0.65  # of the other pairs that are joined in the same way
LARGE_BYTES = 64 * 2**20  # smaller messages measure latency
# The least bus bandwidth that shows NVLink in use, as a share of its rating, which sums both directions.
# A board without a switch divides a card's links among three others, so the share grows with each that takes part.
NVLINK_LOW = 0.07  # for each other card: above PCIe's best, and below two cards of a board of four
BOARD_LOW = 0.2  # for four cards or more; eight are published at 0.37 to 0.54
NVLINK_GB_PER_SECOND = 50  # the rating of one link, at least, since the V100
ANY_NVLINK_LOW = 16  # GB/s: what a single link of the first generation gives
MESH_NVLINKS = 6  # cards with up to this many are joined in meshes, of which a virtual machine may have a part
# AMD's boards have no switch: each of a card's seven links leads to one other card.
XGMI_LINKS, XGMI_LOW = 7, 0.5  # of one direction of the links in use; two and eight MI300X reach 0.74 and 0.70
PCIE_LOW = 0.05  # of the narrowest link: eight cards may share it, and pass their sums through the host's memory

_LINK_FIX = "Look at {0.links}; reseat the card, its riser or its bridge."
_SUM_FIX = "Try again with NCCL_P2P_DISABLE=1. If the sums are then right, turn off ACS or the IOMMU."
_PCIE_FIX = "Unset NCCL_P2P_DISABLE and NCCL_SHM_DISABLE, give /dev/shm room, and check ACS and the IOMMU."
_FABRIC_FIX = "Unset NCCL_P2P_DISABLE, check {0.fabric}, and look at {0.links}."


def judge_links(measured: Sequence[AllReduce], devices: Sequence[DeviceReport]) -> tuple[list[AllReduce], list[Blame]]:
    pairs, maker = [summed for summed in measured if len(summed.devices) == 2], maker_of(devices[0].uuid)
    judged = [structs.replace(summed, verdict=_verdict(summed, pairs, devices)) for summed in measured]
    slow = Cause("slow-link", "The all-reduce is too slow even for PCIe.", _PCIE_FIX)
    if all(_nvlink_low(summed, pairs, devices) for summed in judged if summed.verdict == "slow"):
        slow = Cause("no-nvlink", f"The all-reduce is too slow for {maker.link}.", _FABRIC_FIX.format(maker))
    wrong = Cause("wrong-sum", "The all-reduce gives wrong sums.", _SUM_FIX)
    return judged, [*_blame(judged, devices, "slow", slow), *_blame(judged, devices, "faulty", wrong)]


def _board_rating(devices: Sequence[DeviceReport]) -> float | None:
    """Return NVLink's rating, if these are cards of one kind whose board joins them all by it."""
    card, *others = {card_of(device) for device in devices}
    return card.nvlink_gbps if card and not others and card.nvlink_to_all else None


def _nvlink_low(summed: AllReduce, pairs: Sequence[AllReduce], devices: Sequence[DeviceReport]) -> float | None:
    """Return the least healthy bus bandwidth, if the table or the driver says that NVLink or xGMI joins these cards."""
    members = [devices[at] for at in summed.devices]
    share = min(NVLINK_LOW * (len(members) - 1), BOARD_LOW)
    if maker_of(members[0].uuid) is AMD:
        share = XGMI_LOW / 2 * (len(members) - 1) / XGMI_LINKS
    if rating := _board_rating(members):
        return rating * share
    paths = {pair.path for pair in pairs if set(pair.devices) <= set(summed.devices)}
    if paths == {"xgmi"}:
        return ANY_NVLINK_LOW
    if paths != {"nvlink"}:
        return None
    links = min(member.state.nvlinks_up or 0 for member in members)
    return max(ANY_NVLINK_LOW, links * NVLINK_GB_PER_SECOND * share if links > MESH_NVLINKS else 0)


def _pcie_low(summed: AllReduce, devices: Sequence[DeviceReport]) -> float:
    return PCIE_LOW * min(gb_per_second(narrowest_link(devices[at]) or NARROWEST_UPLINK) for at in summed.devices)


def _verdict(summed: AllReduce, pairs: Sequence[AllReduce], devices: Sequence[DeviceReport]) -> Verdict:
    def can_be_judged(one: AllReduce) -> bool:
        return all(devices[at].uuid and not devices[at].state.other_use for at in one.devices)

    def kind(pair: AllReduce) -> object:
        # Bridges, slots and sockets make healthy pairs differ tenfold, so only those that are built alike are compared.
        if _board_rating(devices):
            return None
        if pair.path == "xgmi":  # the pairs of an MI250 board have one, two or four links
            return pair.devices
        names = sorted(devices[at].name for at in pair.devices)
        return pair.path, names, _nvlink_low(pair, pairs, devices) is None and _pcie_low(pair, devices)

    if summed.wrong:
        return "faulty"
    if summed.bytes < LARGE_BYTES or not can_be_judged(summed):
        return "unknown"
    if summed.bus_gb_per_second < (_nvlink_low(summed, pairs, devices) or _pcie_low(summed, devices)):
        return "slow"
    if len(summed.devices) == len(devices):
        return "ok"
    alike = [pair.bus_gb_per_second for pair in pairs if kind(pair) == kind(summed) and can_be_judged(pair)]
    low = PAIR_LOW / 2 if _is_in_mesh(summed, pairs, devices) else PAIR_LOW
    return "slow" if (share_of_siblings(summed.bus_gb_per_second, alike) or 1) < low else "ok"


def _is_in_mesh(pair: AllReduce, pairs: Sequence[AllReduce], devices: Sequence[DeviceReport]) -> bool:
    """Say whether a card of the pair divides a few NVLinks among its neighbours. Each then gets one link or two."""
    linked = [at for other in pairs if other.path == "nvlink" for at in other.devices]
    few = [at for at in pair.devices if 0 < (devices[at].state.nvlinks_up or 0) <= MESH_NVLINKS]
    return pair.path == "nvlink" and any(linked.count(at) > 1 for at in few)


def _blame(judged: list[AllReduce], devices: Sequence[DeviceReport], verdict: Verdict, whole: Cause) -> Iterator[Blame]:
    """Explain the all-reduces with this verdict: by a card that is in two such pairs, by a pair, or by the `whole`."""
    count, link_fix = len(devices), _LINK_FIX.format(maker_of(devices[0].uuid))
    pairs = [summed for summed in judged if len(summed.devices) < count]
    bad = [pair for pair in pairs if pair.verdict == verdict]
    is_slow = verdict == "slow"
    telling = [pair for pair in pairs if not (is_slow and pair.verdict == "unknown")]
    code, what, fix = ("slow-link", "is slow", link_fix) if is_slow else ("wrong-sum", "gives wrong sums", _SUM_FIX)
    if len(bad) in (0, len(telling)):
        if any(summed.verdict == verdict for summed in judged):
            yield None, verdict, whole
        return
    cards = [at for at in range(count) if sum(at in pair.devices for pair in bad) > 1]
    # A sound card between two bad ones is in two bad pairs too.
    cards = [at for at in cards if not {(at - 1) % count, (at + 1) % count} <= set(cards)]
    for at in cards:
        yield at, verdict, Cause(code, f"The all-reduce {what} with both of its neighbours.", fix)
    for pair in bad:
        if not set(pair.devices) & set(cards):
            seen = "The all-reduce between devices {} and {} {}.".format(*pair.devices, what)
            yield None, verdict, Cause(code, seen, fix)
