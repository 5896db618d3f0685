"""The interface to a maker's driver. `nvml` and `amd` each have `list_cards`, `session` and a subclass of `Card`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from gpubench.hardware_report import CardState
from gpubench.machine_info import Gpu
from gpubench.makers import NVIDIA, Maker
from gpubench.result import Notice

T = TypeVar("T")


@dataclass(frozen=True)
class DriverFault:
    """Why no GPU can be used. `code` is that of doctor's finding."""

    message: str
    fix: str
    code: Literal["driver-broken", "no-driver", "no-gpu", "gpu-unsupported"] = "driver-broken"


@dataclass(frozen=True)
class Inventory:
    """The machine's GPUs, those that CUDA or HIP can see, and any problem in listing them."""

    cards: list[Gpu] = field(default_factory=list)  # all that the driver shows; in MIG mode, the instances
    visible: list[Gpu] = field(default_factory=list)  # in CUDA's or HIP's order
    driver: str | None = None
    problem: DriverFault | None = None
    notices: list[Notice] = field(default_factory=list)
    mask: str | None = None  # the value of `variable`
    maker: Maker = NVIDIA
    variable: str = "CUDA_VISIBLE_DEVICES"  # the one that chose `visible`
    older_names: dict[str, str] = field(default_factory=dict)  # MIG instances' UUIDs, by MIG-GPU-uuid/gi/ci

    def has(self, code: str) -> bool:
        """Tell whether its problem is the one with this code."""
        return self.problem is not None and self.problem.code == code


class Card:
    """One GPU, in an open session of its driver. This base class is a card that the driver could not open.

    A missing reading is None where the type allows that, and raises otherwise.
    """

    def meters(self) -> dict[str, Callable[[], Any]]:
        """Return how to read each field of a `GpuSample`, in that field's unit."""
        return {}

    def free_and_total_bytes(self) -> tuple[int, int]:
        raise LookupError("the driver does not answer")

    def process_ids(self) -> list[int]:
        return []

    def pcie_link(self) -> tuple[int | None, int | None]:
        """Return the link's generation and width at this moment."""
        return None, None

    def links(self) -> dict[int, bool]:
        """Return whether each of its links to other cards, NVLink or xGMI, is up."""
        return {}

    def memory_errors(self) -> int | None:
        """Return the uncorrected errors since the driver loaded."""
        return None

    def watch_events(self, session: ExitStack) -> None:
        """Listen for the driver's error events, which `condition` reports, until `session` closes."""

    def condition(self) -> CardState:
        """Return the card's limits and faults."""
        return CardState()

    def path_to(self, other: Any) -> str | None:
        """Return what joins it to another card of its class, such as "nvlink", "xgmi" or "pcie-switch"."""
        return None


def optional(read: Callable[[], T]) -> T | None:
    """Return `read()`, or None if this card, driver or binding cannot answer. The bindings raise errors of any kind."""
    try:
        return read()
    except Exception:
        return None


def inventory_of(gpus: list[Gpu], notices: list[Notice], version: str | None, maker: Maker) -> Inventory:
    """Return the inventory of the cards that could be read. If every card is unreadable, the driver is broken."""
    if gpus:
        return Inventory(gpus, driver=version, notices=notices, maker=maker)
    if notices:
        problem = DriverFault(" ".join(notice.message for notice in notices), f"Look at {maker.status} and `dmesg`.")
    else:
        fix = "To use one, ask the scheduler or the container for it (--gres=gpu:1, --gpus all)."
        problem = DriverFault(f"The {maker.name} driver shows no GPU.", fix, "no-gpu")
    return Inventory(driver=version, problem=problem, maker=maker)
