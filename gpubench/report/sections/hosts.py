"""The parts of a hardware report around its devices: the hosts, their disks, and the all-reduces."""

from gpubench.hardware_report import FAILING, AllReduce, Disk, HardwareReport
from gpubench.report import style
from gpubench.report.style import Section

MOST_PAIRS = 12


def host_name(report: HardwareReport, place: int) -> str:
    return f"{report.hosts[place].machine.host} ({report.hosts[place].address})"


def pairs_of_hosts(report: HardwareReport) -> list[AllReduce]:
    return [exchange for exchange in report.all_reduce if len(exchange.hosts) == 2]


def hosts_section(report: HardwareReport) -> Section:
    rows = []
    for place, host in enumerate(report.hosts if len(report.hosts) > 1 else ()):
        devices = [at for at, device in enumerate(report.devices) if device.host == place]
        rates = [pair.bus_gb_per_second for pair in pairs_of_hosts(report) if place in pair.hosts]
        reads = host.disk.read_gb_per_second if host.disk else None
        row = {
            "#": str(place),
            "Host": host_name(report, place),
            "Devices": f"{devices[0]}-{devices[-1]}" if devices[1:] else "".join(map(str, devices)),
            "Best pair GB/s": style.number(max(rates, default=None)),
            "Line rate": style.number(host.line_gb_per_second),
            "Disk reads GB/s": style.number(reads) if report.disk else None,
            "Verdict": host.verdict,
        }
        rows.append(row)
    return style.table("Hosts", rows)


def all_reduce_section(report: HardwareReport, *, between_hosts: bool) -> Section:
    """Return those within each host, or else all hosts together and the slowest pairs of them."""
    shown = [each for each in report.all_reduce if len(each.hosts) == 1]
    if between_hosts:
        pairs = sorted(pairs_of_hosts(report), key=lambda pair: (pair.verdict not in FAILING, pair.bus_gb_per_second))
        shown = [*(each for each in report.all_reduce if len(each.hosts) > 2), *pairs]
    rows = [
        {
            "Hosts": _members(each.hosts) if len(report.hosts) > 1 else None,
            "Devices": None if between_hosts else _members(each.devices) + (f" ({each.path})" if each.path else ""),
            "Message": style.size(each.bytes),
            "Time": style.duration(each.seconds),
            "Bus GB/s": style.number(each.bus_gb_per_second),
            "Verdict": "" if each.verdict == "unknown" else each.verdict,
        }
        for each in shown
    ]
    if between_hosts:
        return style.shortened(style.table("All-reduce between hosts, slowest pairs first", rows), MOST_PAIRS)
    return style.table("All-reduce", rows)


def _members(places: list[int]) -> str:
    return f"all {len(places)}" if len(places) > 2 else " and ".join(map(str, places))


def disk_section(disk: Disk) -> Section:
    rows = [(name.capitalize(), unit, *map(style.number, rates)) for name, unit, *rates in disk.figures]
    notes = [f"{disk.path}, on {disk.file_system}." if disk.file_system else disk.path]
    if disk.needed_read_gb_per_second is None:
        notes.append("A disk is judged by what the cards need, and no need is known for these devices.")
    return Section(f"Disk: {disk.verdict}", rows, ("Test", "Unit", "Measured", "Training needs"), notes)
