"""The hardware job, with faults planted in its worker."""

import json
import os
import sys
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from gpubench.cli.main import main
from gpubench.execution.launch import process
from gpubench.protocol import HardwareWork
from gpubench.worker.engine_api import Replicas
from gpubench.worker.jobs import hardware

# The last buffer takes its first product, and loses every later one.
LOSES_WRITES = """
from gpubench.engines.torch.kernels import KernelDevice
from gpubench.worker.serve import serve
blank, multiply, buffers, written = KernelDevice.blank, KernelDevice.multiply, [None], []
KernelDevice.blank = lambda self, like: buffers.append(blank(self, like)) or buffers[-1]
def lossy(self, a, b, spare=None):
    if spare is not None and spare is buffers[-1]:
        written.append(spare)
        if written[1:]:
            return spare
    return multiply(self, a, b, spare)
KernelDevice.multiply = lossy
serve()
"""


@pytest.mark.worker
def test_a_write_that_is_lost_in_the_last_buffer_is_faulty(monkeypatch):
    monkeypatch.setattr(process, "COMMAND", (sys.executable, "-c", LOSES_WRITES))
    result = CliRunner().invoke(main, ["hardware", "--engine", "torch", "--gpus", "cpu", "--burn-in", "6s", "--json"])
    report = json.loads(result.stdout)
    [device], burn_in = report["devices"], report["burn_in"]
    assert (result.exit_code, report["verdict"], device["causes"][0]["code"]) == (3, "faulty", "wrong-results")
    assert burn_in["wrong_results"] == (burn_in["checked_results"] - 1) // 8 - 1  # less the first product and lap
    assert 0 < burn_in["memory_share"] < 0.9 and not any(test["wrong"] for test in device["tests"])


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux binds a thread to cores")
def test_only_copies_run_on_the_cards_socket_and_only_on_cores_that_are_allowed(monkeypatch):
    allowed, seen = os.sched_getaffinity(0), []
    monkeypatch.setattr(hardware, "_measure", lambda *_: seen.append(os.sched_getaffinity(0)) or (1, False))
    near = [[max(allowed), 9999], [9999]]
    work = HardwareWork(tests=["host_to_device", "memory"], precisions=[[]] * 2, free_bytes=[0] * 2, near_cores=near)
    engine = SimpleNamespace(devices=lambda _: [SimpleNamespace(pins=True)] * 2)
    job = SimpleNamespace(hardware=work, devices=SimpleNamespace(kind="cpu"))
    hardware.run(engine, job, Replicas(), SimpleNamespace(send=lambda event: None))
    assert seen == [{max(allowed)}, allowed, allowed, allowed]


@pytest.mark.parametrize(("members", "factor"), [([0, 1], 1), ([0, 1, 2], 4 / 3)])
def test_bus_bandwidth_follows_the_formula(monkeypatch, members, factor):
    monkeypatch.setattr(Replicas, "count", 3)
    engine = SimpleNamespace(all_reduce=lambda *_: SimpleNamespace(sums=list, run=lambda times: time.sleep(0.002)))
    [found] = hardware.all_reduces(engine, Replicas(), [members], 4096, 0.002)
    assert found.bus_gb_per_second * 1e9 * found.seconds / found.bytes == pytest.approx(factor)
