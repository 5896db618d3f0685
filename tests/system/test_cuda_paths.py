import os
import shutil
import sys

import pytest

from gpubench.engines.tensorflow import installation
from gpubench.result import Failure
from gpubench.system import cuda_paths
from gpubench.system.cuda_paths import missing_compiler_files, worker_environment
from gpubench.system.doctor import explain_failure
from tests.system.cards import inventory


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    """pip's `nvidia` folder, on a machine with no other CUDA."""
    root = tmp_path / "site packages" / "nvidia"
    for name in ("cusolver/lib/a", "cuda_nvcc/bin/ptxas", "cuda_nvcc/nvvm/libdevice/libdevice.10.bc"):
        (root / name).parent.mkdir(parents=True)
        (root / name).touch(0o755)
    others = [entry for entry in sys.path if not os.access(f"{entry}/nvidia", os.F_OK)]
    monkeypatch.setattr(sys, "path", [str(root.parent), *others])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(cuda_paths, "SYSTEM_TOOLKITS", ())
    return root


def test_a_cpu_worker_sees_no_gpu_and_the_callers_variables_stay(nvidia):
    env = {"CUDA_VISIBLE_DEVICES": "0", "A": "b"}
    assert worker_environment(env, []) == {"CUDA_VISIBLE_DEVICES": "-1", "A": "b"}
    assert env["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_gpu_worker_finds_pips_cuda_before_any_other(nvidia):
    env = {"LD_LIBRARY_PATH": "/other", "PATH": "/none", "XLA_FLAGS": "--mine=1"}
    worker = worker_environment(env, ["GPU-b", "GPU-a"])
    assert worker == {
        "CUDA_VISIBLE_DEVICES": "GPU-b,GPU-a",
        "LD_LIBRARY_PATH": f"{nvidia}/cusolver/lib:/other",
        "PATH": f"{nvidia}/cuda_nvcc/bin:/none",
        "XLA_FLAGS": f'--mine=1 --xla_gpu_cuda_data_dir="{nvidia}/cuda_nvcc"',
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    assert worker_environment(worker, ["GPU-b", "GPU-a"]) == worker
    assert missing_compiler_files(worker) == []


@pytest.mark.parametrize("flags", ["--xla_gpu_cuda_data_dir=/mine", "flags.txt"])
def test_the_users_own_xla_folder_or_file_of_flags_is_kept(nvidia, flags):
    assert worker_environment({"XLA_FLAGS": flags}, ["GPU-a"])["XLA_FLAGS"] == flags


def test_missing_compiler_files_are_named(nvidia):
    shutil.rmtree(nvidia / "cuda_nvcc")
    assert missing_compiler_files(worker_environment({"PATH": "/none"}, ["GPU-a"])) == ["ptxas", "libdevice"]


def test_the_one_library_that_will_not_load_is_named(nvidia, driver, stand_in_folder):
    for name in installation.REQUIRED_LIBRARIES:
        shutil.copy(stand_in_folder / "libcuda.so.1", nvidia / f"cusolver/lib/{name}")
    (nvidia / "cusolver/lib/libcusolver.so.11").write_text("cut short")
    message = explain_failure(Failure("device", "", "gpus-unseen"), inventory(), os.environ)
    assert message.startswith("libcusolver.so.11 will not load") and "tensorflow[and-cuda]" in message


def test_capabilities_come_from_the_build_info_or_else_the_wheels_header(tmp_path, monkeypatch):
    header = tmp_path / installation._HEADER
    header.parent.mkdir(parents=True)
    header.write_text('#define TF_CUDNN_VERSION "10"\n#define TF_CUDA_COMPUTE_CAPABILITIES 75, 120\n')
    monkeypatch.setattr(installation, "_wheel_folder", lambda: tmp_path)
    monkeypatch.setattr(installation, "_load_error", lambda *_: "absent")
    found = installation.examine({}, ["GPU-a"], {})
    assert found.capabilities == [(7, 5), (12, 0)]
    build = {"cuda_compute_capabilities": ["sm_60", "compute_90"]}
    assert installation.examine({}, ["GPU-a"], build).capabilities == [(6, 0), (9, 0)]
