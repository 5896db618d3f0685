"""`hardware --full` on a simulated server, with made-up training results."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpubench import planning
from gpubench.execution import runner
from gpubench.execution.hardware import suite
from gpubench.execution.hardware.suite import sized_sweeps
from gpubench.machine_info import Gpu
from gpubench.result import Failure, Notice, Throughput


@pytest.fixture
def training(monkeypatch):
    """Runs reach 237 TFLOP/s on a card and scale at 90%. `fails` maps a model to its largest batch that fits on all."""
    fails = {}

    def resolve(mode, flags):
        if "gpu_ids" not in flags:  # the suite is sizing its batch
            return planning.resolve(mode, flags)
        config = SimpleNamespace(model=flags["config"].partition("-")[2], batch_size=flags["batch_size"])
        return SimpleNamespace(config=config, replicas=flags["gpu_ids"].count("GPU-"))

    def run(plan, **_):
        count, is_text = plan.replicas, plan.config.model == "gpt2"
        if count > 1 and plan.config.batch_size > fails.get(plan.config.model, 1e9):
            return SimpleNamespace(error=Failure("out-of-memory", "It did not fit."))
        gain = 1 if count == 1 else 0.9 * count
        rate = (270 if is_text else 2800) * gain
        tokens = rate * 1024 if is_text else None
        figures = {"tokens_per_second": tokens, "flops_per_second": 237e12 * gain, "mfu": 0.24}
        throughput = Throughput(examples_per_second=rate, examples=1, seconds=1, **figures)
        warnings = [Notice("busy-host", "Other work took the cores.")] * (is_text and count > 1)
        return SimpleNamespace(error=None, status="ok", throughput=throughput, warnings=warnings)

    monkeypatch.setattr(suite, "resolve", resolve)
    monkeypatch.setattr(runner, "run", run)
    return fails


def test_the_page_has_hardware_then_training_then_scaling_and_comes_as_html(hardware, training):
    result = hardware("--full", "--burn-in", "20s")
    places = [result.stdout.index(title) for title in ("Devices", "Burn-in", "Training", "Scaling")]
    assert result.exit_code == 0 and places == sorted(places)
    assert all(text in result.stdout for text in ("30%", "24%", "3.60x", "90%", "276,480 tokens/s"))
    [page] = Path(os.environ["GPUBENCH_RUNS_DIR"]).glob("hardware/*.html")
    assert page.read_text().count("<svg") == 7 and "3.60x" in page.read_text()
    assert all(text in page.read_text() for text in ("the slowest of 4 devices", "Wrong results"))
    assert "gpt2: 248,832 tokens/s for each device." in result.stdout


def test_a_runs_warnings_are_stored_and_shown_on_the_page(hardware, training):
    message = "gpt2 on 4 devices: Other work took the cores."
    result = hardware("--full", "--json")
    assert json.loads(result.stdout)["warnings"] == [{"code": "busy-host", "message": message}]
    [page] = Path(os.environ["GPUBENCH_RUNS_DIR"]).glob("hardware/*.html")
    assert message in result.stderr and message in page.read_text()


def test_a_model_that_does_not_fit_is_halved_on_one_device_and_on_all(hardware, training):
    training.update(resnet50=100, gpt2=0)
    result = hardware("--full", "--json")
    runs = [(run["model"], run["replicas"], run["batch_per_replica"]) for run in json.loads(result.stdout)["training"]]
    assert runs == [("resnet50", 1, 64), ("resnet50", 4, 64), ("gpt2", 1, 1), ("gpt2", 4, 1)]
    assert result.exit_code == 1 and "It did not fit." in result.stderr


@pytest.mark.parametrize(("capabilities", "gib", "expected"), [
    (["9.0"], 79, [("fp16", 256), ("bf16", 32)]),
    (["8.0", "7.5"], 14, [("fp16", 128), ("fp16", 4)]),
    (["6.0"], 2, [("fp32", 8), ("fp32", 1)]),
    ([], 8, [("fp32", 32), ("fp32", 12)]),
])  # fmt: skip
def test_the_suite_is_sized_to_the_cards(capabilities, gib, expected):
    gpus = [Gpu(uuid="GPU-a", name="Card", compute_capability=capability) for capability in capabilities]
    assert [(flags["precision"], flags["batch_size"]) for flags in sized_sweeps(gpus, gib * 2**30)] == expected
