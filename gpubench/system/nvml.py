"""Find and read NVIDIA's cards, through NVML."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from gpubench.hardware_report import CardState
from gpubench.machine_info import Gpu
from gpubench.makers import NVIDIA
from gpubench.result import Notice
from gpubench.system.driver import Card, DriverFault, Inventory, inventory_of, optional

# Exists only if this system or container has been given a GPU. /proc/driver/nvidia also exists in those without.
CONTROL_DEVICE = Path("/dev/nvidiactl")
REINSTALL_DRIVER = "Reinstall the driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."
# NVML's clock event bits. Idle (0x1) is left out: it slows nothing.
THROTTLE_REASONS = {
    0x2: "application-clocks",
    0x4: "power-cap",
    0x8: "hardware-slowdown",
    0x10: "sync-boost",
    0x20: "software-thermal",
    0x40: "hardware-thermal",
    0x80: "power-brake",
    0x100: "display-clock",
}
_MOST_EVENTS = 1000  # at one reading: a failing card can send them without end
_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "board",
    pynvml.NVML_TOPOLOGY_SINGLE: "pcie-switch",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "pcie-switches",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "host-bridge",
    pynvml.NVML_TOPOLOGY_NODE: "socket",
    pynvml.NVML_TOPOLOGY_SYSTEM: "between-sockets",
}
_DRIVER_FIX = (
    "Reboot if it was just upgraded, or run `sudo modprobe nvidia`; after a kernel upgrade, reinstall it. Else look at "
    "`nvidia-smi`, `dmesg` and the permissions of /dev/nvidia*. Under a scheduler, ask for a GPU; restart a container."
)


@contextmanager
def session() -> Iterator[None]:
    """Keep the driver's library open. Sessions nest."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def list_cards() -> Inventory:
    """Return the inventory as far as the driver knows it. It never raises."""
    try:
        with session():
            return _listing()
    except pynvml.NVMLError as error:
        return Inventory(problem=_problem(error))


def _listing() -> Inventory:
    older_names: dict[str, str] = {}
    gpus, notices = [], []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            gpus += _devices(index, older_names)
        except (pynvml.NVMLError, ValueError) as error:
            # A scheduler denies access to other jobs' cards. That needs no warning.
            if getattr(error, "value", None) != pynvml.NVML_ERROR_NO_PERMISSION:
                notices.append(Notice("gpu-unreadable", f"The driver cannot read GPU {index}: {error}."))
    version = optional(pynvml.nvmlSystemGetDriverVersion)
    return replace(inventory_of(gpus, notices, version, NVIDIA), older_names=older_names)


def _devices(index: int, older_names: dict[str, str]) -> list[Gpu]:
    """Return the card, or in MIG mode its instances, as only they can compute. Add theirs to `older_names`."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    if not optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0]):
        return [_gpu(handle, handle, index)]
    instances = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # an empty slot, or another job's instance
            part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            instances.append(_gpu(part, handle, index))
            ids = f"{pynvml.nvmlDeviceGetGpuInstanceId(part)}/{pynvml.nvmlDeviceGetComputeInstanceId(part)}"
            older_names[f"MIG-{pynvml.nvmlDeviceGetUUID(handle)}/{ids}"] = instances[-1].uuid
    if not instances:
        raise ValueError("it is in MIG mode and has no instance")
    return instances


def _gpu(handle: Any, card: Any, index: int) -> Gpu:
    """Describe the device `handle`, which is `card` itself or one of its MIG instances."""
    capability = optional(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(card))
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=optional(lambda: pynvml.nvmlDeviceGetName(handle)) or "NVIDIA GPU",
        index=index,
        bus_id=optional(lambda: pynvml.nvmlDeviceGetPciInfo(card).busId),
        memory_bytes=optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total),
        compute_capability=f"{capability[0]}.{capability[1]}" if capability else None,
        power_limit_watts=optional(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000),
        # The current PCIe generation drops while a card idles, so record the maximum.
        pcie_generation=optional(lambda: pynvml.nvmlDeviceGetMaxPcieLinkGeneration(card)),
        pcie_width=optional(lambda: pynvml.nvmlDeviceGetCurrPcieLinkWidth(card)),
    )


def _problem(error: Any) -> DriverFault:
    lacks_library = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    if lacks_library and not CONTROL_DEVICE.exists():
        fix = "To use a GPU, install the driver; start a container with `docker run --gpus all`."
        return DriverFault("No NVIDIA driver is installed.", fix, "no-driver")
    fix = REINSTALL_DRIVER if lacks_library else _DRIVER_FIX
    return DriverFault(f"The NVIDIA driver is installed, but does not work ({error}).", fix)


class NvidiaCard(Card):
    """A card or a MIG instance, found by UUID because NVML and CUDA number cards differently."""

    def __init__(self, uuid: str) -> None:
        # For a MIG instance, `_handle` is its own, and `_card` its parent's or None.
        self._handle = self._card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        if uuid.startswith("MIG-"):
            self._card = optional(lambda: pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._handle))
        self._xids: set[int] = set()
        self._events: Any = None

    def meters(self) -> dict[str, Callable[[], Any]]:
        card = self._card or self._handle
        return {
            "utilization_percent": lambda: int(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu),
            "memory_bytes": self._memory_bytes,
            "power_watts": lambda: pynvml.nvmlDeviceGetPowerUsage(self._whole_card()) / 1000,
            "energy_joules": lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(self._whole_card()) / 1000,
            "temperature_celsius": lambda: _call_either(
                ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"), card, pynvml.NVML_TEMPERATURE_GPU
            ),
            "sm_clock_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_MEM),
            "throttle_reasons": lambda: _throttle_reasons(card),
        }

    def free_and_total_bytes(self) -> tuple[int, int]:
        memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        return memory.free, memory.total

    def process_ids(self) -> list[int]:
        return [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)]

    def pcie_link(self) -> tuple[int | None, int | None]:
        return self._ask("nvmlDeviceGetCurrPcieLinkGeneration"), self._ask("nvmlDeviceGetCurrPcieLinkWidth")

    def watch_events(self, session: ExitStack) -> None:
        self._events = optional(pynvml.nvmlEventSetCreate) if self._card else None
        if self._events:
            critical = pynvml.nvmlEventTypeXidCriticalError
            optional(lambda: pynvml.nvmlDeviceRegisterEvents(self._card, critical, self._events))
            session.callback(optional, lambda: pynvml.nvmlEventSetFree(self._events))

    def condition(self) -> CardState:
        limit = self._ask("nvmlDeviceGetEnforcedPowerLimit")
        default = self._ask("nvmlDeviceGetPowerManagementDefaultLimit")
        # The answer is (corrected rows, uncorrected rows, pending, failed).
        rows = optional(lambda: pynvml.nvmlDeviceGetRemappedRows(self._card)) if self._card else None
        pending = rows[2] if rows else self._ask("nvmlDeviceGetRetiredPagesPendingStatus")  # older cards retire pages
        return CardState(
            max_pcie_generation=self._ask("nvmlDeviceGetMaxPcieLinkGeneration"),
            max_pcie_width=self._ask("nvmlDeviceGetMaxPcieLinkWidth") or None,
            power_limit_watts=limit and limit / 1000,
            default_power_limit_watts=default and default / 1000,
            remapping_failed=bool(rows[3]) if rows else None,
            remapping_pending=None if pending is None else bool(pending),
            xids=self._xids_so_far(),
        )

    def path_to(self, other: "NvidiaCard") -> str | None:
        if not (self._card and other._card):
            return None
        nvlink = self._ask("nvmlDeviceGetP2PStatus", other._card, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if nvlink == pynvml.NVML_P2P_STATUS_OK:
            return "nvlink"
        return _PATHS.get(self._ask("nvmlDeviceGetTopologyCommonAncestor", other._card))

    def links(self) -> dict[int, bool]:
        states = {link: self._ask("nvmlDeviceGetNvLinkState", link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS)}
        return {link: bool(state) for link, state in states.items() if state is not None}

    def _xids_so_far(self) -> list[int]:
        for _ in range(_MOST_EVENTS if self._events else 0):
            if (event := optional(lambda: pynvml.nvmlEventSetWait_v2(self._events, 0))) is None:
                break
            self._xids.add(int(event.eventData))
        return sorted(self._xids)

    def memory_errors(self) -> int | None:
        kind, counter = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        return self._ask("nvmlDeviceGetTotalEccErrors", kind, counter)

    def _ask(self, function: str, *arguments: object) -> int | None:
        return optional(lambda: int(getattr(pynvml, function)(self._card, *arguments))) if self._card else None

    def _memory_bytes(self) -> int:
        # Prefer the v2 call: v1 counts the driver's reserved memory as used.
        info = optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(self._handle, version=pynvml.nvmlMemory_v2))
        return int((info or pynvml.nvmlDeviceGetMemoryInfo(self._handle)).used)

    def _whole_card(self) -> Any:
        if self._card is not self._handle:
            raise LookupError("a MIG instance shares its card's power with the others")
        return self._card


def _call_either(functions: tuple[str, str], *arguments: Any) -> int:
    """Call the first NVML function, or else the second: old drivers lack the first, and the second is deprecated."""
    value = optional(lambda: getattr(pynvml, functions[0])(*arguments))
    return int(getattr(pynvml, functions[1])(*arguments) if value is None else value)


def _throttle_reasons(card: Any) -> list[str]:
    functions = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
    mask = _call_either(functions, card)
    bits = (1 << shift for shift in range(1, mask.bit_length()))
    return [THROTTLE_REASONS.get(bit, hex(bit)) for bit in bits if mask & bit]
