import os
import subprocess
import sys
import time
from contextlib import ExitStack

import msgspec
import psutil
import pynvml
import pytest

from gpubench.machine_info import Sample
from gpubench.system.gpus import discover
from gpubench.system.monitor import readings, summary
from gpubench.system.monitor.sampler import Sampler

MIB = 2**20


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Samples `gpus` while each step runs and some readings follow it; returns the summary."""
    monkeypatch.setattr(summary, "MIN_GPU_SECONDS", 0.01)
    monkeypatch.setattr("gpubench.system.monitor.sampler._CPU_SHARE", 1)

    def watch(gpus, *steps, path=tmp_path / "monitor.jsonl", pid=None):
        with Sampler(path, gpus, interval=0.02) as sampler:
            sampler.watch(pid or os.getpid())
            await_readings(sampler, 1)
            start = time.time()
            for step in steps or [lambda: None]:
                step()
                await_readings(sampler, 6)
        return sampler.summary([(start, sampler._buffer.spots[-1].time)], 1000)

    return watch


def await_readings(sampler, count):
    goal, deadline = len(sampler._buffer.spots) + count, time.monotonic() + 30
    while len(sampler._buffer.spots) < goal:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def messages(notices):
    return {notice.code: notice.message for notice in notices}


def test_unlike_cards_each_give_what_they_can(driver, watched):
    resources, notices = watched(discover(os.environ).visible)
    fast, old = resources.gpus
    assert (fast.utilization_percent, old.utilization_percent) == pytest.approx((90, 40))
    assert (fast.peak_temperature_celsius, old.peak_temperature_celsius) == (70, 55)
    assert (fast.peak_memory_bytes, old.peak_memory_bytes) == (100 * MIB, 300 * MIB)
    assert (fast.sm_clock_mhz, fast.memory_clock_mhz) == pytest.approx((1500, 900))
    assert (fast.throttle_reasons, old.throttle_reasons) == ([], ["power-cap"])
    assert fast.power_watts != pytest.approx(170) and old.power_watts == pytest.approx(100)
    assert resources.examples_per_joule == 1000 / (fast.energy_joules + old.energy_joules)
    assert not {"gpu-in-use", "thermal-throttling"} & set(messages(notices))


def test_power_comes_from_the_energy_counter_unless_it_went_back(driver, monkeypatch):
    clock, millijoules = iter([0, 2, 4]), iter([1_000_000, 1_500_000, 20])
    with ExitStack() as sessions, monkeypatch.context() as patch:
        reader = readings.GpuReader(discover(os.environ).cards[1], sessions)
        patch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: next(millijoules))
        patch.setattr(readings.time, "monotonic", lambda: next(clock))
        watts = [reader.read().mean_power_watts for _ in range(3)]
    assert watts == [None, 250, None]


def test_a_mig_instance_claims_none_of_its_cards_energy(driver, watched):
    driver(MIG=1)
    resources, _ = watched(discover(os.environ).cards[-1:])
    [gpu] = resources.gpus
    assert (gpu.energy_joules, resources.examples_per_joule, gpu.peak_temperature_celsius) == (None, None, 70)
    assert gpu.unavailable["utilization_percent"] == "Not Supported" and "MIG" in gpu.unavailable["power_watts"]


def test_a_card_lost_in_mid_run_costs_only_its_own_metrics(driver, watched):
    resources, _ = watched(discover(os.environ).visible[:1], lambda: None, lambda: driver(LOST=15))
    [gpu] = resources.gpus
    assert (gpu.utilization_percent, gpu.energy_joules, gpu.peak_memory_bytes) == (None, None, None)
    assert set(gpu.unavailable.values()) == {"GPU is lost"} and resources.peak_rss_bytes > 0


def test_a_driver_that_will_not_start_gives_nulls_with_its_reason(driver, watched):
    gpus = discover(os.environ).visible[:1]
    driver(INIT=9)
    assert set(watched(gpus)[0].gpus[0].unavailable.values()) == {"Driver Not Loaded"}


def test_a_taken_or_hot_card_is_warned_of_and_unknown_bits_are_kept(driver, watched):
    driver(BUSY=1, THROTTLE=0x441)
    resources, notices = watched(discover(os.environ).visible[:1])
    assert "process 4242, 6.0 GiB" in messages(notices)["gpu-in-use"]
    assert "100% of the timed work, at up to 70 C" in messages(notices)["thermal-throttling"]
    assert resources.gpus[0].throttle_reasons == ["0x400", "hardware-thermal"]


def python(code):
    return subprocess.Popen([sys.executable, "-S", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_a_peak_that_no_sample_saw_is_kept_and_mapped_files_are_not_heap(watched, tmp_path):
    (tmp_path / "pack").write_bytes(b"x" * 40 * MIB)
    code = (
        f"import mmap, sys; b'x' * {120 * MIB}; file = open({str(tmp_path / 'pack')!r});"
        "pack = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); pack.find(b'y');"
        "print(flush=True); sys.stdin.read()"
    )
    with python(code) as worker:
        worker.stdout.readline()
        resources, _ = watched([], pid=worker.pid)
    assert resources.peak_rss_bytes > 120 * MIB and 0 < resources.peak_heap_bytes < 30 * MIB


def test_a_workers_children_count_and_its_end_gives_no_false_figure(monkeypatch):
    monkeypatch.setattr(readings, "_SCAN_SHARE", 1000)
    code = (
        "import os, sys, time\nif not os.fork():\n"
        " while time.process_time() < 0.2: pass\n print(flush=True)\nsys.stdin.read()"
    )
    workers = readings.Workers()
    with python(code) as worker:
        workers.add(worker.pid)
        worker.stdout.readline()
        assert workers.cpu_seconds() > 0.15
    assert workers.cpu_seconds() is None


def test_a_fork_adds_only_the_memory_that_is_its_own():
    code = (
        f"import os, sys\nshared = b'x' * {100 * MIB}\nif not os.fork():\n"
        f" own = b'y' * {20 * MIB}\n print(flush=True)\nsys.stdin.read()"
    )
    workers = readings.Workers()
    with python(code) as worker:
        workers.add(worker.pid)
        worker.stdout.readline()
        workers.cpu_seconds()
        assert 120 * MIB < workers.memory_bytes()[1] < 140 * MIB


def test_only_what_the_workers_did_not_use_makes_a_host_busy(watched, monkeypatch):
    monkeypatch.setattr("gpubench.system.monitor.sampler.host_load", lambda: (100.0, 10_000.0))
    assert "busy-host" in messages(watched([])[1])
    monkeypatch.setattr(readings.Workers, "cpu_seconds", lambda _: 1000.0)
    assert "busy-host" not in messages(watched([])[1])


@pytest.mark.parametrize(("allowed", "busy", "load"), [
    ([1, 2], [100, 50, 10, 0], (40, 60)),
    ([8, 9], [100, 50], (75, 150)),
    ([0, 1], [0, 0], None),
])  # fmt: skip
def test_the_hosts_load_is_of_all_cores_and_of_ours(monkeypatch, allowed, busy, load):
    monkeypatch.setattr(readings, "allowed_cores", lambda: allowed)
    monkeypatch.setattr(psutil, "cpu_percent", lambda percpu: busy)
    assert readings.host_load() == load


def test_a_failing_host_metric_is_null_and_the_rest_go_on(watched, monkeypatch):
    def refuse(percpu):
        raise OSError("no /proc/stat")

    monkeypatch.setattr(psutil, "cpu_times", refuse)
    resources, _ = watched([])
    assert (resources.host_cpu_percent, resources.unavailable["host_cpu_percent"]) == (None, "no /proc/stat")
    assert resources.cpu_percent is not None and resources.sampler_cpu_percent > 0


def test_a_resumed_run_appends_after_a_torn_line(watched, tmp_path):
    (tmp_path / "monitor.jsonl").write_text('{"format":1,"ti')
    watched([])
    torn, *lines = (tmp_path / "monitor.jsonl").read_text().splitlines()
    assert torn == '{"format":1,"ti' and len(lines) >= 6
    assert all(msgspec.json.decode(line, type=Sample).rss_bytes for line in lines)


def test_a_file_that_cannot_be_written_costs_only_the_series(watched, tmp_path):
    resources, notices = watched([], path=tmp_path / "gone" / "monitor.jsonl")
    assert "monitor-unsaved" in messages(notices) and resources.cpu_percent is not None


def test_a_run_that_ends_at_once_has_nulls_with_reasons(tmp_path):
    with Sampler(tmp_path / "monitor.jsonl", []) as sampler:
        pass
    resources, _ = sampler.summary([], None)
    assert resources.cpu_percent is None and {"cpu_percent", "peak_rss_bytes"} <= set(resources.unavailable)


@pytest.mark.gpu
def test_a_real_gpu_gives_each_metric_or_its_reason(watched):
    gpus = discover(os.environ).visible
    if not gpus:
        pytest.skip("no GPU")
    for gpu in watched(gpus)[0].gpus:
        assert gpu.sm_clock_mhz or gpu.peak_memory_bytes or gpu.peak_temperature_celsius
        assert all(name in gpu.unavailable for name in gpu.__struct_fields__ if getattr(gpu, name) is None)
