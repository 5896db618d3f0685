"""What a card's way to the host was built to carry. That is its reference: a narrow slot or uplink is no fault."""

from gpubench.analysis.hardware.cards import card_of
from gpubench.hardware_report import DeviceReport, PcieLink

FULL_WIDTH = 16  # of every card in the table
OLDEST_HOST = 3  # a host that offers an older PCIe generation than this is set up wrongly
NARROWEST_UPLINK = PcieLink(OLDEST_HOST, 8)  # that is assumed where the way to the CPU is hidden
# Cards with up to this many NVLinks are joined in meshes, of which a virtual machine may have a part.
MESH_NVLINKS = 6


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
    """Return the link that limits the card's copies, as built: its own, or a switch's uplink."""
    own = built_link(device)
    uplinks = [PcieLink(max(link.generation, OLDEST_HOST), link.width) for link in device.state.pcie_route[1:]]
    return own and min([own, *uplinks], key=gb_per_second)
