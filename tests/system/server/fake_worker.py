"""Stands in for a worker that tests H100s. $SCRIPT, in JSON, says how each departs from a healthy one."""

import json
import os
import signal
import sys
import time
from pathlib import Path

job, script = json.loads(sys.stdin.buffer.readline()), json.loads(os.environ["SCRIPT"])
assert not {"model", "dataset"} & {*job, *job["config"]}
count, work = job["devices"]["replicas"], job["hardware"]
HEALTHY = {"fp32": 51.9, "tf32": 402, "fp16": 760, "bf16": 790, "memory": 2950}
HEALTHY |= {"host_to_device": 52, "device_to_host": 53} | script.get("figures", {})


def send(kind, **fields):
    os.write(int(sys.argv[1]), json.dumps({"type": kind, **fields}).encode() + b"\n")


def share(what, device):
    return script.get(what, {}).get(str(device), 1)


def ends_after(stage):
    if script.get("signal") == stage:
        time.sleep(0.3)
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    if script.get("die") == stage:
        sys.exit(7)


def test_devices():
    for device in range(count):
        for test in work["tests"]:
            is_copy = test.count("_to_")
            for precision in work["precisions"][device] if test == "matmul" else [None]:
                send("KernelStarted", device=device, test=test)
                found = {"test": test, "precision": precision, "unit": "TFLOP/s" if precision else "GB/s"}
                found["value"] = HEALTHY[precision or test] * share("copies" if is_copy else test, device)
                found["wrong"] = script.get("wrong") == [device, test]
                found["pinned"] = script.get("pinned", True) if is_copy else None
                send("KernelMeasured", device=device, figure=found)
        ends_after("first-device")


def all_reduce():
    ring = [[device, (device + 1) % count] for device in range(count)] if count > 2 else []
    trials = [(list(range(count)), 2**power) for power in (12, 16, 20, 24, 28)] + [(pair, 2**28) for pair in ring]
    for devices, size in trials:
        send("Phase", name=f"Testing the all-reduce of {devices}", code="all_reduce", limit_seconds=script.get("limit"))
        if script.get("hangs") == devices:
            time.sleep(60)
        shares = [share("links", device) for device in devices] + [share("links", devices)]
        rate = script.get("bus", {}).get(str(len(devices)), 360) * 1e9
        seconds = 2e-5 + size * 2 * (len(devices) - 1) / len(devices) / (rate * min(shares))
        wrong = script.get("wrong_sums") in devices
        bus = size / seconds * 2 * (len(devices) - 1) / len(devices) / 1e9
        found = {"devices": devices, "bytes": size, "seconds": seconds, "bus_gb_per_second": bus, "wrong": wrong}
        send("AllReduceMeasured", exchanges=[found])


def burn_in(total):
    for second in range(1, total + 1):
        rates = [680 * (1 - (1 - share("fades_to", device)) * second / total) for device in range(count)]
        rates = [rate * 0.6 for rate in rates] if second > script.get("drops_at", total) else rates
        wrong = [int(script.get("wrong") == [device, "burn_in"] and second > 2) for device in range(count)]
        moment = {"seconds": second, "tflops": rates, "wrong": wrong, "checked": [second * 100] * count}
        send("BurnInMeasured", **moment)
        ends_after(f"second-{second}")


if job["worker_index"] == 0:
    ends_after("start")
    Path(os.environ["STAND_IN_LOADED"]).touch()
    test_devices()
    if work["all_reduce"]:
        all_reduce()
    burn_in(int(work["burn_in_seconds"]))
send("Finished")
time.sleep(60)
