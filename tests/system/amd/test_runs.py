"""Planning a run on AMD's cards, and what `doctor` says of them."""

import json

import pytest
from click.testing import CliRunner

from gpubench.cli.main import main
from gpubench.errors import UsageError
from gpubench.execution.hardware.work import precisions_of
from gpubench.planning import engine_choice
from gpubench.planning.plan import resolve, resolve_synthetic
from gpubench.system.doctor import Facts, findings
from gpubench.system.gpus import discover

MLP = {"model": "mlp", "dataset": "digits"}
ROCM = {"cuda_version": None, "hip_version": "7.0", "cuda_compute_capabilities": ["gfx90a", "gfx942"]}


def test_pytorch_is_the_default_on_the_cards_and_not_on_the_cpu(driver, monkeypatch):
    monkeypatch.setattr(engine_choice, "is_installed", lambda package: True)
    engines = [resolve("train", MLP | {"gpus": gpus}).config.engine for gpus in ("auto", "8", "cpu")]
    assert engines == ["torch", "torch", "tensorflow"]  # a night without its cards stays in its series


@pytest.mark.parametrize("command", [["hardware"], ["doctor"], ["synthetic", "--model", "mlp"]])
def test_tensorflow_is_refused(driver, command):
    refused = CliRunner().invoke(main, [*command, "--engine", "tensorflow"])
    assert refused.exit_code == 2
    assert "TensorFlow on AMD's cards. Use --engine torch" in " ".join(refused.stderr.split())


def test_without_pytorch_the_build_for_rocm_is_named(driver, monkeypatch):
    monkeypatch.setattr(engine_choice, "is_installed", lambda package: package != "torch")
    with pytest.raises(UsageError, match=r"PyTorch is not installed.*ROCm") as refusal:
        resolve("train", MLP)
    assert "tensorflow" not in str(refusal.value)


@pytest.mark.parametrize(("architecture", "precisions", "recipe"), [
    (0x942, ["fp32", "tf32", "fp16", "bf16"], "bf16"),
    (0x90A, ["fp32", "fp16", "bf16"], "bf16"),
    (0x1100, ["fp32", "fp16", "bf16"], "bf16"),
    (0x1030, ["fp32"], "fp32"),
    (0x906, ["fp32"], "fp32"),
])  # fmt: skip
def test_precisions_follow_the_architecture(driver, architecture, precisions, recipe):
    driver(GFX=architecture)
    assert precisions_of(discover({}).cards[0]) == precisions
    assert resolve_synthetic({"model": "gpt2"}).config.precision == recipe
    notices = resolve("train", MLP | {"precision": "bf16"}).notices
    assert [notice.code for notice in notices] == ([] if "bf16" in precisions else ["emulated-precision"])


@pytest.mark.parametrize(("knobs", "changes", "expected", "words"), [
    ({}, {}, {}, "loads ROCm and sees 4 x AMD Instinct MI300X"),
    ({}, {"gpus": [], "build": {}}, {"cpu-only-build": "failed"}, "build for your version of ROCm"),
    ({}, {"gpus": [], "build": {"cuda_version": "13.0"}, "cuda_build": True}, {"cpu-only-build": "failed"}, "CUDA 13"),
    ({}, {"gpus": []}, {"gpus-unusable": "failed"}, "rocminfo"),
    ({}, {"checks": {"operations": "No memory"}}, {"operations": "failed"}, "amd-smi"),
    ({"GFX": 0x1103}, {}, {"card-not-built-for": "warning"}, "is a gfx1103"),
    ({"LOST_1": 12}, {}, {"gpu-unreadable": "warning"}, "amd-smi"),
])  # fmt: skip
def test_doctor_tells_each_fault_apart_in_amds_terms(driver, knobs, changes, expected, words):
    driver(**knobs)
    found = discover({})
    probe = {"torch": "2.11.0", "cuda_build": False, "build": ROCM, "gpus": found.visible, "checks": {}} | changes
    said = findings(Facts(found, found.visible, probe, engine="torch"))
    assert {finding.code: finding.state for finding in said if finding.state != "ok"} == expected
    assert words in str(said) and "nvidia" not in str(said).lower()


@pytest.mark.worker
def test_a_pytorch_that_is_not_built_for_rocm_is_named_by_a_run_and_by_doctor(driver):
    driver(COUNT=1)
    run = CliRunner().invoke(main, ["synthetic", "--model", "mlp", "--no-compile"])
    assert run.exit_code == 2 and "build for your version of ROCm" in " ".join(run.stderr.split())
    report = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)
    failed = [finding["code"] for finding in report["findings"] if finding["state"] == "failed"]
    assert (report["engine"], failed) == ("torch", ["cpu-only-build"])
