"""`gpubench hardware` on a simulated server of MI300X cards."""

import json

import pytest

from gpubench.analysis.hardware.cards import rated_flops
from gpubench.hardware_report import PcieLink
from gpubench.system import pci

# bf16 is ml-engineering's, and fp32 and memory are pass marks of AMD's acceptance guide. fp16 is taken to be as bf16,
# tf32 half of it, and copies as an H100's on the same link.
PUBLISHED = {"fp32": 94.1, "tf32": 334, "fp16": 668, "bf16": 668, "memory": 3885}
PUBLISHED |= {"host_to_device": 46.3, "device_to_host": 50.4}
BUS = {2: 47.7, 4: 3 * 47.7, 8: 312.9}  # GB/s; four cards are taken to use three links as a pair uses one
BURN = ["--burn-in", "30s"]


@pytest.fixture
def server(hardware):
    def run(*flags, scale=1, bus_scale=1, figures=PUBLISHED, **changes):
        bus = {count: rate * bus_scale for count, rate in BUS.items()}
        script = {"NAME": "AMD Instinct MI300X", "figures": {test: rate * scale for test, rate in figures.items()}}
        result = hardware("--json", *flags, **script | {"bus": bus} | changes)
        assert "nvidia" not in result.stdout.split('"devices"')[1].lower() and "NVLink" not in result.stdout
        return result.exit_code, json.loads(result.stdout)

    return run


def causes(report):
    found = {at: [cause["code"] for cause in card["causes"]] for at, card in enumerate(report["devices"])}
    found["machine"] = [cause["code"] for cause in report["causes"]]
    return {at: " ".join(codes) for at, codes in found.items() if codes}


def verdicts(report):
    return {figure["verdict"] for card in report["devices"] for figure in card["tests"]}


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("scale", [1, 0.85])  # a best run is more than a card sustains
def test_an_mi300x_at_its_published_figures_is_ok(server, count, scale):
    code, report = server(*BURN, COUNT=count, scale=scale, bus_scale=scale)
    assert (code, report["verdict"], report["engine"], causes(report)) == (0, "ok", "torch", {})
    assert verdicts(report) == {"ok"}
    large = [summed["verdict"] for summed in report["all_reduce"] if summed["bytes"] > 2**26]
    assert large == ["ok"] * {1: 0, 2: 1, 8: 9}[count]


@pytest.mark.parametrize("count", [1, 2, 8])
def test_at_half_of_them_it_is_slow(server, count):
    code, report = server(COUNT=count, scale=0.5, bus_scale=0.5)
    slow = {test["precision"] or test["test"] for test in report["devices"][0]["tests"] if test["verdict"] == "slow"}
    assert (code, report["verdict"]) == (3, "slow") and slow >= {"fp32", "fp16", "bf16", "memory"}
    assert {summed["verdict"] for summed in report["all_reduce"] if summed["bytes"] > 2**26} <= {"slow"}


@pytest.mark.parametrize(("card", "figures"), [
    ({"NAME": "AMD Instinct MI325X", "MIB": 262128}, {"fp16": 785, "bf16": 785, "memory": 4400}),
    ({"NAME": "AMD Instinct MI355X", "MIB": 294896, "GFX": 0x950}, {"fp16": 1565, "bf16": 1565, "memory": 5900}),
    ({"NAME": "Radeon RX 7900 XTX", "MIB": 24560, "GFX": 0x1100}, {"fp32": 25, "fp16": 88, "bf16": 99, "memory": 750}),
])  # fmt: skip
def test_the_other_cards_are_ok_at_their_published_arithmetic_and_slow_at_half(server, card, figures):
    reports = [server(COUNT=1, figures=PUBLISHED | figures, scale=scale, **card)[1] for scale in (1, 0.5)]
    assert [report["verdict"] for report in reports] == ["ok", "slow"]
    assert [report["devices"][0]["tests"][-4]["verdict"] for report in reports] == ["ok", "slow"]  # bf16


# The knobs number cards as amdsmi does, and the worker and the report as HIP does: 0 is 3.
@pytest.mark.parametrize(("changes", "verdict", "expected", "advice"), [
    ({"WATTS_0": 400, "matmul": {3: 0.7}}, "slow", {3: "power-limit"}, "set --gpu 0000:10:00.0 --power-cap 750"),
    ({"HOT_PERCENT_1": 60, "matmul": {2: 0.6}}, "slow", {2: "heat"}, "71 °C"),
    ({"PROCHOT_PERCENT_1": 60}, "slow", {2: "heat"}, "fans"),
    ({"WIDTH_0": 4, "copies": {3: 0.25}}, "slow", {3: "narrow-link"}, "x4, not x16"),
    ({"SPEED_0": 8000, "copies": {3: 0.25}}, "slow", {3: "old-link"}, "PCIe 3, not 5"),
    ({"BUSY_2": 1, "matmul": {1: 0.5}}, "unknown", {1: "other-process"}, "amd-smi process"),
    ({"matmul": {1: 0.6}}, "slow", {1: "unexplained"}, "another version of ROCm"),
    ({"NEW_ERRORS_3": 2}, "faulty", {0: "memory-errors"}, "amd-smi metric"),
    ({"OLD_ERRORS_3": 5000}, "faulty", {0: "earlier-memory-errors"}, "amd-smi reset"),
    ({"PAGE_3": 1}, "faulty", {0: "remapping-pending"}, "amd-smi reset"),
    ({"PAGE_3": 2}, "faulty", {0: "memory-errors"}, "amd-smi metric"),
    ({"LINKS_DOWN_3": 1}, "slow", {0: "dead-nvlink"}, "xGMI is down on 1 of its links"),
    ({"links": {2: 0.4}}, "slow", {2: "slow-link"}, "amd-smi xgmi"),
    ({"bus_scale": 0.3}, "slow", {"machine": "no-nvlink"}, "too slow for xGMI"),
    ({"SPLIT": 1, "scale": 0.25, "figures": PUBLISHED | {"host_to_device": 200}}, "unknown", {}, "MI300X QPX"),
    ({"NAME": "AMD Instinct MI250X", "GFX": 0x90A, "links": {"[0, 1]": 4, "[2, 3]": 4}}, "unknown", {}, "xgmi"),
    ({"NAME": "AMD Instinct MI300X VF"}, "ok", {}, "VF"),
])  # fmt: skip
def test_each_fault_gets_its_verdict_and_amds_advice(server, changes, verdict, expected, advice):
    _, report = server(**changes)
    assert (report["verdict"], causes(report)) == (verdict, expected)
    assert advice in json.dumps(report, ensure_ascii=False)


def test_the_switch_inside_a_card_is_not_taken_for_its_slot(server, monkeypatch):
    monkeypatch.setattr(pci, "route", lambda bus_id: [PcieLink(5, 16), PcieLink(4, 16)])
    _, report = server(COUNT=1, SPEED_0=16000, copies={0: 0.5})
    assert (report["verdict"], causes(report)) == ("ok", {0: "older-host"})


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_a_variable_chooses_the_cards(server, monkeypatch, variable):
    monkeypatch.setenv(variable, "3,1")
    assert [card["bus_id"] for card in server()[1]["devices"]] == ["0000:10:00.0", "0000:30:00.0"]


@pytest.mark.parametrize(("name", "precision", "tflops"), [
    ("AMD Instinct MI300X", "bf16", 1307),
    ("AMD Instinct MI300X", "fp32", 653.7),
    ("AMD Instinct MI355X", "fp32", None),  # it builds TF32 from bf16, at no stated rate
    ("AMD Radeon RX 7900 XTX", "fp32", 61.4),
    ("AMD Instinct MI300X CPX", "bf16", None),
    ("AMD Instinct MI300A", "bf16", None),
])  # fmt: skip
def test_mfu_is_a_share_of_amds_rating(name, precision, tflops):
    assert rated_flops(name, precision, tf32=True) == (tflops and tflops * 1e12)
