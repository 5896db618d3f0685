"""Time and memory from a made-up trace."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gpubench.analysis.estimate.memory import card_memory_bytes, peak_bytes
from gpubench.analysis.estimate.rows import expected, shortfall_notice, speeds_of
from gpubench.analysis.estimate.timing import Speeds, paces, step_time
from gpubench.analysis.estimate.trace import StepTrace
from gpubench.analysis.hardware.cards import all_cards, card_named
from gpubench.config import RunConfig
from gpubench.errors import UsageError
from gpubench.hardware_report import DeviceReport, Figure, HardwareReport
from gpubench.machine_info import GpuUsage, Machine, Resources
from gpubench.result import Expected
from tests.made_up import made_up_result

H100 = card_named("H100 80GB")
CONFIG = RunConfig(batch_size=8, precision="bf16", optimizer="adamw")
NOTHING = StepTrace(
    examples=8, tokens=None, flops={}, moved_bytes={}, launches=1, trained=0, frozen=0, largest_block=0,
    outside_blocks=0, moments=[(0, 0, 0)],
)  # fmt: skip
STEP = structs.replace(NOTHING, flops={"product": 1e13}, moved_bytes={"other": 1e10}, launches=100, trained=10**8)


@pytest.mark.parametrize(
    ("changes", "cards", "bound"),
    [
        ({"flops": {"product": 1e14}}, 1, "matmul"),
        ({"moved_bytes": {"other": 1e11}}, 1, "memory"),
        ({"launches": 10_000}, 1, "host"),
        ({"trained": 10**9}, 8, "links"),
    ],
)
def test_the_bound_is_what_takes_longest(changes, cards, bound):
    assert step_time(structs.replace(NOTHING, **changes), CONFIG, Speeds(card_named("L40S")), cards)[1] == bound


def test_large_products_run_at_the_measured_rate():
    trace = structs.replace(NOTHING, flops={"product": 500e12})
    assert step_time(trace, CONFIG, Speeds(H100, {"bf16": 500}), 1)[0] == pytest.approx(1, rel=0.02)


def test_a_tiny_compiled_step_still_takes_the_hosts_time():
    seconds, bound = step_time(NOTHING, replace(CONFIG, compile=True), Speeds(H100), 1)
    assert bound == "host" and seconds > 1e-4


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(all_cards().values())), st.sampled_from(["fp32", "fp16", "bf16"]), st.integers(2, 512))
def test_on_every_card_more_of_them_gain_at_most_their_number(card, precision, cards):
    config = replace(CONFIG, precision=precision)
    one, many = (expected(STEP, config, Speeds(card), count) for count in (1, cards))
    assert 0 < many.examples_per_second <= cards * one.examples_per_second * (1 + 1e-9)
    assert one.low < one.examples_per_second < one.high < 1.8 * one.low


def test_adamw_keeps_16_bytes_for_each_parameter_and_sharding_divides_them():
    trace = structs.replace(NOTHING, trained=10**10, moments=[(0, 0, 10**10)])
    assert peak_bytes(trace, CONFIG, 8) == pytest.approx(16e10, rel=0.01)
    assert peak_bytes(trace, replace(CONFIG, shard=True), 8) == pytest.approx(2e10, rel=0.01)


@pytest.mark.parametrize(
    ("uuid", "verdict", "used"), [("a", "slow", True), ("b", "ok", False), ("a", "unknown", False)]
)
def test_a_report_on_these_very_cards_outranks_the_table(uuid, verdict, used):
    figure = Figure(test="matmul", precision="bf16", value=123, unit="TFLOP/s")
    device = DeviceReport(name=H100.name, uuid=uuid, verdict=verdict, tests=[figure])
    report = HardwareReport(id="r", started_at="", engine="torch", machine=Machine(), devices=[device])
    assert (speeds_of(H100, [report], ["a"]).tflops("bf16") == 123) == used


@pytest.mark.parametrize(
    ("mode", "busy", "where"), [("train", 40, "input"), ("synthetic", 40, "host"), ("train", 99, "hardware")]
)
def test_a_run_far_below_its_range_is_told_where_to_look(mode, busy, where):
    resources = Resources(gpus=[GpuUsage(uuid="a", name=H100.name, utilization_percent=busy)])
    common, rate = {"mode": mode, "resources": resources}, Expected(examples_per_second=1330, low=1000, high=1769)
    assert where in shortfall_notice(made_up_result(700, **common), rate, "matmul").message
    assert shortfall_notice(made_up_result(800, **common), rate, "matmul") is None


@pytest.mark.parametrize(
    ("name", "mib"), [("T4", 15360), ("L4", 23034), ("A40", 46068), ("L40S", 46068), ("4090", 24564), ("A30", 24576)]
)
def test_a_card_has_the_memory_that_its_driver_reports(name, mib):
    assert card_memory_bytes(card_named(name)) == pytest.approx(mib * 2**20, rel=0.002)


@pytest.mark.parametrize("faster", [0.5, 2])
def test_a_run_that_the_host_bounds_does_not_scale_a_step_that_the_card_bounds(faster):
    small = structs.replace(NOTHING, launches=1000)
    seconds = step_time(small, CONFIG, Speeds(H100), 1)[0] / faster
    paced = Speeds(H100, {}, *paces(small, CONFIG, Speeds(H100), 1, seconds))
    assert step_time(small, CONFIG, paced, 1)[0] == pytest.approx(seconds)
    assert step_time(STEP, CONFIG, paced, 1) == step_time(STEP, CONFIG, Speeds(H100), 1)


@pytest.mark.parametrize("faster", [0.5, 2, 1000])
@pytest.mark.parametrize("launches", [100, 10_000])
def test_a_step_at_its_runs_paces_takes_the_measured_time(faster, launches):
    trace = structs.replace(STEP, launches=launches)
    seconds = step_time(trace, CONFIG, Speeds(H100), 1)[0] / faster
    paced = Speeds(H100, {}, *paces(trace, CONFIG, Speeds(H100), 1, seconds))
    assert step_time(trace, CONFIG, paced, 1)[0] == pytest.approx(seconds)


def test_a_card_is_named_by_a_part_that_only_it_has():
    assert [card_named(name).name for name in ("4090", "l4")] == ["NVIDIA GeForce RTX 4090", "NVIDIA L4"]
    for name in ("H100", "no such card"):
        with pytest.raises(UsageError, match=r"H100 PCIe, .*H100 NVL"):
            card_named(name)
