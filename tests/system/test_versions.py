"""What pip has installed for CUDA 12 and 13: what is recorded, what TensorFlow is shown, and what clashes."""

import os
import sys
from datetime import timedelta

import pynvml
import pytest
from msgspec.structs import replace

from gpubench.analysis.attempts import changes
from gpubench.analysis.history.check import judge
from gpubench.analysis.history.judgement import Rules
from gpubench.analysis.history.series import key_of
from gpubench.machine_info import Machine
from gpubench.result import Attempt, Failure
from gpubench.storage.runs.history import History
from gpubench.system import nvml
from gpubench.system.cuda_paths import clashing_libraries, worker_environment
from gpubench.system.doctor import explain_failure
from gpubench.system.gpus import choose, discover
from gpubench.system.machine import describe
from tests.nights import START, night, steady
from tests.system.cards import inventory

# Each wheel's version and its folder in `nvidia`.
CUDA_12 = {
    "nvidia-cublas-cu12": ("12.8.4", "cublas"),
    "nvidia-cudnn-cu12": ("9.25.0", "cudnn"),
    "nvidia_nccl_cu12": ("2.31.0", "nccl"),
}
CUDA_13 = {
    "nvidia-cuda-runtime": ("13.0.96", "cu13"),
    "nvidia-cublas": ("13.1.1", "cu13"),
    "nvidia-cudnn-cu13": ("9.24.0", "cudnn"),
    "nvidia-nccl-cu13": ("2.30.7", "nccl"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Returns a function that installs made-up wheels, where pip has installed nothing else."""

    def write(wheels):
        for name, (version, folder) in wheels.items():
            (tmp_path / "nvidia" / folder / "lib").mkdir(parents=True, exist_ok=True)
            (info := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.setattr(sys, "path", [str(tmp_path), *(one for one in sys.path if "-packages" not in one)])

    return write


@pytest.mark.parametrize(("wheels", "expected"), [
    (CUDA_12, [None, "12.8.4", "9.25.0", "2.31.0"]),
    (CUDA_13, ["13.0.96", "13.1.1", "9.24.0", "2.30.7"]),
    (CUDA_12 | CUDA_13, ["13.0.96", "12.8.4 or 13.1.1", "9.25.0 or 9.24.0", "2.31.0 or 2.30.7"]),
])  # fmt: skip
def test_the_libraries_of_either_cuda_are_recorded(install, wheels, expected):
    install(wheels)
    versions = describe(inventory(), {}).versions
    assert [versions.get(name) for name in ("cuda", "cublas", "cudnn", "nccl")] == expected


@pytest.mark.parametrize(("wheels", "folders", "clashing"), [
    (CUDA_12, ["cublas", "cudnn", "nccl", "system"], []),
    (CUDA_13, ["system"], []),
    (CUDA_12 | CUDA_13, ["cublas", "system"], ["cudnn", "nccl"]),
])  # fmt: skip
def test_tensorflow_is_never_pointed_at_cuda_13(install, wheels, folders, clashing):
    install(wheels)
    path = worker_environment({"LD_LIBRARY_PATH": "/system/lib"}, ["GPU-a"])["LD_LIBRARY_PATH"]
    assert [entry.split("/")[-2] for entry in path.split(os.pathsep)] == folders
    assert clashing_libraries() == clashing
    advice = explain_failure(Failure("device", "No GPU.", "gpus-unseen"), inventory(), {}, "torch")
    assert ("environment for each engine" in advice) == bool(clashing)


def test_a_rocm_build_of_pytorch_shows_that_a_gpu_was_expected(driver, install, monkeypatch, tmp_path):
    driver(INIT=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(nvml, "CONTROL_DEVICE", tmp_path / "nvidiactl")
    install({"torch": ("2.11.0+rocm7.2", "none")})
    [notice] = choose(discover({}), "auto", None)[1]
    assert notice.code == "cpu-fallback" and "ROCm" in notice.message


def test_the_allocators_settings_are_recorded_and_pytorchs_other_variables_are_not():
    kept = dict.fromkeys(["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"], "expandable_segments:True")
    assert describe(inventory(), kept | {"TORCH_HUB_TOKEN": "hush"}).environment == kept


@pytest.mark.parametrize(("rate", "verdict"), [(1000, "ok"), (900, "slower")])
def test_a_night_that_records_more_is_judged_in_the_old_series(rate, verdict):
    past, newest = steady(20), night(20, rate)
    recorded = {"versions": newest.machine.versions | {"nccl": "2.30.7"}, "environment": {"PYTORCH_ALLOC_CONF": "a:b"}}
    newest = replace(newest, machine=replace(newest.machine, **recorded), tuning={"nccl_version": "2.30.7"})
    [judged] = judge(History([*past, newest], []), (), Rules(), START + timedelta(days=20)).judgements
    assert (key_of(newest), judged.verdict) == (key_of(past[0]), verdict)


@pytest.mark.parametrize(("before", "expected"), [({}, []), ({"nccl": "2.29"}, ["nccl 2.29, then 2.30"])])
def test_a_version_that_was_not_recorded_before_a_resume_has_not_changed(before, expected):
    attempts = [
        Attempt(started_at="", first_step=at, last_step=at + 1, status="ok", wall_seconds=1, machine=machine)
        for at, machine in enumerate([Machine(versions=before), Machine(versions={"nccl": "2.30"})])
    ]
    assert changes(attempts) == expected
