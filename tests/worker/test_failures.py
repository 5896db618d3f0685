"""A framework's errors become failures that name the cause, and a hang in an exchange has a limit."""

from types import SimpleNamespace

import pytest

from gpubench.config import ProcessConfig
from gpubench.protocol import NCCL_FIX, HardwareWork, Phase, ProcessJob
from gpubench.result import Devices
from gpubench.worker.channel import Channel
from gpubench.worker.custom_model import refusing_errors
from gpubench.worker.jobs import hardware
from gpubench.worker.serve import failure_of

NCCL = "NCCL error in: NCCLUtils.cpp:77, unhandled system error\nncclSystemError: System call failed.\nLast error:\n"
SEGMENT = f"{NCCL}Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)"
FULL = "No space left on device (28)"


@pytest.mark.parametrize(("text", "kind", "fix"), [
    (f"{SEGMENT}, error: {FULL}", "shared-memory", "--shm-size"),
    (SEGMENT, "shared-memory", "--shm-size"),
    (f"{NCCL}Error: failed to extend /dev/shm/nccl-a to 9637892 bytes", "shared-memory", "--shm-size"),
    (f"unable to write to file </torch_31_4159_0>: {FULL}", "shared-memory", "--shm-size"),
    ("Bus error. It is possible that dataloader's workers are out of shared memory.", "shared-memory", "--shm-size"),
    (f"/data/weights.npz: {FULL}", "disk-full", "Free some space"),
    (f"{NCCL}Cuda failure 2 'out of memory'", "out-of-memory", "ran out of memory"),
    (NCCL + "socketStartConnect failed. " * 40, "worker-error", NCCL_FIX),
    ("NCCL: unhandled cuda error\n [[{{node CollectiveReduceV2}}]]", "worker-error", NCCL_FIX),
])  # fmt: skip
def test_shared_memory_the_disk_and_nccl_each_get_their_own_advice(text, kind, fix):
    failed = failure_of(RuntimeError(text))
    assert failed.kind == kind and fix in failed.message


@pytest.mark.parametrize("text", ["No such file: /dev/shm/data/a.jpg", "out of resource: shared memory, Required: 9"])
def test_other_mentions_of_shared_memory_are_passed_on(text):
    assert failure_of(RuntimeError(text)).message == f"RuntimeError: {text}"


def test_each_exchange_of_the_hardware_test_begins_with_a_time_limit(monkeypatch):
    events, before = [], []
    monkeypatch.setattr(hardware, "all_reduces", lambda *_: [before.append(events[-1])])
    work = HardwareWork(tests=[], precisions=[[]] * 3, free_bytes=[2**30] * 3, all_reduce=True)
    devices = Devices(kind="cpu", name="", replicas=3)
    job = ProcessJob(kind="hardware", config=ProcessConfig(peer_timeout=7), devices=devices, run_dir="", hardware=work)
    replicas = SimpleNamespace(first=0, count=3, barrier=lambda: None)
    hardware.run(SimpleNamespace(devices=lambda _: []), job, replicas, Channel(events.append))
    assert len(before) == 6
    assert {(type(event), event.code, event.limit_seconds) for event in before} == {(Phase, "all_reduce", 7)}
    assert before[-1].name.endswith("devices 0, 2")


def test_custom_code_that_runs_out_of_memory_is_not_called_bad_input():
    with pytest.raises(RuntimeError) as raised, refusing_errors("Cannot load the model"):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 281474976710656 bytes.")
    assert failure_of(raised.value).kind == "out-of-memory"
