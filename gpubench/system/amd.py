"""Find and read AMD's cards, through amdsmi."""

import hashlib
import importlib
import io
import platform
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpubench.hardware_report import CardState
from gpubench.machine_info import Gpu
from gpubench.makers import AMD, AMD_UUID
from gpubench.result import Notice
from gpubench.system.driver import Card, DriverFault, Inventory, inventory_of, optional

ACCESS_FIX = "Join the groups render and video; start a container with --device /dev/kfd --device /dev/dri."
_INSTALL_FIX = (
    "Install ROCm's amd-smi-lib, or set ROCM_PATH to it, and `pip install amdsmi`; "
    "if their versions differ, `pip install /opt/rocm/share/amd_smi`."
)
_NO_PERMISSION = 10  # of amdsmi's status codes
_XGMI = 2  # of its types of link
_PAGE_PENDING, _PAGE_UNRESERVABLE = 1, 2  # of its states of a bad page
_MIB = 2**20
_GENERATIONS: dict[int | None, int] = {2500: 1, 5000: 2, 8000: 3, 16000: 4, 32000: 5, 64000: 6}  # of PCIe, by MT/s
# The firmware counts its cycles, and those in which each limit held the clocks down. These counters are read directly,
# because amdsmi's summary of them, `get_violation_status`, sleeps for a tenth of a second for each card.
_THROTTLE_COUNTERS = {
    "ppt_residency_acc": "power-cap",
    "socket_thm_residency_acc": "software-thermal",
    "hbm_thm_residency_acc": "software-thermal",
    "vr_thm_residency_acc": "software-thermal",
    "prochot_residency_acc": "hardware-thermal",
}
_THROTTLED_SHARE = 0.1  # of the cycles between two readings; a healthy card touches its limits now and then
_sessions, _sessions_lock = 0, threading.Lock()


def _binding() -> Any:
    """Return amdsmi. Without its library the import raises KeyError, after printing what would spoil `--json`."""
    if loaded := sys.modules.get("amdsmi"):
        return loaded
    with redirect_stdout(io.StringIO()):
        return importlib.import_module("amdsmi")


def _ask(function: str, *arguments: Any) -> Any:
    """Call amdsmi. Its errors span two lines, so they are reworded."""
    amdsmi = _binding()
    try:
        return getattr(amdsmi, f"amdsmi_{function}")(*arguments)
    except amdsmi.AmdSmiLibraryException as error:
        raise OSError(error.err_code, error.err_info) from error


def _known(value: Any) -> Any:
    """Return the value of a reading, or raise if amdsmi marks it as missing."""
    if value in ("N/A", ""):
        raise LookupError("the card does not report it")
    return value


@contextmanager
def session() -> Iterator[None]:
    global _sessions  # older libraries do not count their users, and the first to leave would close it for all
    with _sessions_lock:
        if not _sessions:
            _ask("init")
        _sessions += 1
    try:
        yield
    finally:
        with _sessions_lock, suppress(OSError):
            _sessions -= 1
            if not _sessions:
                _ask("shut_down")


def list_cards() -> Inventory:
    """Return the inventory with every card visible, in HIP's order."""
    try:
        _binding()
    except Exception as error:  # it never counts as broken: a CPU with AMD's built-in graphics needs no ROCm
        problem = DriverFault(f"The package amdsmi will not load ({error}).", _INSTALL_FIX, "no-driver")
        return Inventory(problem=problem, maker=AMD)
    try:
        with session():
            found, notices = _listing()
            version = optional(lambda: _known(_ask("get_gpu_driver_info", found[0][1])["driver_version"]))
    except OSError as error:
        fix = f"Run `sudo modprobe amdgpu`, and look at {AMD.status} and `dmesg`. {ACCESS_FIX}"
        return Inventory(problem=DriverFault(f"The AMD driver does not work ({error.strerror}).", fix), maker=AMD)
    gpus = [gpu for gpu, _ in found]
    return replace(inventory_of(sorted(gpus, key=lambda gpu: gpu.index or 0), notices, version, AMD), visible=gpus)


def _listing() -> tuple[list[tuple[Gpu, Any]], list[Notice]]:
    """Return each card with its handle, in HIP's order, and a notice for each that cannot be read."""
    handles = _ask("get_processor_handles")
    numbering = [optional(partial(_ask, "get_gpu_enumeration_info", handle)) or {} for handle in handles]
    serials = [str(known.get("hip_uuid")).lower().replace("gpu-", "GPU-") for known in numbering]
    order = list(range(len(handles)))
    if all(isinstance(known.get("hip_id"), int) for known in numbering):
        order.sort(key=lambda index: numbering[index]["hip_id"])  # a container's cards keep the host's gaps
    found, notices, uses, modes = [], [], Counter(serials), _partition_modes(handles)
    for number, index in enumerate(order):
        serial = serials[index]
        is_own = AMD_UUID.fullmatch(serial) and uses[serial] == 1 and set(serial[4:]) not in ({"0"}, {"f"})
        try:
            found.append((_gpu(handles[index], index, serial if is_own else None, number, modes), handles[index]))
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) != _NO_PERMISSION:  # a scheduler denies access to other jobs' cards
                why = getattr(error, "strerror", error)
                notices.append(Notice("gpu-unreadable", f"The driver cannot read GPU {index}: {why}."))
    return found, notices


def _slot(handle: Any) -> str:
    """Return the PCI address that a card's partitions share."""
    return str(_ask("get_gpu_device_bdf", handle)).rpartition(".")[0]


def _partition_modes(handles: list[Any]) -> dict[str, str]:
    """Return the mode of each card that is split, such as "CPX", by slot. Only its first partition may know it."""
    modes = {}
    for handle in handles:
        with suppress(OSError):
            if (mode := _ask("get_gpu_compute_partition", handle)) in ("DPX", "TPX", "QPX", "CPX"):
                modes[_slot(handle)] = mode
    return modes


def _gpu(handle: Any, index: int, serial: str | None, number: int, modes: dict[str, str]) -> Gpu:
    """Describe a card. Partitions and some Radeons lack a serial number, so their UUID is made from their place."""
    chip, bus_id = _ask("get_gpu_asic_info", handle), _ask("get_gpu_device_bdf", handle)
    place = hashlib.sha256(f"{platform.node()} {bus_id}".encode()).hexdigest()[:16]
    name = optional(lambda: _known(chip["market_name"])) or "AMD GPU"
    architecture = chip.get("target_graphics_version", "")
    return Gpu(
        uuid=serial or f"GPU-{place}-{number}",
        name=f"{name} {modes.get(_slot(handle), '')}".strip(),  # so a partition never gets its card's rating
        index=index,
        bus_id=bus_id,
        memory_bytes=optional(lambda: _ask("get_gpu_vram_usage", handle)["vram_total"] * _MIB),
        architecture=architecture if len(architecture) in (6, 7) else None,  # an unknown one reads 0 or all ones
        power_limit_watts=_power_limit(handle, "power_cap"),
        pcie_generation=_GENERATIONS.get(_pcie(handle, "max_pcie_speed")),
        pcie_width=_pcie(handle, "pcie_width"),
    )


def _power_limit(handle: Any, key: str) -> float | None:
    return optional(lambda: _ask("get_power_cap_info", handle)[key] / 1e6) or None


def _pcie(handle: Any, key: str) -> int | None:
    part = "pcie_static" if key.startswith("max_") else "pcie_metric"
    return optional(lambda: int(_ask("get_pcie_info", handle)[part][key])) or None


class AmdCard(Card):
    """A card or a partition. The energy counter is left unread, as it is wrong on some cards."""

    def __init__(self, uuid: str) -> None:
        if not (found := [(gpu, handle) for gpu, handle in _listing()[0] if gpu.uuid == uuid]):
            raise LookupError("the driver no longer lists the card")
        gpu, self._handle = found[0]
        self._shares_power = "MI250" in gpu.name or gpu.name.endswith("PX")
        self._cycles: dict[str, Any] = {}
        optional(self._throttle_reasons)  # sets the counters that the first reading starts from

    def meters(self) -> dict[str, Callable[[], Any]]:
        return {
            "utilization_percent": lambda: _known(self._get("gpu_activity")["gfx_activity"]),
            "memory_bytes": lambda: self._get("gpu_vram_usage")["vram_used"] * _MIB,
            "power_watts": self._watts,
            "temperature_celsius": self._celsius,
            "sm_clock_mhz": lambda: _known(self._get("clock_info", _binding().AmdSmiClkType.GFX)["clk"]),
            "memory_clock_mhz": lambda: _known(self._get("clock_info", _binding().AmdSmiClkType.MEM)["clk"]),
            "throttle_reasons": self._throttle_reasons,
        }

    def free_and_total_bytes(self) -> tuple[int, int]:
        memory = self._get("gpu_vram_usage")
        return (memory["vram_total"] - memory["vram_used"]) * _MIB, memory["vram_total"] * _MIB

    def process_ids(self) -> list[int]:
        """A process that has opened ROCm is listed on every card, so only those with memory on this one count."""
        listed = self._get("gpu_process_list")
        return [process["pid"] for process in listed if process["memory_usage"]["vram_mem"]]

    def pcie_link(self) -> tuple[int | None, int | None]:
        return _GENERATIONS.get(_pcie(self._handle, "pcie_speed")), _pcie(self._handle, "pcie_width")

    def memory_errors(self) -> int | None:
        return optional(lambda: int(self._get("gpu_total_ecc_count")["uncorrectable_count"]))

    def condition(self) -> CardState:
        """The best PCIe link that card and slot share is left out: amdsmi knows only the card's end."""
        pages = optional(lambda: {page["status"] for page in self._get("gpu_bad_page_info")})
        return CardState(
            power_limit_watts=_power_limit(self._handle, "power_cap"),
            default_power_limit_watts=_power_limit(self._handle, "default_power_cap"),
            remapping_failed=None if pages is None else _PAGE_UNRESERVABLE in pages,
            remapping_pending=None if pages is None else _PAGE_PENDING in pages,
        )

    def path_to(self, other: "AmdCard") -> str | None:
        link = optional(lambda: _ask("topo_get_link_type", self._handle, other._handle))
        if not link:
            return None
        kind = "xgmi" if link["type"] == _XGMI else "pcie"
        return kind if link["hops"] <= 1 else f"{kind}-{link['hops']}-hops"

    def links(self) -> dict[int, bool]:
        """One that is disabled, as the card's link to itself is, is left out."""
        states = optional(lambda: self._get("gpu_xgmi_link_status")["status"]) or []
        return {link: state == "U" for link, state in enumerate(states) if state in ("U", "D")}

    def _get(self, what: str, *arguments: Any) -> Any:
        return _ask(f"get_{what}", self._handle, *arguments)

    def _watts(self) -> float:
        if self._shares_power:
            raise LookupError("it shares its card's power with another die or partition")
        power = self._get("power_info")
        watts = (power.get(key) for key in ("average_socket_power", "current_socket_power"))
        return float(_known(next((value for value in watts if isinstance(value, int) and 0 < value < 0xFFFF), "N/A")))

    def _celsius(self) -> int:
        amdsmi = _binding()
        sensor, metric = amdsmi.AmdSmiTemperatureType.JUNCTION, amdsmi.AmdSmiTemperatureMetric.CURRENT
        return int(self._get("temp_metric", sensor, metric))

    def _throttle_reasons(self) -> list[str]:
        """Return the limits that held the clocks down since the last call."""
        before, self._cycles = self._cycles, self._get("gpu_metrics_info")

        def added(counter: str) -> int:
            return int(_known(self._cycles[counter]) - _known(before.get(counter, "N/A")))

        least = max(1, _THROTTLED_SHARE * added("accumulation_counter"))
        counted = [key for key in _THROTTLE_COUNTERS if self._cycles[key] != "N/A"]
        return sorted({_THROTTLE_COUNTERS[key] for key in counted if added(key) >= least})
