"""The makers' figures for each card, read from cards.csv, where each row names its sources.

Tensor figures are dense, NVLink is both directions summed, and an empty cell means that no figure could be verified.
"""

import csv
import re
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

from gpubench.errors import UsageError
from gpubench.hardware_report import DeviceReport
from gpubench.makers import generation_accelerates

# A card reports a little less or more than the round figure that it is sold with.
MEMORY_TOLERANCE = 0.15
GIB = 2**30


class RatedCard(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # as the driver spells it
    # "capped": its power limit holds it well below its rated peak. "low-power": far below, as it has only its slot's.
    kind: Literal["full", "capped", "low-power", "geforce", "instinct", "radeon"]
    compute_capability: str  # or AMD's architecture
    memory_gb: float
    memory_gbps: float
    fp32_tflops: float
    tf32_tflops: float | None = None
    fp16_tflops: float | None = None
    bf16_tflops: float | None = None
    pcie_gen: int | None = None  # None where the link to the host is not PCIe
    nvlink_gbps: float | None = None  # or xGMI's
    nvlink_to_all: bool = False  # its board joins every pair of cards by NVLink, all alike
    source: str

    def tflops(self, precision: str) -> float | None:
        return getattr(self, f"{precision}_tflops")


@cache
def all_cards() -> dict[str, RatedCard]:
    """Return the table, by name without the maker's."""
    rows = csv.DictReader(files(__package__).joinpath("cards.csv").read_text(encoding="utf-8").splitlines())
    cards = [msgspec.convert({key: cell for key, cell in row.items() if cell}, RatedCard, strict=False) for row in rows]
    return {_without_maker(card.name): card for card in cards}


def find_card(name: str, memory_bytes: int | None = None) -> RatedCard | None:
    """Return the card of exactly this name, or None. A MIG slice has a name of its own, and so is never found.

    Some variants share a name and differ in memory (the RTX 3080 has 10 or 12 GB), so the memory must match if given.
    """
    card = all_cards().get(_without_maker(name))
    if card and memory_bytes and abs(memory_bytes / GIB / card.memory_gb - 1) > MEMORY_TOLERANCE:
        return None
    return card


def card_named(part: str) -> RatedCard:
    """Return the card that a user means: by its name, or by a part of it that only one has. Case does not matter."""
    cards, wanted = all_cards(), _without_maker(part).casefold().removeprefix("nvidia ")
    exact = [card for name, card in cards.items() if name.casefold() == wanted]
    found = exact or [card for card in cards.values() if wanted and wanted in card.name.casefold()]
    if len(found) != 1:
        problem = "could be" if found else "is not known. The cards are"
        raise UsageError(f"The card {part!r} {problem}: {', '.join(card.name for card in found or cards.values())}.")
    return found[0]


def card_of(device: DeviceReport) -> RatedCard | None:
    return find_card(device.name, device.memory_bytes) if device.uuid and not device.is_mig else None


def rated_flops(name: str, precision: str, memory_bytes: int | None = None, *, tf32: bool = False) -> float | None:
    """Return the card's rated FLOP/s; None for an unknown card or a MIG slice. `tf32` lets fp32 use it, if it can."""
    card = find_card(name, memory_bytes)
    if card and tf32 and precision == "fp32" and generation_accelerates(card.compute_capability, "tf32"):
        precision = "tf32"
    tflops = card.tflops(precision) if card else None
    return tflops * 1e12 if tflops else None


def _without_maker(name: str) -> str:
    """Older drivers leave "NVIDIA" out of some names, and put it before others.

    AMD's do the same, and may add the card's form (OAM), or that a virtual machine has it (VF).
    """
    return re.sub(r"^(NVIDIA|AMD) | (OAM|VF)$", "", name.strip())
