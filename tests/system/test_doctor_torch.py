"""Doctor's findings for PyTorch, from made-up worker reports."""

from importlib import metadata
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpubench.result import Failure
from gpubench.system.doctor import Facts, explain_failure, findings
from gpubench.system.gpus import Inventory
from tests.system.cards import CARDS, inventory

BUILD = {"cuda_version": "12.8", "cuda_compute_capabilities": ["sm_75", "sm_90", "sm_100"]}
PASSED = {"operations": None, "compile": None, "all_reduce": None}
HEALTHY = {"torch": "2.13.0", "cuda_build": True, "build": BUILD, "gpus": [{}] * 4, "checks": PASSED}


@pytest.mark.parametrize(("capability", "changes", "expected", "words"), [
    ("8.0", {}, {}, "is a CUDA 12.8 build"),
    ("8.0", {"cuda_build": False, "gpus": []}, {"cpu-only-build": "failed"}, "pip uninstall torch"),
    ("8.0", {"build": {"cuda_version": "13.0"}, "gpus": []}, {"driver-too-old": "failed"}, "580.65.6"),
    ("8.0", {"gpus": [], "log_tail": "CUDA initialization: odd"}, {"gpus-unusable": "failed"}, "odd"),
    ("8.0", {"error": "signal 4", "torch": None, "gpus": []}, {"torch-broken": "failed"}, "import torch"),
    ("8.0", {"error": "no peers", "checks": {}}, {"torch-broken": "failed"}, "no peers"),
    ("8.0", {"checks": PASSED | {"compile": "no g++"}}, {"compile": "warning"}, "--no-compile"),
    ("8.0", {"error": "hung", "stage": "compile", "checks": {}}, {"compile": "failed"}, "hung"),
    ("8.0", {"checks": PASSED | {"all_reduce": "got 11"}}, {"all-reduce": "failed"}, "NCCL_DEBUG"),
    ("7.0", {}, {"card-too-old": "failed"}, "7.5 to 10.0"),
    ("12.0", {"checks": {"operations": "no kernel"}}, {"card-too-new": "failed", "operations": "failed"}, "newer CUDA"),
])  # fmt: skip
def test_each_fault_is_told_apart_in_pytorchs_own_terms(capability, changes, expected, words):
    cards = [replace(card, compute_capability=capability) for card in CARDS]
    found = findings(Facts(inventory(cards), cards, HEALTHY | changes, engine="torch"))
    assert {one.code: one.state for one in found if one.state != "ok"} == expected
    assert words in str(found) and not any(word in str(found) for word in ("TensorFlow", "XLA", "--all-reduce"))


@pytest.mark.parametrize(("cause", "cuda", "advice"), [
    ("gpus-unseen", "None", "CPU-only build"),
    ("gpus-unseen", "'13.0'", "older than CUDA 13 needs"),
    ("gpus-unseen", "'12.8'", "does not use all"),
    ("compile", "None", "--no-compile"),
    (None, "None", "doctor --engine torch"),
])  # fmt: skip
def test_a_device_error_gets_advice_from_the_installed_build(tmp_path, monkeypatch, cause, cuda, advice):
    (tmp_path / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {cuda}\n")
    wheel = SimpleNamespace(version="2.13.0", locate_file=lambda name: tmp_path / "version.py")
    monkeypatch.setattr(metadata, "distribution", lambda name: wheel)
    assert advice in explain_failure(Failure("device", "Any wording.", cause), inventory(), {}, "torch")


@pytest.mark.parametrize(("version", "build"), [("2.11.0+rocm7.2", {}), ("2.11.0a0+git1", {"hip_version": "7.2"})])
@pytest.mark.parametrize("machine", [Inventory(), inventory()])
def test_a_rocm_build_is_not_called_one_for_the_cpu(version, build, machine):
    probe = {"torch": version, "cuda_build": False, "build": build}
    found = str(findings(Facts(machine, machine.visible, probe, engine="torch")))
    assert "is a ROCm build" in found and "CPU only" not in found and "CPU-only" not in found
