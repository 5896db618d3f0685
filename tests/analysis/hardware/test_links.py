import pytest
from msgspec.structs import replace

from gpubench.analysis.hardware.links import judge_links
from gpubench.hardware_report import AllReduce, CardState, DeviceReport

BOARD = [DeviceReport(name="NVIDIA H200", uuid=f"GPU-{at}") for at in range(8)]


def all_reduce(devices, rate):
    return AllReduce(devices=sorted(devices), bytes=256 * 2**20, seconds=1e-3, bus_gb_per_second=rate)


@pytest.mark.parametrize(("rate", "verdict"), [(436.15, "ok"), (150, "slow"), (20, "slow")])
def test_a_whole_board_must_come_near_its_published_rate(rate, verdict):
    assert judge_links([all_reduce(range(8), rate)], BOARD)[0][0].verdict == verdict


def test_a_sound_card_between_two_bad_ones_is_not_blamed():
    pairs = [{at, (at + 1) % 8} for at in range(8)]
    measured = [all_reduce(pair, 100 if pair & {1, 3} else 300) for pair in pairs]
    assert [device for device, *_ in judge_links(measured, BOARD)[1]] == [1, 3]


def slow_pairs(name, links, rates):
    """Return the slow ones of a ring's pairs. Those without a rate have no NVLink."""
    state = CardState(nvlinks_up=links, nvlinks_down=0)
    cards = [DeviceReport(name=name, uuid=f"GPU-{at}", state=state) for at in range(len(rates))]
    measured = [
        replace(all_reduce({at, (at + 1) % len(rates)}, rate or 7), path="nvlink" if rate else "system")
        for at, rate in enumerate(rates)
    ]
    return [pair.devices for pair in judge_links(measured, cards)[0] if pair.verdict == "slow"]


def test_the_pairs_of_a_mesh_may_have_one_link_or_two():
    one, two = 21.4, 42.8  # one link of this generation: NVIDIA/nccl-tests issue 44
    assert slow_pairs("Tesla V100-SXM2-16GB", 6, [one, two, two, None] * 2) == []  # as a DGX-1 is wired
    assert slow_pairs("Tesla V100-SXM2-16GB", 6, [9, two, two, None, one, two, two, None]) == [[0, 1]]
    assert slow_pairs("NVIDIA RTX A6000", 4, [one, None, two, None]) == [[0, 1]]  # bridges are all alike
