"""Give each figure, each device and the machine its verdict."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from gpubench.analysis.hardware.burn_in import judge_burn_in
from gpubench.analysis.hardware.cards import card_of
from gpubench.analysis.hardware.causes import causes_of
from gpubench.analysis.hardware.disk import judge_disk
from gpubench.analysis.hardware.healthy import Siblings, judge_figure
from gpubench.analysis.hardware.links import judge_links
from gpubench.hardware_report import FAILING, BurnInDevice, Cause, DeviceReport, HardwareReport, Verdict

_BEST_FIRST: tuple[Verdict, ...] = ("ok", "unknown", "slow", "faulty")
_BOARDS = (4, 8)  # how many cards a board has, if it joins them all


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_BEST_FIRST.index)


def judge(report: HardwareReport, siblings: Siblings | None = None) -> HardwareReport:
    """Return one host's report with its references, verdicts and causes. Tests that were cut short never give `ok`.

    Its cards are held against `siblings`, which by default are the host's own.
    """
    siblings = siblings or Siblings([report])
    all_reduce, blamed = judge_links(report.all_reduce, report.devices)
    burn_in = report.burn_in and judge_burn_in(report.burn_in, report.devices, siblings)
    devices = []
    for at, device in enumerate(report.devices):
        tests = [judge_figure(figure, device, siblings) for figure in device.tests]
        device = structs.replace(device, tests=tests)
        burnt = burn_in.devices[at] if burn_in else None
        found = [(verdict, cause) for place, verdict, cause in blamed if place == at]
        found += causes_of(device, burnt, report.devices)
        devices.append(_judge_device(device, burnt, found))
    missing = list(_missing_cards(report))
    verdicts = [device.verdict for device in devices]
    verdicts += ["unknown"] if missing else []
    verdicts += [one.verdict for one in all_reduce if one.verdict in FAILING]
    disk = report.disk and judge_disk(report.disk, devices)
    verdicts += [disk.verdict] if disk else []
    # A burn-in comes last and may be stopped at will.
    if report.status in ("failed", "running") or (report.status == "interrupted" and not burn_in):
        verdicts.append("unknown")
    causes = [cause for place, _, cause in blamed if place is None] + missing
    own = {"verdict": worst(verdicts), "causes": causes, "disk": disk}
    hosts = [structs.replace(host, **own) for host in report.hosts]
    return structs.replace(report, **own, hosts=hosts, devices=devices, all_reduce=all_reduce, burn_in=burn_in)


def _missing_cards(report: HardwareReport) -> Iterator[Cause]:
    """Name what a board lacks. It fails nothing, as a scheduler or a container hides cards in the same way."""
    card, listed = card_of(report.devices[0]), len(report.machine.gpus)
    if card and card.nvlink_to_all and _BOARDS[0] < len(report.devices) == listed < _BOARDS[1]:
        seen = f"The driver lists {listed} of {card.name}, whose board has {_BOARDS[1]}: {_BOARDS[1] - listed} missing."
        yield Cause("missing-card", seen, "Unless you were given only these, look for the rest in `lspci` and `dmesg`.")


def _judge_device(
    device: DeviceReport, burn_in: BurnInDevice | None, found: Sequence[tuple[Verdict, Cause]]
) -> DeviceReport:
    """A device is `ok` if nothing failed, and both its arithmetic and its memory met a reference."""
    passed = {figure.test for figure in device.tests if figure.verdict == "ok"}
    tested = [figure.verdict for figure in device.tests] + ([burn_in.verdict] if burn_in else [])
    verdicts = [*(verdict for verdict in tested if verdict in FAILING), *(verdict for verdict, _ in found)]
    verdicts.append("ok" if passed >= {"matmul", "memory"} else "unknown")
    return structs.replace(device, verdict=worst(verdicts), causes=[cause for _, cause in found])
