"""What fails a card whatever its figures: wrong results, and all that its driver calls broken."""

from collections.abc import Iterator, Sequence

from gpubench.analysis.hardware.cards import card_of
from gpubench.hardware_report import BurnInDevice, CardState, Cause, DeviceReport, Verdict
from gpubench.makers import AMD, Maker, maker_of

RETURN = "Send this report and the output of {0.bug_report} to the vendor."
_RESET = "Reset the card ({0.reset}) or reboot, then run `gpubench hardware --burn-in 10m`."
# Those that Azure's health checks look for, and those of uncorrected memory errors.
_XIDS: dict[int, Verdict] = {
    **dict.fromkeys((48, 56, 57, 58, 62, 63, 64, 65, 68, 69, 73, 79, 80, 81, 94, 95, 119, 120, 140), "faulty"),
    **dict.fromkeys((74, 92), "slow"),  # an NVLink's errors, and many corrected memory errors
}
_PROGRAMS_XIDS = (13, 31, 43, 45, 109)  # a program can cause these
# Cards with up to this many NVLinks are joined in meshes, of which a virtual machine may have a part.
MESH_NVLINKS = 6


def alarms(
    device: DeviceReport, burn_in: BurnInDevice | None, devices: Sequence[DeviceReport]
) -> Iterator[tuple[Verdict, Cause]]:
    """Yield each with the best verdict that it leaves: `faulty` where results are at risk."""
    maker = maker_of(device.uuid)
    send = RETURN.format(maker)
    wrong = sum(figure.wrong for figure in device.tests) + (burn_in.wrong_results if burn_in else 0)
    if wrong:
        fix = f"Do not train on it. Undo any overclock and test again. {send if device.uuid else ''}".strip()
        yield "faulty", Cause("wrong-results", f"It computed {wrong:,} wrong result{'s' if wrong > 1 else ''}.", fix)
    yield from (("faulty", cause) for cause in _memory(device.state, maker))
    for xid in device.state.xids:
        fix = f"Look for its line in `dmesg`. {'A program can cause this one.' if xid in _PROGRAMS_XIDS else send}"
        yield _XIDS.get(xid, "ok"), Cause("xid", f"The driver reported Xid {xid} during the test.", fix)
    if dead := _dead_nvlinks(device, devices):
        seen = f"{dead} of its {'xGMI links' if maker is AMD else 'NVLinks'} {'are' if dead > 1 else 'is'} down."
        yield "slow", Cause("dead-nvlink", seen, f"Look at {maker.links}, and reboot. {send}")


def _memory(state: CardState, maker: Maker) -> Iterator[Cause]:
    send, reset = RETURN.format(maker), _RESET.format(maker)
    if state.new_memory_errors:
        yield Cause("memory-errors", f"Uncorrected memory errors during the test: {state.new_memory_errors:,}.", send)
    elif state.remapping_failed:
        yield Cause("memory-errors", "It could not replace a bad row of its memory.", send)
    elif state.earlier_memory_errors:
        seen = f"Uncorrected memory errors before the test, since the driver loaded: {state.earlier_memory_errors:,}."
        yield Cause("earlier-memory-errors", seen, reset)
    if state.remapping_pending:
        yield Cause("remapping-pending", "A bad part of its memory stays in use: its remapping is pending.", reset)


def _dead_nvlinks(device: DeviceReport, devices: Sequence[DeviceReport]) -> int:
    """Count the links that should be up. One without its bridge is down too, but then so is a third of them or more."""
    up, down, card = device.state.nvlinks_up or 0, device.state.nvlinks_down or 0, card_of(device)
    if up + down > MESH_NVLINKS and up > 2 * down:
        return down
    if down and card and card.nvlink_to_all:
        most = max(other.state.nvlinks_up or 0 for other in devices if card_of(other) == card)
        return max(most - up, device.state.nvlinks_lost or 0)
    return device.state.nvlinks_lost or 0
