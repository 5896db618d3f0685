import json

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from gpubench.cli.handlers import doctor
from gpubench.cli.main import main
from gpubench.engine_specs import ENGINES, Installation
from gpubench.machine_info import Machine
from gpubench.result import Failure
from gpubench.system.doctor import Facts, explain_failure, findings
from gpubench.system.driver import DriverFault
from gpubench.system.gpus import Inventory
from tests.system.cards import CARDS, healthy_probe, inventory

NO_DRIVER = Inventory(problem=DriverFault("No driver.", "Install it.", "no-driver"))
AMD = Inventory(problem=DriverFault("This machine has an AMD GPU.", "Use --gpus cpu.", "gpu-unsupported"))
BROKEN = Inventory(problem=DriverFault("Versions differ.", "Reboot."))
WHEEL = Installation(capabilities=[(6, 0), (9, 0)])


def card(capability):
    return inventory([replace(CARDS[0], compute_capability=capability)] * 4)


@pytest.fixture
def run(monkeypatch):
    """Runs the command on a made-up machine; `changes` alter the healthy worker's report."""

    def invoke(machine, *flags, installation=WHEEL, clashing=(), **changes):
        monkeypatch.setattr("gpubench.system.doctor.clashing_libraries", lambda: clashing)
        monkeypatch.setattr(doctor, "probe", lambda chosen, *_: healthy_probe(chosen, **changes))
        monkeypatch.setattr(doctor, "discover", lambda env: machine)
        monkeypatch.setattr(ENGINES["tensorflow"], "installation", lambda *_: installation)
        monkeypatch.setattr(doctor, "describe", lambda *_: Machine(cpu="Test CPU", cores=2))
        return CliRunner().invoke(main, ["doctor", *flags], catch_exceptions=False)

    return invoke


@pytest.mark.parametrize(("machine", "flags", "changes", "exit_code", "expected", "words"), [
    (inventory(), [], {}, 0, {}, "sees 4 x Test GPU"),
    (inventory(), [], {"clashing": ["nccl"]}, 2, {"cuda-wheels-clash": "failed"}, "nvidia-nccl-cu12 and -cu13"),
    (inventory(), ["--gpus", "cpu"], {"clashing": ["nccl"]}, 0, {"cuda-wheels-clash": "warning"}, "each engine"),
    (NO_DRIVER, [], {}, 0, {"no-driver": "note"}, "run on the CPU"),
    (NO_DRIVER, [], {"cuda_build": False}, 0, {"no-driver": "note"}, "CPU-only build"),
    (NO_DRIVER, ["--gpus", "1"], {}, 2, {"no-driver": "failed"}, "Install it"),
    (AMD, [], {"cuda_build": False, "build": {"is_rocm_build": True}}, 0, {"gpu-unsupported": "warning"}, "ROCm build"),
    (AMD, ["--gpus", "1"], {}, 2, {"gpu-unsupported": "failed"}, "--gpus cpu"),
    (BROKEN, [], {}, 2, {"driver-broken": "failed"}, "Reboot"),
    (BROKEN, ["--gpus", "cpu"], {}, 0, {"driver-broken": "warning"}, "Reboot"),
    (inventory(driver="470.57.02"), [], {"gpus": []}, 2, {"driver-too-old": "failed"}, "525.60.13"),
    (inventory([], mask=""), [], {}, 0, {"gpus-hidden": "warning"}, "shows 0 of the driver's 4"),
    (inventory([], mask="-1"), ["--gpus", "all"], {}, 2, {"gpus-hidden": "failed"}, "unset CUDA"),
    (inventory(), ["--gpu-ids", "7"], {}, 2, {"gpus-missing": "failed"}, "no visible GPU"),
    (inventory(), [], {"cuda_build": False, "gpus": []}, 2, {"cpu-only-build": "failed"}, "and-cuda"),
    (inventory(), [], {"gpus": [], "installation": Installation(unloadable={"libcudnn.so.9": "absent"})},
     2, {"cuda-library": "failed"}, "libcudnn.so.9"),
    (inventory(), [], {"gpus": [], "log_tail": "x\nIgnoring visible gpu device 1\ny"},
     2, {"gpus-unusable": "failed"}, "Ignoring visible"),
    (card("12.0"), [], {}, 0, {"card-too-new": "warning"}, "6.0 to 9.0"),
    (card("12.0"), [], {"checks": {"operations": "INVALID_PTX"}},
     2, {"card-too-new": "failed", "operations": "failed"}, "INVALID_PTX"),
    (card("5.2"), [], {"gpus": []}, 2, {"card-too-old": "failed"}, "capability 5.2"),
    (inventory(), [], {"checks": {"xla": "JIT"},
                      "installation": Installation(missing_compiler_files=["ptxas"])},
     2, {"xla-compiler-files": "failed"}, "ptxas"),
    (inventory(), [], {"installation": Installation(missing_compiler_files=["libdevice"])},
     0, {"xla-compiler-files": "warning"}, "nvidia-cuda-nvcc"),
    (inventory(), [], {"checks": {"xla": "odd"}}, 2, {"xla": "failed"}, "--no-xla"),
    (inventory(), [], {"checks": {"all_reduce": "got 11, not 111"}}, 2, {"all-reduce": "failed"}, "P2P"),
    (inventory(), [], {"checks": {"all_reduce": "Unable to load NCCL"}}, 2, {"all-reduce": "failed"}, "and-cuda"),
    (inventory(), [], {"error": "hung", "stage": "all_reduce", "checks": {}},
     2, {"all-reduce": "failed"}, "hung"),
    (inventory(), [], {"error": "signal 4", "gpus": [], "checks": {}},
     2, {"tensorflow-broken": "failed"}, "signal 4"),
])  # fmt: skip
def test_each_fault_is_told_apart_and_has_a_fix(run, machine, flags, changes, exit_code, expected, words):
    result = run(machine, "--json", *flags, **changes)
    report = json.loads(result.stdout)
    trouble = [finding for finding in report["findings"] if finding["state"] != "ok"]
    assert (result.exit_code, report["format"], report["ready"]) == (exit_code, 1, exit_code == 0)
    assert {finding["code"]: finding["state"] for finding in trouble} == expected
    assert words in result.stdout and all(finding["fix"] for finding in trouble)


def test_quiet_prints_only_trouble_and_errors_stay_text(run):
    assert run(NO_DRIVER, "--quiet").output == ""
    shown = run(inventory(), "--quiet", checks={"xla": "[red]\x1b[0m http://me:hush@example.org"}).stdout
    assert "[red]" in shown and "Fix:" in shown and "Not ready." in shown
    assert not any(text in shown for text in ("\x1b", "hush", "Driver"))


def test_a_healthy_cpu_host_is_called_ready(run):
    assert "Ready to run on the CPU." in run(NO_DRIVER).stdout


@pytest.mark.parametrize(("flags", "variable"), [(["--engine", "pytorch"], "tensorflow"), ([], "torch")])
def test_the_engine_comes_from_the_flag_or_else_the_environment(run, monkeypatch, flags, variable):
    monkeypatch.setenv("GPUBENCH_ENGINE", variable)
    report = json.loads(run(NO_DRIVER, "--json", *flags, torch="2.13.0").stdout)
    assert report["engine"] == "torch" and "PyTorch 2.13.0" in str(report["findings"])


def test_a_bad_flag_is_a_usage_error(run):
    result = run(inventory(), "--gpus", "many", "--json")
    assert (result.exit_code, result.stdout) == (2, "") and "--gpus must be" in result.stderr


def test_a_quota_is_a_warning_with_its_fix():
    found = findings(Facts(NO_DRIVER, machine=Machine(cores=8, cpu_quota=1.5)))
    [quota] = [finding for finding in found if finding.state == "warning"]
    assert "1.5 of the 8" in quota.seen and "cpuset" in quota.fix


@pytest.mark.parametrize(("cause", "message", "advice"), [
    ("gpus-unseen", "Any wording.", "does not use all"),
    ("xla", "GPU:0: libdevice not found at ./libdevice.10.bc", "nvidia-cuda-nvcc"),
    ("xla", "Any wording.", "or use --no-xla"),
    (None, "TensorFlow cannot compute on GPU:0: CUDA_ERROR_INVALID_PTX", "`gpubench doctor` for the cause."),
])  # fmt: skip
def test_a_runs_device_error_gets_the_advice_for_its_own_cause(monkeypatch, cause, message, advice):
    monkeypatch.setattr(ENGINES["tensorflow"], "installation", lambda *_: WHEEL)
    said = explain_failure(Failure("device", message, cause), inventory(), {})
    assert advice in said and ("small card" in said) == (cause == "gpus-unseen")


def test_doctor_does_not_advise_running_doctor(run):
    [missing] = [one for one in json.loads(run(inventory(), "--json", "--gpus", "8").stdout)["findings"] if one["fix"]]
    assert missing["seen"] == "Asked for 8 GPUs. This machine has 4. Use --gpus 4."
