"""Join the reports of a cluster's hosts into one, and judge the hosts and the network between them."""

import itertools
from collections.abc import Iterator, Sequence
from statistics import median_high

from msgspec import structs

from gpubench.analysis.hardware.healthy import Siblings
from gpubench.analysis.hardware.pairing import Network
from gpubench.analysis.hardware.verdicts import judge, worst
from gpubench.hardware_report import COPIES, FAILING, AllReduce, BurnIn, Cause, HardwareReport, Host, Verdict
from gpubench.result import Failure, Notice

_INSIDE_SHARE = 0.5  # a ring through two hosts passes through each, so their own links limit it too
_NETWORK_FIX = "Check its cables, its adapters' speed and errors (`ibstat`, `ethtool`), and its ports on the switch."
_TWO_HOSTS = Notice("two-hosts", "With two hosts, either may be at fault for a slow link. A third would tell which.")


def network_of(addresses: Sequence[str], floors: Sequence[float], exchanges: Sequence[AllReduce]) -> Network:
    """A pair that sums wrongly counts as carrying nothing, so the host at fault is found as a slow one is."""
    pairs = [each for each in exchanges if len(each.hosts) == 2]
    rates = [((each.hosts[0], each.hosts[1]), 0.0 if each.wrong else each.bus_gb_per_second) for each in pairs]
    return Network([address.rpartition(":")[0] for address in addresses], floors, rates)


def joined(
    members: Sequence[HardwareReport], exchanges: Sequence[AllReduce], floors: Sequence[float]
) -> HardwareReport:
    """Return the first host's report with every host's devices. `exchanges` are between hosts, and not yet judged."""
    siblings = Siblings(members)
    reports = [judge(member, siblings) for member in members]
    starts = [0, *itertools.accumulate(len(report.devices) for report in reports)]
    addresses = [report.hosts[0].address for report in reports]
    network = network_of(addresses, reachable_floors(floors, reports), exchanges)
    slow = network.slow_hosts()
    used, judged = min(len(report.devices) for report in reports), []  # each host exchanged on so many devices
    for each in exchanges:
        devices = [starts[host] + at for host in each.hosts for at in range(used)]
        judged.append(structs.replace(each, devices=devices, verdict=_verdict(each, network, slow)))
    hosts = [_host(reports, place, network, place in slow) for place in range(len(reports))]
    causes = list(_unexplained(judged, {place: hosts[place].verdict for place in slow}))
    verdict = worst([*(host.verdict for host in hosts), *(each.verdict for each in judged if each.verdict in FAILING)])
    if verdict == "ok" and (causes := list(_doubts(judged, network))):
        verdict = "unknown"
    errors = {address: report.error for address, report in zip(addresses, reports, strict=True) if report.error}
    message = " ".join(f"On {address}: {error.message}" for address, error in errors.items())
    return structs.replace(
        reports[0],
        status=next((report.status for report in reports if report.status != "ok"), "ok"),
        error=next((Failure(error.kind, message) for error in errors.values()), None),
        verdict=verdict,
        causes=causes,
        warnings=[*_warnings(reports), *([_TWO_HOSTS] if len(reports) == 2 else [])],
        hosts=hosts,
        devices=[
            structs.replace(device, host=place) for place, report in enumerate(reports) for device in report.devices
        ],
        all_reduce=[*_within_hosts(reports, starts), *judged],
        burn_in=_burn_in(reports),
    )


def reachable_floors(floors: Sequence[float], reports: Sequence[HardwareReport]) -> list[float]:
    """Lower each host's floor to the share of its devices that exchange, and to what its own links carry."""
    used, lowered = min(len(report.devices) for report in reports), []
    for floor, report in zip(floors, reports, strict=True):
        count = len(report.devices)
        inside = [each.bus_gb_per_second for each in report.all_reduce if len(each.devices) == count]
        inside = inside or [figure.value for figure in report.devices[0].tests if figure.test in COPIES]
        lowered.append(min(floor * used / count, _INSIDE_SHARE * max(inside)) if inside else floor * used / count)
    return lowered


def _verdict(exchange: AllReduce, network: Network, slow: list[int]) -> Verdict:
    """`ok` takes a line rate that was met: hosts that are merely alike may all be slow."""
    if exchange.wrong:
        return "faulty"
    if len(exchange.hosts) != 2 or not network.is_remote(pair := (exchange.hosts[0], exchange.hosts[1])):
        return "unknown"
    floor, good = network.floor(pair), network.good_hosts()
    if set(pair) & set(slow) or (exchange.bus_gb_per_second < floor and not good >= set(pair)):
        return "slow"
    return "ok" if 0 < floor <= exchange.bus_gb_per_second else "unknown"


def _host(reports: Sequence[HardwareReport], place: int, network: Network, is_slow: bool) -> Host:
    report = reports[place]
    verdicts, causes = [report.verdict], list(report.causes)
    if is_slow and (best := network.best_rates()[place]):
        seen = f"Its all-reduce reaches {best:.3g} GB/s at best, where other hosts' reach {network.usual_rate():.3g}."
        verdicts.append("slow")
        causes.append(Cause("slow-network", seen, _NETWORK_FIX))
    elif is_slow:
        verdicts.append("faulty")
        causes.append(Cause("wrong-sum", "Its all-reduce gives wrong sums with healthy hosts.", _NETWORK_FIX))
    name = report.devices[0].name
    counts = [len(other.devices) for other in reports if other.devices[0].name == name]
    if len(report.devices) < (usual := median_high(counts)) and counts.count(usual) > 1:
        verdicts.append("faulty")
        seen = f"It has {len(report.devices)} devices, where other hosts have {usual}."
        fix = "Look for the card in `lspci` and in the kernel's log, and reseat it."
        causes = [*(cause for cause in causes if cause.code != "missing-card"), Cause("missing-card", seen, fix)]
    return structs.replace(report.hosts[0], verdict=worst(verdicts), causes=causes)


def _unexplained(judged: Sequence[AllReduce], blamed: dict[int, Verdict]) -> Iterator[Cause]:
    """Yield the causes of failed exchanges that the verdicts of the `blamed` hosts do not explain."""
    whose = "Either host may be at fault" if len(judged) == 1 else "No one host is at fault"
    verdicts = {each.verdict for each in judged if {each.verdict, "faulty"}.isdisjoint(map(blamed.get, each.hosts))}
    if "slow" in verdicts:
        seen = f"The all-reduce between hosts is far below their adapters' line rate. {whose}."
        yield Cause("slow-network", seen, "Check the switch, and with NCCL_DEBUG=INFO which network is used.")
    if "faulty" in verdicts:
        yield Cause("wrong-sum", f"The all-reduce between hosts gives wrong sums. {whose}.", "Try NCCL_IB_DISABLE=1.")


def _doubts(judged: Sequence[AllReduce], network: Network) -> Iterator[Cause]:
    """Yield why a network in which nothing failed is not `ok`."""
    pairs = [(each.hosts[0], each.hosts[1]) for each in judged if len(each.hosts) == 2 and each.verdict == "unknown"]
    floors = [network.floor(pair) for pair in pairs if network.is_remote(pair)]
    if any(floors):
        seen = "Some pairs of hosts are far below their line rate, though each host reaches it with another."
        yield Cause("slow-pairs", seen, "Check the links between the switches, and whether they were built narrower.")
    if not all(floors):
        seen = "Linux gives no line rate for some hosts' adapters, so the network may be slow for all."
        yield Cause("no-line-rate", seen, "Hold the pairs' rates against what the network was sold as.")


def _warnings(reports: Sequence[HardwareReport]) -> Iterator[Notice]:
    """Yield each warning once, with the hosts that have it unless all do."""
    for notice in dict.fromkeys(notice for report in reports for notice in report.warnings):
        having = [report.hosts[0].address for report in reports if notice in report.warnings]
        where = f"On {', '.join(having)}: " if len(having) < len(reports) else ""
        yield Notice(notice.code, where + notice.message)


def _within_hosts(reports: Sequence[HardwareReport], starts: list[int]) -> Iterator[AllReduce]:
    for place, report in enumerate(reports):
        for each in report.all_reduce:
            yield structs.replace(each, devices=[starts[place] + at for at in each.devices], hosts=[place])


def _burn_in(reports: Sequence[HardwareReport]) -> BurnIn | None:
    """Return all hosts' burn-ins as one, which has an entry for every device. So one that a host lacks is left out."""
    parts = [report.burn_in for report in reports if report.burn_in]
    if len(parts) < len(reports):
        return None
    shortest = min(parts, key=lambda part: part.seconds)
    return structs.replace(
        shortest,
        checked_results=sum(part.checked_results for part in parts),
        wrong_results=sum(part.wrong_results for part in parts),
        memory_share=min((part.memory_share for part in parts if part.memory_share), default=None),
        devices=[device for part in parts for device in part.devices],
    )
