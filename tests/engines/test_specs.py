"""An engine may lack the optional parts of the interface, and a model family may belong to one engine."""

import subprocess
import sys

import pytest

from gpubench.engine_specs import ENGINES
from gpubench.errors import UsageError
from gpubench.planning import resolve


def test_the_specs_import_no_framework():
    script = "import sys, gpubench.engine_specs; sys.exit(any(name in sys.modules for name in ('torch', 'tensorflow')))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_an_engine_that_only_trains_is_refused_the_rest(monkeypatch):
    monkeypatch.setattr(ENGINES["torch"], "capabilities", ())
    assert resolve("train", {"engine": "torch", "no_eval": True}).config.engine == "torch"
    for mode, flags, missing in (("train", {}, "scoring"), ("synthetic", {"tensorboard": True}, "profiling")):
        with pytest.raises(UsageError, match=f"needs {missing}, which the engine for PyTorch lacks"):
            resolve(mode, {"engine": "torch", **flags})


def test_a_family_may_be_for_one_engine_alone():
    assert resolve("synthetic", {"model": "llama-mini"}).config.engine == "torch"
    with pytest.raises(UsageError, match="llama-mini is a model for PyTorch"):
        resolve("synthetic", {"model": "llama-mini", "engine": "tensorflow"})


@pytest.mark.parametrize(
    ("flags", "compiled", "whole_step"),
    [
        ({}, True, True),  # 100 epochs of 1,875 steps
        ({"config": "cifar10-resnet32"}, True, True),
        ({"steps": 50_000}, True, True),
        ({"epochs": 26}, False, None),
        ({"batch_size": 1024}, True, True),
        ({"stop_at": 0.9}, False, None),
        ({"seconds": 3600}, False, None),
        ({"config": "cifar10-dnn"}, False, None),
        ({"config": "mnist-cnn", "epochs": 1000}, False, None),
        ({"compile": False}, False, None),
        ({"precision": "bf16"}, False, None),
        ({"cpu_replicas": 2}, False, None),
        ({"compile": True, "steps": 10}, True, True),
        ({"compile": True, "accumulate": 2}, True, None),
        ({"compile": True, "fused": False}, True, None),
    ],
)
def test_on_a_cpu_pytorch_compiles_a_run_that_repays_it(flags, compiled, whole_step, monkeypatch):
    monkeypatch.setenv("CXX", sys.executable)
    plan = resolve("train", {"engine": "torch", "gpus": "cpu", "config": "mnist-mlp", **flags})
    assert (plan.config.compile, plan.tuning.whole_step) == (compiled, whole_step)


def test_without_a_cpp_compiler_a_long_run_is_eager(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not resolve("train", {"engine": "torch", "gpus": "cpu", "config": "mnist-mlp"}).config.compile
