"""Verdicts and comparisons on made-up measurements."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpubench.analysis.hardware.burn_in import MOST_MOMENTS, summarise
from gpubench.analysis.hardware.changes import compare_reports
from gpubench.analysis.hardware.healthy import Siblings
from gpubench.analysis.hardware.verdicts import judge
from gpubench.hardware_report import CardState, DeviceReport, Figure, HardwareReport, Moment
from gpubench.machine_info import Gpu, Machine


def card(uuid, tflops=790.0, name="NVIDIA H100 80GB HBM3"):
    product = Figure(test="matmul", precision="bf16", value=tflops, unit="TFLOP/s")
    return DeviceReport(name=name, uuid=uuid, tests=[product, Figure(test="memory", value=2950, unit="GB/s")])


def report(*devices, **fields):
    return judge(HardwareReport(id="x", started_at="", engine="torch", machine=Machine(), devices=devices, **fields))


def test_a_mig_slice_is_not_judged_as_a_whole_card():
    [device] = report(card("MIG-a", 100)).devices
    assert (device.verdict, [cause.code for cause in device.causes]) == ("unknown", ["mig"])


def test_unlike_cards_are_no_siblings():
    assert [one.verdict for one in report(card("GPU-a", 100, "X"), card("GPU-b", 900, "Y")).devices] == ["unknown"] * 2


def test_the_cards_of_other_hosts_can_be_the_siblings():
    own, others = [card("GPU-a", 650), card("GPU-b", 650)], [card(f"GPU-{at}") for at in range(6)]
    assert (report(*own).verdict, judge(report(*own), Siblings([report(*own), report(*others)])).verdict) == (
        "ok",
        "slow",
    )


@pytest.mark.parametrize(("xid", "by_a_program"), [(13, True), (31, True), (79, False), (149, False)])
def test_only_an_xid_that_a_program_can_cause_is_put_down_to_one(xid, by_a_program):
    [cause] = report(replace(card("GPU-a"), state=CardState(xids=[xid]))).devices[0].causes
    assert ("A program" in cause.fix) == by_a_program


def test_one_disturbed_second_does_not_fail_a_burn_in():
    trend = [Moment(seconds=second, tflops=100 if second == 9 else 700) for second in range(10)]
    assert report(card("GPU-a"), burn_in=summarise([trend], [10], [0], 10)).verdict == "ok"


@given(st.integers(1, 2000), st.data())
def test_a_long_burn_in_is_thinned_and_keeps_its_hottest_moment(length, data):
    hottest = data.draw(st.integers(0, length - 1))
    trend = [Moment(seconds=at, tflops=5, temperature_celsius=90 if at == hottest else 60) for at in range(length)]
    [device] = summarise([trend], [1], [0], length).devices
    assert len(device.trend) <= MOST_MOMENTS and device.trend[-1].seconds == length - 1
    assert max(one.temperature_celsius for one in device.trend) == 90 and {one.tflops for one in device.trend} == {5}


def test_cards_are_compared_by_uuid_and_a_replacement_takes_the_free_place():
    before = report(card("GPU-a", 800), card("GPU-b", 400), card("GPU-c", 780))
    after = report(card("GPU-c", 780), card("GPU-new", 800), card("GPU-a", 800))
    compared = compare_reports(before, after, 0.05, strict=True)
    assert [one.change for one in compared.figures if one.figure == "matmul bf16"] == [0, 1, 0]
    assert not compared.failures


@pytest.mark.parametrize(("before", "after", "failures"), [
    ([470, 790], [450, 790], []),
    ([470, 790], [160, 790], ["matmul bf16 on device 0 fell by 66.0%."]),
    ([470, 620], [470, 600], ["Device 1 is slow in B, and was ok in A."]),
    ([470, 850], [470, 700], []),
    ([790, 790], [790], ["Device 1 is gone: NVIDIA H100 80GB HBM3, GPU-1."]),
])  # fmt: skip
def test_a_comparison_fails_for_a_card_that_is_clearly_slower_or_gone(before, after, failures):
    a, b = (report(*(card(f"GPU-{at}", rate) for at, rate in enumerate(rates))) for rates in (before, after))
    assert compare_reports(a, b, 0.05, strict=False).failures == failures


def test_a_card_is_not_gone_if_it_was_only_left_out_or_b_is_another_machine():
    both = report(card("GPU-a"), card("GPU-b"))
    left_out = replace(report(card("GPU-a")), machine=Machine(gpus=[Gpu(uuid="GPU-b", name="", index=1)]))
    other = replace(report(card("GPU-c")), machine=Machine(host="other"))
    assert [compare_reports(both, b, 0.05, strict=False).failures for b in (left_out, other)] == [[], []]


@pytest.mark.parametrize(("tflops", "strict", "fails"), [(0.1, False, False), (0.7, True, False), (0.4, True, True)])
def test_a_cpus_noise_fails_no_comparison(tflops, strict, fails):
    before, after = (report(card(None, rate, "CPU")) for rate in (1, tflops))
    assert bool(compare_reports(before, after, 0.05, strict=strict).failures) == fails


def test_a_drop_within_the_healthy_range_fails_only_a_strict_comparison():
    before, after = report(card("GPU-a", 800)), report(card("GPU-a", 720))
    assert compare_reports(before, after, 0.05, strict=False).failures == []
    assert compare_reports(before, after, 0.05, strict=True).failures == ["matmul bf16 on device 0 fell by 10.0%."]
