"""Say what a card's results and its driver's readings point to, and what to do about each."""

from collections.abc import Iterator, Sequence

from gpubench.analysis.hardware.burn_in import EMERGENCIES, HEAT
from gpubench.analysis.hardware.cards import GIB, card_of, find_card
from gpubench.analysis.hardware.healthy import FULL_WIDTH, built_link, is_implausible, narrowest_link
from gpubench.analysis.hardware.links import MESH_NVLINKS
from gpubench.hardware_report import COPIES, BurnInDevice, Cause, DeviceReport, Verdict
from gpubench.makers import maker_of

_RETURN = "Send this report and the output of {0.bug_report} to the vendor."
_RESET = "Reset the card ({0.reset}) or reboot, then run `gpubench hardware --burn-in 10m`."
# Those that Azure's health checks look for, and those of uncorrected memory errors.
_XIDS: dict[int, Verdict] = {
    **dict.fromkeys((48, 56, 57, 58, 62, 63, 64, 65, 68, 69, 73, 79, 80, 81, 94, 95, 119, 120, 140), "faulty"),
    **dict.fromkeys((74, 92), "slow"),  # an NVLink's errors, and many corrected memory errors
}
_PROGRAMS_XIDS = (13, 31, 43, 45, 109)  # a program can cause these
_LOWERED_POWER = 0.98  # of the default limit


def causes_of(
    device: DeviceReport, burn_in: BurnInDevice | None, devices: Sequence[DeviceReport]
) -> Iterator[tuple[Verdict, Cause]]:
    """Yield the causes for a device whose figures are judged, each with the best verdict that it leaves.

    Most only explain a figure, so a card within its range can have some too. `devices` are those of its host.
    """
    yield from _alarms(device, burn_in, devices)
    reasons = {*device.state.throttle_reasons, *(burn_in.last_throttle_reasons if burn_in else ())}
    inside = [*_sharing(device), *_throttling(device, reasons)]
    slow = {figure.test for figure in device.tests if figure.verdict == "slow"}
    if not inside and (slow - set(COPIES) or (burn_in and burn_in.verdict == "slow")):
        inside.append(_unexplained(device, reasons, "memory" in slow))
    yield from (("slow" if reasons & EMERGENCIES else "ok", cause) for cause in inside)
    if any(is_implausible(figure, figure.rated) for figure in device.tests):
        seen = "It measured far above its rating, so the timing is wrong or the card is not the one named."
        yield "unknown", Cause("above-rating", seen, "Test again with another engine or version of it.")
    link = list(_link_faults(device)) or _slow_copies(device)
    yield from (("ok", cause) for cause in (*link, *_as_built(device)))


def _alarms(
    device: DeviceReport, burn_in: BurnInDevice | None, devices: Sequence[DeviceReport]
) -> Iterator[tuple[Verdict, Cause]]:
    """Yield wrong results, and all that the driver calls broken: `faulty` where results are at risk."""
    maker, state = maker_of(device.uuid), device.state
    send, reset = _RETURN.format(maker), _RESET.format(maker)
    wrong = sum(figure.wrong for figure in device.tests) + (burn_in.wrong_results if burn_in else 0)
    if wrong:
        fix = f"Do not train on it. Undo any overclock and test again. {send if device.uuid else ''}".strip()
        yield "faulty", Cause("wrong-results", f"It computed {wrong:,} wrong result{'s' if wrong > 1 else ''}.", fix)
    if errors := state.new_memory_errors:
        yield "faulty", Cause("memory-errors", f"Uncorrected memory errors during the test: {errors:,}.", send)
    elif state.remapping_failed:
        yield "faulty", Cause("memory-errors", "It could not replace a bad row of its memory.", send)
    elif state.earlier_memory_errors:
        seen = f"Uncorrected memory errors before the test, since the driver loaded: {state.earlier_memory_errors:,}."
        yield "faulty", Cause("earlier-memory-errors", seen, reset)
    if state.remapping_pending:
        yield "faulty", Cause("remapping-pending", "A bad part of its memory is in use: remapping is pending.", reset)
    for xid in state.xids:
        fix = f"Look for its line in `dmesg`. {'A program can cause this one.' if xid in _PROGRAMS_XIDS else send}"
        yield _XIDS.get(xid, "ok"), Cause("xid", f"The driver reported Xid {xid} during the test.", fix)
    if dead := _dead_nvlinks(device, devices):
        seen = f"{maker.link} is down on {dead} of its links."
        yield "slow", Cause("dead-nvlink", seen, f"Look at {maker.links}, and reboot. {send}")


def _dead_nvlinks(device: DeviceReport, devices: Sequence[DeviceReport]) -> int:
    """Count the links that should be up. One without its bridge is down too, but then so is a third of them or more."""
    up, down, card = device.state.nvlinks_up or 0, device.state.nvlinks_down or 0, card_of(device)
    if up + down > MESH_NVLINKS and up > 2 * down:
        return down
    if down and card and card.nvlink_to_all:
        most = max(other.state.nvlinks_up or 0 for other in devices if card_of(other) == card)
        return max(most - up, device.state.nvlinks_lost or 0)
    return device.state.nvlinks_lost or 0


def _sharing(device: DeviceReport) -> Iterator[Cause]:
    if device.is_mig:
        fix = "For the whole card, turn MIG off, or ask the provider for one."
        yield Cause("mig", "It is a MIG slice: a part of a card, which no rated figure describes.", fix)
    if signs := device.state.other_use:
        fix = f"Stop it ({maker_of(device.uuid).processes} lists processes) and test again to have the card judged."
        yield Cause("other-process", f"Another process was using it: {signs}.", fix)


def _throttling(device: DeviceReport, reasons: set[str]) -> Iterator[Cause]:
    limit, default = device.state.power_limit_watts, device.state.default_power_limit_watts
    if limit and default and limit < _LOWERED_POWER * default:
        command = maker_of(device.uuid).set_power.format(card=device.bus_id or device.uuid, watts=default)
        fix = f"If the power supply allows it, run {command}."
        yield Cause("power-limit", f"Its power limit is {limit:g} W; the default is {default:g} W.", fix)
    # Heat sets the general slowdown bit too.
    if "power-brake" in reasons or ("hardware-slowdown" in reasons and not reasons & HEAT):
        yield Cause("power-brake", "The hardware cut its clocks.", "Check its power cables and the power supply.")
    if reasons & HEAT:
        peak = device.state.peak_temperature_celsius
        seen = "Heat cut its clocks" + (f"; it reached {peak:.0f} °C." if peak else ".")
        yield Cause("heat", seen, "Check its fans, the airflow and the room's temperature.")


def _unexplained(device: DeviceReport, reasons: set[str], memory_is_slow: bool) -> Cause:
    maker = maker_of(device.uuid)
    if "application-clocks" in reasons:
        fix = "Release them with `sudo nvidia-smi -rgc` and `sudo nvidia-smi -rac`."
        return Cause("clocks-set", "A setting holds its clocks down.", fix)
    fix = f"Test again on an idle host, with another version of {maker.platform}. {_RETURN.format(maker)}"
    card = card_of(device)
    if "power-cap" in reasons and card and card.kind in ("capped", "low-power") and not memory_is_slow:
        seen = "Its default power limit holds it back, and further than it does healthy cards of its kind."
        return Cause("power-cap", seen, f"A hot card gets less from each watt, so check its cooling. {fix}")
    return Cause("unexplained", "It is slow, and the driver shows nothing that healthy cards do not.", fix)


def _link_faults(device: DeviceReport) -> Iterator[Cause]:
    built, state = built_link(device), device.state
    if built and state.pcie_width and state.pcie_width < built.width:
        fix = "Reseat the card; check any riser, and bifurcation in the BIOS."
        yield Cause("narrow-link", f"Under load its PCIe link was x{state.pcie_width}, not x{built.width}.", fix)
    if built and state.pcie_generation and state.pcie_generation < built.generation:
        seen = f"Under load its link ran at PCIe {state.pcie_generation}, not {built.generation}."
        yield Cause("old-link", seen, "Check the slot's generation in the BIOS, and any riser.")


def _slow_copies(device: DeviceReport) -> Iterator[Cause]:
    copies = [figure for figure in device.tests if figure.test in COPIES and figure.pinned is not False]
    if any(figure.verdict == "slow" for figure in copies):
        fix = "Stop other work on the host, and see in `lspci -t` whether the card shares a PCIe switch."
        yield Cause("slow-copies", "Its copies are slow, and the driver shows no fault in its link.", fix)
    elif not device.state.other_use and any(figure.value < (figure.expected_low or 0) for figure in copies):
        seen = "Its copies are slower than its own link. The links above it are hidden, and may be built narrower."
        yield Cause("hidden-uplink", seen, "Ask the provider what rate to expect of copies from the host.")


def _as_built(device: DeviceReport) -> Iterator[Cause]:
    """Yield where the machine was built with less than the card could use. None of it is a fault."""
    card, built, narrowest = card_of(device), built_link(device), narrowest_link(device)
    fix = "If the host was sold with more, check the slot and the BIOS."
    if card and built and built.width < FULL_WIDTH:
        yield Cause("narrow-slot", f"Its slot has {built.width} PCIe lanes, by which its copies are judged.", fix)
    if card and built and built.generation < (card.pcie_gen or 0):
        seen = f"The card has PCIe {card.pcie_gen} and the host offers {built.generation}"
        yield Cause("older-host", f"{seen}, by which its copies are judged.", fix)
    if narrowest and narrowest != built:
        seen = f"Its switch reaches the CPU by PCIe {narrowest.generation} x{narrowest.width}"
        yield Cause("narrow-uplink", f"{seen}, by which its copies are judged.", fix)
    if not (card or device.is_mig) and device.memory_bytes and (named := find_card(device.name)):
        seen = f"It has {device.memory_bytes / GIB:.0f} GiB, and the rated card of its name has {named.memory_gb:g}."
        yield Cause("other-memory", seen, "It may be another variant, or a share of a card: check what was sold.")
