"""`gpubench hardware --disk`: the measurement on real folders, and the verdict on a simulated server."""

import errno
import json
import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from gpubench import api
from gpubench.analysis.hardware.disk import judge_disk
from gpubench.cli.main import main
from gpubench.errors import StoppedBySignal, UsageError
from gpubench.execution.hardware import disk, measure
from gpubench.hardware_report import DeviceReport, Disk, Figure

H100 = DeviceReport(name="NVIDIA H100 80GB HBM3", uuid="GPU-0", memory_bytes=80 * 2**30)
NVME = {"read_gb_per_second": 3.5, "write_gb_per_second": 1.02, "small_files_per_second": 60_000}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder with a file of the user's, which must be all that it holds afterwards."""
    monkeypatch.setattr(disk, "SECONDS", 0.05)
    (folder := tmp_path / "data").mkdir()
    (folder / "0").write_text("mine")
    yield folder
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"0": "mine"}


@pytest.fixture
def on_disk(folder):
    with tempfile.TemporaryFile(dir=folder) as file:
        if disk._stays_in_memory(file.fileno()) or not disk._make_direct(file.fileno()):
            pytest.skip("the temporary folder has no direct I/O")
    return folder


def codes(measured):
    return [cause.code for cause in measured.causes]


def measured_tests(measured):
    return [name for name, _, rate, _ in measured.figures if rate]


def test_hosts_that_test_one_folder_at_once_each_get_all_figures(on_disk):
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda _: disk.measure_disk(on_disk, hosts=2), range(2)))
    assert [(measured_tests(one), codes(one)) for one in found] == [(["read", "write", "small files"], [])] * 2


@pytest.mark.parametrize(("free_gb", "hosts", "blocks"), [(1.4, 1, 32), (1.4, 2, 16)])
def test_it_writes_a_tenth_of_the_free_space_between_all_hosts(on_disk, monkeypatch, free_gb, hosts, blocks):
    sizes = []
    monkeypatch.setattr(disk, "SECONDS", 60)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_gb * 1e9))
    monkeypatch.setattr(disk, "_read", lambda file, _: sizes.append(os.fstat(file).st_size) or [1])
    monkeypatch.setattr(disk, "_files_per_second", lambda _: 1.0)
    disk.measure_disk(on_disk, hosts=hosts)
    assert sum(sizes) == blocks * disk.BLOCK_BYTES


def test_memory_is_not_measured_as_a_disk():
    if disk._file_system(Path("/dev/shm")) != "tmpfs":
        pytest.skip("/dev/shm is no tmpfs")
    found = judge_disk(disk.measure_disk(Path("/dev/shm")), [H100])
    assert (measured_tests(found), codes(found), found.verdict) == ([], ["disk-in-memory"], "unknown")


@pytest.mark.parametrize(("name", "answer"), [("_make_direct", False), ("_file_system", "zfs")])
def test_without_direct_io_only_flushed_writes_are_measured(on_disk, monkeypatch, name, answer):
    monkeypatch.setattr(disk, name, lambda _: answer)
    found = disk.measure_disk(on_disk)
    assert (measured_tests(found), codes(found)) == (["write"], ["no-direct-io"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("during", ["_gb_per_second", "_write_small_files", "_files_per_second"])
def test_a_signal_leaves_nothing_behind(on_disk, monkeypatch, number, during):
    real = getattr(disk, during)
    monkeypatch.setattr(disk, during, lambda *args: (real(*args), signal.raise_signal(number))[0])
    with pytest.raises(StoppedBySignal) as stopped:
        disk.measure_disk(on_disk)
    assert stopped.value.exit_code == 128 + number


@pytest.mark.parametrize(("number", "code"), [(errno.EIO, "disk-errors"), (errno.EDQUOT, "disk-untested")])
def test_an_error_keeps_the_figures_so_far_and_only_an_io_error_is_a_fault(on_disk, monkeypatch, number, code):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "preadv", refuse)
    found = judge_disk(disk.measure_disk(on_disk), [DeviceReport(name="CPU")])
    assert (measured_tests(found), codes(found)) == (["write"], [code])
    assert found.verdict == ("faulty" if number == errno.EIO else "unknown")


@pytest.mark.parametrize(("devices", "changes", "verdict", "causes"), [
    ([H100] * 8, {}, "ok", []),
    ([H100] * 8, {"read_gb_per_second": 1.5}, "slow", ["slow-reads"]),
    ([H100] * 7, {"read_gb_per_second": 1.5}, "ok", []),
    ([H100] * 8, {"write_gb_per_second": 0.3}, "slow", ["slow-writes"]),
    ([H100] * 8, {"small_files_per_second": 13_000}, "slow", ["slow-small-files"]),
    ([H100], {"read_gb_per_second": 0.125}, "slow", ["slow-reads"]),
    ([DeviceReport(name="Tesla T4", uuid="GPU-0")], {"read_gb_per_second": 0.125}, "ok", []),
    ([H100], {"read_gb_per_second": None}, "unknown", []),
    ([DeviceReport(name="CPU")], {"read_gb_per_second": 0.001}, "unknown", []),
    ([DeviceReport(name="X1", uuid="GPU-0")], {}, "unknown", []),
    ([DeviceReport(name="X1", uuid="GPU-0", tests=[Figure(test="memory", value=6700, unit="GB/s")])],
     {"read_gb_per_second": 0.39}, "slow", ["slow-reads"]),
])  # fmt: skip
def test_a_disk_is_judged_by_what_its_cards_need(devices, changes, verdict, causes):
    judged = judge_disk(Disk(path="/data", **NVME | changes), devices)
    assert (judged.verdict, codes(judged)) == (verdict, causes)
    assert judge_disk(judged, devices) == judged


def test_a_slow_disk_fails_the_machine_and_shows_everywhere(hardware, folder, monkeypatch):
    def run(read):
        found = Disk(path=str(folder), **NVME | {"read_gb_per_second": read})
        monkeypatch.setattr(measure, "measure_disk", lambda *_: found)
        return hardware("--disk", str(folder))

    unjudged, healthy, slow = run(None), run(3.5), run(0.35)
    assert (unjudged.exit_code, healthy.exit_code, slow.exit_code) == (0, 0, 3)
    assert "Disk: unknown" in unjudged.output and "Verdict: unknown" in unjudged.output and "Disk: ok" in healthy.output
    page = CliRunner().invoke(main, ["report", "hardware", "--format", "html"]).stdout
    assert "Disk: slow" in page and "reaches 0.35 GB/s, and training on these cards needs 0.80." in page
    compared = CliRunner().invoke(main, ["compare", "hardware~1", "hardware", "--format", "json"])
    changes = {one["figure"]: one["change"] for one in json.loads(compared.stdout)["figures"] if one["where"] == "disk"}
    assert (compared.exit_code, changes) == (3, pytest.approx({"read": -0.9, "write": 0, "small files": 0}))


def test_the_api_takes_a_path(hardware, on_disk):
    hardware()  # which sets the server up
    (report,) = api.run("hardware", disk=on_disk)
    assert report["disk"]["path"] == str(on_disk) and report["disk"]["read_gb_per_second"] > 0


@pytest.mark.parametrize("name", ["", "missing", "~nobody-at-all/data", "0", "a\0b"])
def test_what_is_no_folder_is_refused_before_any_test(folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(measure, "measure", None)
    with pytest.raises(UsageError, match="is not a folder"):
        api.run("hardware", disk=name)


def test_a_full_or_read_only_folder_is_refused(folder, monkeypatch):
    with pytest.raises(UsageError, match="cannot write in /proc"):
        disk.check_folder("/proc")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5e8))
    with pytest.raises(UsageError, match=r"needs 1\.0 GB free, but .* has 500\.0 MB"):
        disk.check_folder(str(folder))
