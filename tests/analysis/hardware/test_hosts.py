"""The pairing of hosts as pure logic, and the verdicts on a cluster."""

import itertools
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gpubench.analysis.hardware.burn_in import summarise
from gpubench.analysis.hardware.hosts import joined
from gpubench.analysis.hardware.pairing import Network
from gpubench.hardware_report import AllReduce, DeviceReport, Figure, HardwareReport, Host, Moment
from gpubench.machine_info import Gpu, Machine
from gpubench.system import adapters


def played(speeds, floor=0.0, noise=0.0, seed=0, machines=None):
    """Return the network after its last round, and the count of rounds. A pair is as slow as its slower host."""
    draw = random.Random(seed)
    network = Network(machines or [str(host) for host in range(len(speeds))], [floor] * len(speeds))
    for rounds in itertools.count():
        if not (pairs := network.next_round(rounds)):
            return network, rounds
        assert len({host for pair in pairs for host in pair}) == 2 * len(pairs), "a host is in two pairs at once"
        rates = [(pair, min(speeds[host] for host in pair) * draw.lognormvariate(0, noise)) for pair in pairs]
        network = replace(network, rates=[*network.rates, *rates])


@pytest.mark.parametrize("bad_count", [0, 1, 2, 10])
@pytest.mark.parametrize("seed", range(5))
def test_the_bad_hosts_among_256_are_found_through_noise_in_five_rounds(bad_count, seed):
    draw = random.Random(seed)
    bad = sorted(draw.sample(range(256), bad_count))
    speeds = [draw.uniform(0.05, 0.5) if host in bad else 1 for host in range(256)]
    network, rounds = played(speeds, noise=0.08, seed=seed)
    assert (network.slow_hosts(), rounds <= 5) == (bad, True)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.booleans(), min_size=2, max_size=24))
def test_no_good_host_is_ever_blamed_and_a_small_minority_of_bad_ones_is_found(is_bad):
    bad = [host for host, flag in enumerate(is_bad) if flag]
    found = played([0.2 if flag else 1 for flag in is_bad])[0].slow_hosts()
    assert set(found) <= set(bad)
    if len(is_bad) > 2 and len(bad) <= max(1, len(is_bad) // 4):
        assert found == bad


def test_processes_of_one_machine_are_not_held_against_the_network():
    network = Network(
        ["a", "a", "b", "b", "c"], [0] * 5, [((0, 1), 50), ((2, 3), 50), ((0, 4), 1), ((1, 2), 1), ((3, 4), 1)]
    )
    assert network.suspects() == {}


def member(place, report):
    return structs.replace(report, hosts=[Host(address=f"10.0.0.{place}:1", machine=report.machine)])


def cluster(speeds, floor=0.0, devices=None, wrong_host=None, tflops=None):
    members = []
    for host in range(len(speeds)):
        tests = [Figure(test="matmul", precision="fp32", value=tflops[host], unit="TFLOP/s")] if tflops else []
        cards = [
            DeviceReport(name="Unrated card", uuid=f"GPU-{host}-{at}", tests=tests)
            for at in range(devices[host] if devices else 1)
        ]
        report = HardwareReport(
            id="a", started_at="", engine="torch", machine=Machine(host=f"node{host}"), devices=cards
        )
        members.append(member(host, report))
    exchanges = [
        AllReduce(devices=[], hosts=list(pair), bytes=1, seconds=1, bus_gb_per_second=rate, wrong=wrong_host in pair)
        for pair, rate in played(speeds, floor)[0].rates
    ]
    return joined(members, exchanges, [floor] * len(speeds))


def verdicts(report):
    return [host.verdict for host in report.hosts]


def test_the_slow_host_is_named_and_its_partners_are_not():
    report = cluster([10, 10, 2, 10])
    assert (report.verdict, verdicts(report), report.causes) == ("slow", ["unknown", "unknown", "slow", "unknown"], [])


def test_hosts_that_are_all_far_below_their_line_rate_are_slow_together():
    report = cluster([2, 2, 2], floor=5)
    assert (report.verdict, "slow" in verdicts(report)) == ("slow", False)
    assert {pair.verdict for pair in cluster([9, 9, 9], floor=5).all_reduce} == {"ok"}


def test_of_two_hosts_either_may_be_at_fault():
    report = cluster([10, 2], floor=5)
    assert (report.verdict, verdicts(report)) == ("slow", ["unknown", "unknown"])
    assert "Either host" in report.causes[0].seen


def test_a_host_that_sums_wrongly_or_lacks_a_card_is_faulty():
    assert verdicts(cluster([10] * 4, wrong_host=1)) == ["unknown", "faulty", "unknown", "unknown"]
    report = cluster([10] * 3, devices=[2, 1, 2])
    assert [[cause.code for cause in host.causes] for host in report.hosts] == [[], ["missing-card"], []]
    assert [device.host for device in report.devices] == [0, 0, 1, 2, 2]
    assert next(pair.devices for pair in report.all_reduce if pair.hosts == [0, 2]) == [0, 3]


def test_a_slow_partner_of_a_host_that_sums_wrongly_is_only_slow():
    report = cluster([10, 10, 2, 10], wrong_host=1)
    assert [[cause.code for cause in host.causes] for host in report.hosts] == [[], ["wrong-sum"], ["slow-network"], []]


def test_cards_are_judged_against_those_of_other_hosts():
    assert verdicts(cluster([10] * 4, tflops=[50, 50, 50, 20])) == ["unknown", "unknown", "unknown", "slow"]


def server(cards=8, inside=436.15, name="NVIDIA H200", burnt=None, copies=55.43):
    """A host of healthy cards. `inside` is its own all-reduce's rate, and `burnt` each card's rate in a burn-in."""
    tests = [
        Figure(test="matmul", precision="bf16", value=790, unit="TFLOP/s"),
        Figure(test="memory", value=4010, unit="GB/s"),
        Figure(test="host_to_device", value=copies, unit="GB/s"),
    ]
    own = AllReduce(devices=list(range(cards)), bytes=2**28, seconds=1, bus_gb_per_second=inside)
    trend = [Moment(seconds=second, tflops=burnt or 0) for second in range(10)]
    return HardwareReport(
        id="a",
        started_at="",
        engine="torch",
        machine=Machine(gpus=[Gpu(uuid=f"GPU-{at}", name=name, index=at) for at in range(cards)]),
        devices=[DeviceReport(name=name, uuid=f"GPU-{at}", tests=tests) for at in range(cards)],
        all_reduce=[own] if cards > 1 else [],
        burn_in=summarise([trend] * cards, [10] * cards, [0] * cards, 10) if burnt else None,
    )


def servers(reports, rate, floor=200, rates=None):
    """Every pair exchanges at `rate`, unless it is in `rates`. The floor is that of eight ports of 400 Gbit/s."""
    exchanges = [
        AllReduce(devices=[], hosts=list(pair), bytes=2**30, seconds=1, bus_gb_per_second=(rates or {}).get(pair, rate))
        for pair in itertools.combinations(range(len(reports)), 2)
    ]
    members = [member(host, report) for host, report in enumerate(reports)]
    return joined(members, exchanges, [floor] * len(reports))


def codes(report):
    return [cause.code for cause in report.causes]


@pytest.mark.parametrize(("host", "floor", "rate", "verdict"), [
    (server(), 200, 365, "ok"),  # AWS p5en
    (server(), 200, 150, "slow"),
    (server(inside=215, name="NVIDIA H800"), 200, 160, "ok"),  # NVIDIA/nccl issues 1374 and 1411: NVLink is the limit
    (server(inside=215, name="NVIDIA H800"), 200, 80, "slow"),
    (server(inside=28, name="PCIe card"), 50, 25, "ok"),  # eight RTX 5090 reach 28 in one host: NVIDIA/nccl issue 1639
    (server(1, name="PCIe card", copies=12.3), 12.5, 11, "ok"),
])  # fmt: skip
def test_a_pair_of_hosts_need_not_be_faster_than_each_is_inside(host, floor, rate, verdict):
    assert {pair.verdict for pair in servers([host] * 3, rate, floor).all_reduce if pair.hosts[1:]} == {verdict}


def test_a_host_with_seven_cards_has_one_cause():
    report = servers([server(), server(7), server()], 330)
    assert (verdicts(report), codes(report.hosts[1])) == (["ok", "faulty", "ok"], ["missing-card"])


def test_a_host_that_lost_half_its_cards_does_not_make_the_network_slow():
    report = servers([server(), server(4), server()], 4 * 47)  # all exchange on four cards, and so on four ports
    assert (verdicts(report), codes(report)) == (["ok", "faulty", "ok"], [])


def test_a_host_of_another_kind_of_card_lacks_none():
    assert servers([server(), server(4, name="Other card"), server()], 4 * 47).hosts[1].causes == []


def test_a_cluster_is_ok_only_if_its_pairs_met_a_line_rate():
    across_racks = dict.fromkeys(itertools.product((0, 1), (2, 3)), 20)
    reports = [servers([server()] * 4, *each) for each in ((365, 200), (1.2, 0), (365, 200, across_racks))]
    assert [(report.verdict, codes(report)) for report in reports] == [
        ("ok", []),
        ("unknown", ["no-line-rate"]),
        ("unknown", ["slow-pairs"]),
    ]


@pytest.mark.parametrize(("burnt", "verdict"), [(753, "ok"), (600, "slow")])
def test_a_burn_in_is_judged_against_the_other_hosts(burnt, verdict):
    report = servers([server(burnt=765), server(burnt=burnt), server(burnt=765)], 365)
    assert verdicts(report) == ["ok", verdict, "ok"]


def test_only_a_physical_adapter_has_a_line_rate(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(adapters, "SYSFS", tmp_path)
    write("net/lo/speed", "1000")
    write("net/lo/address", "00:00:00:00:00:00")
    assert adapters.line_rate_and_floor("lo", 0) == (None, 0)
    write("net/lo/device/vendor", "")
    assert adapters.line_rate_and_floor("lo", 0) == (0.125, 0.05)
    for name, state, rate in (("a", "4: ACTIVE", 400), ("b", "4: ACTIVE", 100), ("c", "1: DOWN", 400)):
        write(f"infiniband/{name}/ports/1/state", state)
        write(f"infiniband/{name}/ports/1/rate", f"{rate} Gb/sec (4X NDR)")
    assert [adapters.line_rate_and_floor("lo", gpus)[0] for gpus in (0, 1, 8)] == [0.125, 50, 62.5]
