"""Test a cluster: every host tests itself, pairs of hosts exchange, and the first host stores one report."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import structs

from gpubench.analysis.hardware.hosts import joined, reachable_floors
from gpubench.analysis.hardware.verdicts import worst
from gpubench.cluster import agreement
from gpubench.cluster.membership import Cluster
from gpubench.cluster.peers import Peers
from gpubench.errors import GpubenchError, StoppedBySignal, error_of
from gpubench.execution.hardware.work import Request, hardware_job
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.launch.signals import Caught
from gpubench.execution.launch.supervise import OnEvent, supervise
from gpubench.hardware_report import AllReduce, HardwareReport
from gpubench.protocol import AllReduceMeasured, AnyEvent, NetworkWork, Phase
from gpubench.result import Failure, Notice
from gpubench.system.adapters import line_rate_and_floor

# RDMA reaches its rate only from about 1 GiB on. Over TCP 4 MiB does, and is soon done on a slow link.
_GPU_MESSAGE_BYTES, _CPU_MESSAGE_BYTES = 2**30, 4 * 2**20
_TestHost = Callable[[HardwareReport, OnEvent], HardwareReport]  # fills in this host's blank report
_STOPPED = Failure("interrupted", "It was stopped by a signal.")
_UNTESTED = Notice("network-untested", "The network was not tested, because a host's own tests did not end.")


def join(cluster: Cluster, request: Request, blank: HardwareReport, show: OnEvent) -> Peers:
    """Meet the other hosts. All must `agree` on what to test, and each learns what the others `share`."""
    show(Phase(name="Waiting for the other hosts"))
    uuids = request.placement.devices.uuids
    cluster = agreement.located(cluster, request.engine, request.open_ports, request.peer_timeout)
    line_rate, floor = line_rate_and_floor(cluster.endpoint.interface, len(uuids))
    agree = {"command": "hardware", "devices": request.placement.devices.kind, "burn-in": request.burn_in_seconds}
    agree |= {"disk": bool(request.disk), "gpubench": blank.machine.versions["gpubench"]}
    share = {"uuids": uuids, "blank": blank, "line_rate": line_rate, "floor": floor}
    return agreement.meet(cluster, agree, share, request.peer_timeout)


def test_cluster(request: Request, peers: Peers, test_host: _TestHost, caught: Caught, show: OnEvent) -> HardwareReport:
    """Return the report, which is whole only on the first host. The others raise if the tests end early."""

    def on_event(event: AnyEvent) -> None:
        if lost := peers.failure():  # a burn-in may have hours to go
            raise error_of(lost.kind, lost.message)
        show(event)

    reports = dict(enumerate(map(_untested, peers.shared)))
    floors, index = [host["floor"] for host in peers.shared], peers.cluster.index
    exchanges: list[AllReduce] = []
    failure = None
    try:
        try:
            own = test_host(reports[index], on_event)
        except GpubenchError as error:
            own = structs.replace(reports[index], error=Failure.of(error))
        reports[index] = structs.replace(own, error=None) if peers.failure() else own
        with caught.abruptly():
            show(Phase(name="Waiting for the other hosts' tests"))
            peers.gather(own, lambda host, sent: reports.update({host: msgspec.convert(sent, HardwareReport)}))
            all_ended = all(report.status == "ok" for report in reports.values())
            reachable = peers.broadcast(reachable_floors(floors, list(reports.values())) if all_ended else None)
        if reachable:
            _exchange(request, peers, reachable, caught, show, exchanges)
    except GpubenchError as error:
        failure = Failure(error.kind, str(error))
    except KeyboardInterrupt:
        pass
    finally:
        peers.leave(_STOPPED if caught.received else failure)
    if caught.received and not request.placement.is_chief:
        raise StoppedBySignal(caught.received)
    if failure and not request.placement.is_chief:
        raise error_of(failure.kind, failure.message)
    report = joined(list(reports.values()), exchanges, floors)
    if caught.received:
        return structs.replace(report, status="interrupted")
    if failure:
        return structs.replace(report, status="failed", error=failure, verdict=worst([report.verdict, "unknown"]))
    return report if report.status == "ok" else structs.replace(report, warnings=[*report.warnings, _UNTESTED])


def _untested(shared: dict[str, Any]) -> HardwareReport:
    """Return a host's report with no figures. It stands if the host sends no other, so that the host is listed."""
    blank = msgspec.convert(shared["blank"], HardwareReport)
    host = structs.replace(blank.hosts[0], address=shared["address"], line_gb_per_second=shared["line_rate"])
    return structs.replace(blank, status="failed", hosts=[host])


def _exchange(
    request: Request, peers: Peers, floors: list[float], caught: Caught, show: OnEvent, found: list[AllReduce]
) -> None:
    """Test the network, on as many devices of each host as the smallest has, and add the results to `found`."""
    cards = [host["blank"]["devices"] for host in peers.shared]
    each = min(map(len, cards))
    hosts, devices = len(peers.shared), request.placement.devices
    devices = structs.replace(devices, uuids=devices.uuids[:each], replicas=each * hosts, workers=hosts)
    least_memory = min(card["memory_bytes"] or 2**63 for host in cards for card in host)
    work = NetworkWork(
        addresses=list(peers.cluster.found),
        floors=floors,
        message_bytes=min(_GPU_MESSAGE_BYTES, least_memory // 8) if devices.kind == "gpu" else _CPU_MESSAGE_BYTES,
    )

    def on_event(event: AnyEvent) -> None:
        found.extend(event.exchanges if isinstance(event, AllReduceMeasured) else ())
        show(event)

    with scratch_folder() as folder:
        job = hardware_job(request.engine, devices, folder, work)
        config = replace(job.config, peer_timeout=request.peer_timeout, open_ports=request.open_ports)
        if failure := supervise(structs.replace(job, config=config), caught, on_event, peers=peers).failure:
            raise error_of(failure.kind, failure.message, failure.cause)  # raising here keeps the workers' logs
