"""`gpubench hardware` on a simulated server of four H100s."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench import api
from gpubench.errors import UsageError
from gpubench.execution.hardware import measure
from gpubench.execution.launch.device_locks import hold_devices
from gpubench.options import AGE, BURN_IN
from gpubench.result import Notice
from gpubench.storage.hardware_reports import load_report
from gpubench.storage.runs.store import RunStore

BURN = ["--burn-in", "30s"]
UNKNOWN = "NVIDIA X1"
BRIDGED = {"NAME": UNKNOWN, "BRIDGE_2": 1, "BRIDGE_3": 1}
ALL = range(4)
PCIE = {
    "NAME": "NVIDIA H100 PCIe",
    "NO_NVLINK": 1,
    "figures": {"fp32": 35, "tf32": 250, "fp16": 480, "bf16": 490, "memory": 1800},
}
H20 = {"NAME": "NVIDIA H20", "COUNT": 8, "MIB": 97871, "NVLINKS": 18}
T4 = {"NAME": "Tesla T4", "COUNT": 1, "MIB": 15360, "CAPABILITY": 75, "WATTS": 70, "DEFAULT_WATTS": 70}
T4 |= {"GENERATION": 3, "HOST_GENERATION": 3}
T4["figures"] = {"fp32": 3.6, "fp16": 24, "memory": 240, "host_to_device": 12, "device_to_host": 12}
AT_X8 = {"NAME": "NVIDIA GeForce RTX 4090", "COUNT": 2, "MIB": 24564, "CAPABILITY": 89, "NO_NVLINK": 1}
AT_X8 |= {"GENERATION": 4, "HOST_GENERATION": 4, "WIDTH": 8, "MAX_WIDTH": 8, "links": {0: 0.025}}
AT_X8["figures"] = {"fp32": 54, "tf32": 86, "fp16": 168, "bf16": 170, "memory": 920}
AT_X8["figures"] |= {"host_to_device": 13.1, "device_to_host": 13.1}


def each(value, count=4):
    return dict.fromkeys(range(count), value)


def stored():
    return [load_report(file) for file in RunStore(Path(os.environ["GPUBENCH_RUNS_DIR"])).files("hardware")]


@pytest.mark.parametrize(("flags", "changes", "verdict", "causes"), [
    (BURN, {}, "ok", {}),
    ([], {"WIDTH_2": 4, "copies": {2: 0.25}}, "slow", {2: "slow narrow-link"}),
    ([], {"WIDTH_2": 4, "copies": dict.fromkeys(ALL, 0.2), "pinned": False}, "slow", {2: "slow narrow-link"}),
    ([], {"copies": dict.fromkeys(ALL, 0.2), "pinned": False}, "ok", {}),
    ([], {"GENERATION_1": 4, "copies": {1: 0.5}}, "slow", {1: "slow old-link"}),
    ([], {"COUNT": 1, "GENERATION_0": 4, "HOST_GENERATION_0": 4, "copies": {0: 0.5}}, "ok", {0: "ok older-host"}),
    ([], {"copies": {1: 0.4}}, "slow", {1: "slow slow-copies"}),
    ([], {"THROTTLE_3": 0x48, "matmul": {3: 0.5}}, "slow", {3: "slow heat"}),
    (BURN, {"COUNT": 1, "THROTTLE_0": 0x20, "fades_to": {0: 0.85}}, "slow", {0: "slow heat"}),
    (BURN, {"COUNT": 1, "fades_to": {0: 0.85}}, "ok", {}),
    (["--burn-in", "10m"], {"COUNT": 1, "drops_at": 20}, "slow", {0: "slow unexplained"}),
    (BURN, {"COUNT": 1, "THROTTLE_0": 0x80}, "slow", {0: "slow power-brake"}),
    ([], {"THROTTLE_3": 0x88, "matmul": {3: 0.3}}, "slow", {3: "slow power-brake"}),
    ([], {"WATTS_0": 400, "matmul": {0: 0.8}}, "slow", {0: "slow power-limit"}),
    ([], {"BUSY_1": 1, "matmul": {1: 0.5}}, "unknown", {1: "unknown other-process"}),
    (BURN, {"BUSY_1": 1, "links": {1: 0.1}, "fades_to": {1: 0.5}}, "unknown", {1: "unknown other-process"}),
    ([], {"BUSY_1": 1, "wrong": [1, "memory"]}, "faulty", {1: "faulty wrong-results other-process"}),
    ([], {"matmul": {1: 0.6}}, "slow", {1: "slow unexplained"}),
    ([], {"NAME": UNKNOWN, "memory": {1: 0.6}}, "slow", each("unknown") | {1: "slow unexplained"}),
    ([], {"NAME": UNKNOWN, "COUNT": 8, "matmul": each(0.1, 8), "memory": each(0.1, 8)}, "unknown", each("unknown", 8)),
    ([], {"NAME": UNKNOWN, "WIDTH": 1, "copies": each(0.06)}, "slow", each("slow narrow-link")),
    ([], {"COUNT": 2, "MIB": 40960, "matmul": each(0.35)}, "unknown", each("unknown other-memory", 2)),
    ([], {"COUNT": 2, "matmul": {0: 0.5, 1: 0.5}}, "slow", {0: "slow unexplained", 1: "slow unexplained"}),
    ([], {"NAME": UNKNOWN, "COUNT": 1}, "unknown", {0: "unknown"}),
    ([], {"wrong": [2, "matmul"]}, "faulty", {2: "faulty wrong-results"}),
    (BURN, {"wrong": [3, "burn_in"]}, "faulty", {3: "faulty wrong-results"}),
    ([], {"NEW_ERRORS_1": 2}, "faulty", {1: "faulty memory-errors"}),
    ([], {"REMAP_FAILED_1": 1}, "faulty", {1: "faulty memory-errors"}),
    ([], {"OLD_ERRORS_1": 2}, "faulty", {1: "faulty earlier-memory-errors"}),
    ([], {"REMAP_PENDING_1": 1}, "faulty", {1: "faulty remapping-pending"}),
    ([], {**T4, "PAGE_PENDING": 1}, "faulty", {0: "faulty remapping-pending"}),
    ([], {"THROTTLE": 0x88, "matmul": each(0.82)}, "slow", each("slow power-brake")),
    ([], {"THROTTLE": 0x48, "CELSIUS": 95, "matmul": each(0.82)}, "slow", each("slow heat")),
    ([], {"XID_0": 79, "XID_1": 74, "XID_2": 13}, "faulty", {0: "faulty xid", 1: "slow xid", 2: "ok xid"}),
    ([], {"NVLINKS": 18, "NVLINKS_DOWN_1": 1}, "slow", {1: "slow dead-nvlink"}),
    ([], {"NVLINKS": 18, "NVLINKS_DOWN_1": 18}, "slow", {1: "slow dead-nvlink"}),
    ([], {"NVLINKS": 18, "NVLINKS_DOWN": 18, "COUNT": 1}, "ok", {}),
    ([], {**PCIE, "NVLINKS": 12, "NVLINKS_DOWN": 12, "NVLINKS_DOWN_0": 8, "NVLINKS_DOWN_1": 8}, "ok", {}),
    ([], {**PCIE, "NVLINKS": 4, "NVLINKS_LOST_3": 1}, "slow", {3: "slow dead-nvlink"}),
    ([], {"COUNT": 7}, "unknown", {"machine": "missing-card"}),
    (["--gpus", "7"], {"COUNT": 8}, "ok", {}),
    ([], {"COUNT": 7, "links": each(0.2, 7)}, "slow", {"machine": "no-nvlink missing-card"}),
    ([], {**PCIE, "links": each(0.0005)}, "slow", {"machine": "slow-link"}),
    ([], {**PCIE, "links": each(0.03)}, "ok", {}),
    ([], {**H20, "links": each(15 / 360, 8)}, "slow", each("unknown", 8) | {"machine": "no-nvlink"}),
    ([], {**H20, "NVLINKS": 0, "links": each(15 / 360, 8)}, "slow", each("unknown", 8) | {"machine": "no-nvlink"}),
    ([], H20, "unknown", each("unknown", 8)),
    ([], AT_X8, "ok", each("ok narrow-slot", 2)),
    ([], {"WIDTH_2": 8, "MAX_WIDTH_2": 8, "copies": {2: 0.5}}, "ok", {2: "ok narrow-slot"}),
    ([], {"COUNT": 8, "copies": each(14.2 / 52, 8)}, "ok", each("ok hidden-uplink", 8)),  # AWS's p5
    ([], T4, "ok", {}),
    ([], {**T4, "WIDTH": 8, "copies": {0: 0.5}}, "ok", {0: "ok narrow-slot"}),
    ([], {**T4, "matmul": {0: 0.5}}, "slow", {0: "slow power-cap"}),
    ([], {"links": {2: 0.4}}, "slow", {2: "slow slow-link"}),
    ([], {"links": {2: 0.05}, "BRIDGE_2": 1}, "slow", {2: "slow slow-link"}),
    ([], {"links": {"[1, 2]": 0.4}}, "slow", {"machine": "slow-link"}),
    ([], {"links": dict.fromkeys(ALL, 0.1)}, "slow", {"machine": "no-nvlink"}),
    ([], {**BRIDGED, "links": {"[1, 2]": 0.1, "[3, 0]": 0.1}}, "unknown", each("unknown")),
    ([], {"wrong_sums": 1}, "faulty", {1: "faulty wrong-sum"}),
])  # fmt: skip
def test_each_fault_gets_its_verdict_cause_and_exit_code(hardware, flags, changes, verdict, causes):
    result = hardware("--json", *flags, **changes)
    report = json.loads(result.stdout)
    found = {
        at: " ".join([device["verdict"], *(cause["code"] for cause in device["causes"])])
        for at, device in enumerate(report["devices"])
    } | {"machine": " ".join(cause["code"] for cause in report["causes"])}
    assert {where: text for where, text in found.items() if text not in ("ok", "")} == causes
    assert (report["verdict"], result.exit_code) == (verdict, 3 if verdict in ("slow", "faulty") else 0)


def test_the_json_has_its_documented_keys_and_the_link_as_it_was_under_load(hardware):
    report = json.loads(hardware("--json", "--gpu-ids", "3,1").stdout)
    assert {"format", "id", "started_at", "engine", "machine"} < set(report) and report["burn_in"] is None
    assert [device["uuid"][:5] for device in report["devices"]] == ["GPU-3", "GPU-1"]
    first = report["devices"][0]
    bf16 = {"test": "matmul", "precision": "bf16", "value": 790, "unit": "TFLOP/s", "rated": 989.5, "verdict": "ok"}
    assert bf16.items() < first["tests"][3].items() and first["tests"][3]["expected_low"] == pytest.approx(613.49)
    assert (first["state"]["pcie_generation"], first["state"]["peak_temperature_celsius"]) == (5, 69)


def test_replicas_on_a_cpu_are_unknown(hardware):
    result = hardware("--json", "--cpu-replicas", "3", "--burn-in", "5s", matmul={1: 0.1}, links={1: 0.1})
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"], report["burn_in"]["wrong_results"]) == (0, "unknown", 0)
    assert {test["test"] for test in report["devices"][2]["tests"]} == {"matmul", "memory"}


def test_ctrl_c_keeps_a_burn_in_so_far(hardware):
    result = hardware("--burn-in", "10m", signal="second-20")
    [report] = stored()
    assert (result.exit_code, report.status, report.verdict, report.burn_in.seconds) == (130, "interrupted", "ok", 20)
    assert "Interrupted" in result.stdout
    assert all(stage in result.stderr for stage in ("Testing devices", "all-reduce", "Burn-in"))


def test_what_is_saved_during_a_burn_in_is_not_ok_because_the_machine_may_go_down(hardware, monkeypatch):
    saved = []
    monkeypatch.setattr(measure, "save_report", lambda report, _: saved.append(report))
    hardware("--burn-in", "130s")
    seen = [(report.burn_in.seconds, report.status, report.verdict) for report in saved]
    assert seen == [*((seconds, "running", "unknown") for seconds in (1, 61, 121)), (130, "ok", "ok")]


def test_a_wrong_result_is_named_while_the_burn_in_goes_on_and_outranks_the_workers_death(hardware):
    result = hardware("--burn-in", "10m", wrong=[2, "burn_in"], die="second-9")
    assert result.exit_code == 3 and "wrong results on device 2" in result.stderr
    assert "In the burn-in, after 9 s" in stored()[0].error.message


def test_the_cards_beside_a_lost_one_can_be_tested_by_name(hardware):
    result = hardware("--gpu-ids", "0,1", LOST_2=1)
    assert result.exit_code == 0 and "cannot read GPU 2" in result.stdout


@pytest.mark.parametrize(("ending", "exit_code", "status"), [("signal", 130, "interrupted"), ("die", 1, "failed")])
def test_tests_that_are_cut_short_keep_their_figures_and_are_never_ok(hardware, ending, exit_code, status):
    assert hardware(**{ending: "start"}).exit_code == exit_code and not stored()
    assert hardware(COUNT=1, **{ending: "first-device"}).exit_code == exit_code
    [report] = stored()
    assert (report.status, report.verdict, len(report.devices[0].tests)) == (status, "unknown", 7)


def test_a_hanging_all_reduce_names_its_devices_and_what_to_try(hardware):
    result = hardware(hangs=[1, 2], limit=1)
    [report] = stored()
    assert (result.exit_code, report.status, report.verdict, report.error.kind) == (1, "failed", "unknown", "hang")
    assert "all-reduce of [1, 2]" in report.error.message and "NCCL_P2P_DISABLE=1" in report.error.message
    assert "-timeout" not in report.error.message  # hardware has no such flag


def test_another_makers_gpu_is_refused_unless_the_cpu_is_asked_for(hardware, monkeypatch, tmp_path):
    monkeypatch.setattr("gpubench.system.gpus.AMD_DEVICE", tmp_path)
    refused = hardware("--burn-in", "1m", COUNT=0)
    assert (refused.exit_code, stored()) == (2, []) and "AMD GPU" in refused.stderr and "--gpus cpu" in refused.stderr
    assert hardware("--gpus", "cpu", COUNT=0).exit_code == 0


def test_a_busy_host_is_warned_of(hardware, monkeypatch):
    monkeypatch.setattr("gpubench.system.monitor.summary.host_notices", lambda *_: [Notice("busy-host", "Busy.")])
    assert "Warning: Busy." in hardware().stdout
    assert [notice.code for notice in stored()[0].warnings] == ["busy-host"]


def test_quiet_prints_only_trouble(hardware):
    assert hardware("--quiet").output == ""
    assert "nvidia-smi -i 00000000:11:00.0 -pl 700" in hardware("--quiet", WATTS_1=300, matmul={1: 0.6}).stdout


@pytest.mark.parametrize(("flags", "changes", "words"), [
    (["--gpus", "8"], {}, "This machine has 4"),
    (["--gpus", "all"], {"COUNT": 0}, "no GPU"),
    ([], {"LOST_2": 1}, "cannot read GPU 2"),
    ([], {"FREE_MIB_2": 900}, "has 900 MiB free"),
    (["--cpu-replicas", "0"], {}, "at least 1"),
    (["--engine", "jax"], {}, "--engine"),
    *((["--burn-in", text], {}, "--burn-in must be") for text in ("10", "", "0s", "-5m", "1,5h", "9d", "10ms", "nan")),
])  # fmt: skip
def test_bad_input_is_refused_before_a_worker_starts(hardware, tmp_path, flags, changes, words):
    result = hardware("--json", *flags, **changes)
    assert (result.exit_code, result.stdout) == (2, "") and words in result.stderr
    assert not (tmp_path / "loaded").exists()


@given(st.integers(0, 47), st.integers(0, 59), st.integers(1, 59), st.sampled_from(["", " "]))
def test_a_duration_is_the_sum_of_its_parts(hours, minutes, seconds, gap):
    text = f"{hours}h{gap}{minutes}{gap}MIN{seconds}s"
    assert BURN_IN(text).total_seconds() == AGE(text).total_seconds() == 3600 * hours + 60 * minutes + seconds


def test_every_duration_takes_units_in_words_and_m_is_minutes_only_where_months_cannot_be_meant():
    assert BURN_IN("2hours") == AGE("2 Hours") == AGE("7200sec") == BURN_IN("120M") == AGE(".5h90min")
    with pytest.raises(UsageError, match="minutes or months"):
        AGE("1w6M")


def test_it_waits_for_a_card_that_a_run_holds(hardware):
    with hold_devices(["GPU-11111111-1111-1111-1111-111111111111"], timeout=0, progress=print):
        assert "is in use" in hardware("--lock-timeout", "0").stderr
        assert hardware("--lock-timeout", "0", "--gpu-ids", "0,2").exit_code == 0


def test_the_api_returns_the_report_that_is_stored_and_a_slow_card_raises_nothing(hardware):
    assert hardware("--quiet", matmul={"1": 0.5}).exit_code == 3  # the server stays as this has scripted it
    [report] = api.run("hardware", gpus=2, burn_in="2s")
    assert [device["verdict"] for device in report["devices"]] == ["ok", "slow"]
    assert report["burn_in"]["asked_seconds"] == 2
    assert api.compare(report["id"], report["id"])["figures"]


def test_the_api_raises_for_bad_flags_and_for_tests_that_died(hardware):
    for flags in ({"burn_in": 60}, {"full": "yes"}, {"model": "cnn"}):
        with pytest.raises(api.UsageError, match=r"--burn-in|--full|--model"):
            api.run("hardware", **flags)
    assert hardware("--quiet", die="first-device").exit_code == 1
    with pytest.raises(api.RunError, match="exited with code 7"):
        api.run("hardware")
