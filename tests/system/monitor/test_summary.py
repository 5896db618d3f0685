from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.machine_info import GpuSample, GpuUsage, Sample
from gpubench.system.monitor import summary
from gpubench.system.monitor.sampler import SampleBuffer
from tests.system.cards import CARDS

GPU = CARDS[0]


def second(end, cpu=None, **gpu):
    return Sample(time=end, seconds=1.0, cpu_percent=cpu, gpus=[GpuSample(uuid=GPU.uuid, **gpu)])


def summarise(samples, stretches, capacity=1000, why=None):
    series, timed = SampleBuffer(capacity), summary.TimedIntervals(stretches)
    for sample in samples:
        series.add(sample)
    spots = timed.weigh(series.spots)
    used = summary.gpu_usage(GPU, spots, timed.weigh(series.spans), timed.seconds, why or {})
    return used, summary.host_mean(spots, "cpu_percent"), summary.throttle_notices(GPU, used, spots)


def working(end, busy):
    watts, percent = (200, 90) if busy else (50, 0)
    return second(end, percent, utilization_percent=percent, mean_power_watts=watts, memory_bytes=watts)


def test_pauses_and_the_samples_that_straddle_them_are_left_out():
    samples = [working(end, end in (3, 4, 5, 9, 10)) for end in range(1, 13)]
    used, cpu, _ = summarise(samples, [(8, 10.5), (1.5, 3.2), (3.2, 5)])
    assert (used.utilization_percent, used.power_watts, used.energy_joules, cpu) == pytest.approx((90, 200, 1200, 90))
    assert summary.examples_per_joule([used], 600) == pytest.approx(0.5)


def test_a_long_run_still_leaves_out_pauses_shorter_than_its_merged_samples():
    samples = [working(end, 0 < end % 13 <= 10) for end in range(1, 13_001)]
    used, cpu, _ = summarise(samples, [(start, start + 10) for start in range(0, 13_000, 13)], capacity=64)
    assert (used.utilization_percent, used.energy_joules, cpu) == pytest.approx((90, 2_000_000, 90))


def test_a_short_window_gives_no_utilisation_or_energy():
    used, cpu, _ = summarise([working(end, True) for end in (1, 2, 3)], [(0.5, 2.2)])
    assert (used.utilization_percent, used.energy_joules, used.peak_memory_bytes) == (None, None, 200)
    assert used.unavailable["energy_joules"] == summary.TOO_SHORT and cpu == pytest.approx(90)


def test_a_metric_that_stops_halfway_is_null_with_its_reason():
    samples = [second(end, sm_clock_mhz=1500, power_watts=100 if end < 5 else None) for end in range(1, 11)]
    used, *_ = summarise(samples, [(0, 10)], why={"power_watts": "GPU is lost"})
    assert (used.power_watts, used.unavailable["power_watts"], used.sm_clock_mhz) == (
        None,
        "GPU is lost",
        1500,
    )


def test_energy_is_not_stretched_over_time_that_was_never_sampled():
    used, *_ = summarise([working(end, True) for end in range(1, 6)], [(0, 60)])
    assert used.energy_joules is None


def test_examples_per_joule_needs_every_gpus_energy():
    known, unknown = GpuUsage(uuid="a", name="a", energy_joules=5), GpuUsage(uuid="b", name="b")
    assert [summary.examples_per_joule(gpus, 10) for gpus in ([known] * 2, [known, unknown], [])] == [
        1,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("reason", "ends", "expected"),
    [
        ("software-thermal", [5], ["thermal-throttling"]),
        ("software-thermal", [25], []),
        ("power-cap", range(30), []),
        ("hardware-slowdown", [5], []),
        ("hardware-slowdown", range(9), ["hardware-slowdown"]),
        ("power-brake", [5], ["hardware-slowdown"]),
    ],
)
def test_only_throttling_that_harms_timed_work_is_warned_of(reason, ends, expected):
    samples = [second(end, throttle_reasons=[reason] * (end in ends)) for end in range(1, 30)]
    assert [notice.code for notice in summarise(samples, [(0, 20)])[2]] == expected


@pytest.mark.parametrize(
    ("others", "cores", "quota", "expected"),
    [(10, 2, None, []), (100, 2, 2, ["busy-host"]), (100, 64, None, []), (None, 8, 1.5, ["cpu-quota"])],
)
def test_a_busy_host_and_a_quota_are_warned_of(others, cores, quota, expected):
    assert [notice.code for notice in summary.host_notices(others, cores, quota)] == expected


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))))
def test_overlapping_stretches_count_once(stretches):
    covered = {end + 1 for start, stop in stretches for end in range(start, stop)}
    timed = summary.TimedIntervals(stretches)
    assert timed.seconds == len(covered)
    assert {sample.time for sample, _ in timed.weigh([second(end) for end in range(32)])} == covered


@given(st.lists(st.integers(0, 100), min_size=1, max_size=200))
def test_merging_keeps_time_means_and_peaks_in_memory_and_on_file(values):
    series = SampleBuffer(8)
    lines = [series.add(second(end, value, memory_bytes=value)) for end, value in enumerate(values, 1)]
    lines = [line for line in [*lines, series.unfinished()] if line]
    assert len(series.spans) == len(series.spots) <= 8 and len(lines) <= 8 + 4 * 5
    for samples in (series.spans, lines):
        assert sum(sample.seconds for sample in samples) == len(values)
        assert sum(sample.seconds * sample.cpu_percent for sample in samples) == pytest.approx(sum(values))
        assert max(sample.gpus[0].memory_bytes for sample in samples) == max(values)


def test_a_stored_series_of_format_1_opens():
    lines = (Path(__file__).parents[2] / "fixtures/format-1/monitor.jsonl").read_bytes()
    used, cpu, _ = summarise(msgspec.json.Decoder(Sample).decode_lines(lines), [(1767232800, 1767232802)])
    assert (used.energy_joules, used.throttle_reasons, cpu) == (400, ["power-cap"], 150)
