import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.config import RunConfig
from gpubench.execution.sweep import estimate
from gpubench.execution.sweep.estimate import ExpectedTime
from gpubench.result import DataInfo, Devices, Examples, Throughput, Times
from tests.made_up import WORKLOAD, made_up_result

CPU = Devices(kind="cpu", name="Test CPU")


def from_history(config, devices, history):
    return estimate.from_history(config, made_up_result().workload, devices, history)


def config(**changes):
    return RunConfig(**{"mode": "synthetic", "batch_size": 100, "global_batch_size": 100} | changes)


def stored(wall=15.0, scoring=None, settings=None, **changes):
    """A run of 10 + 40 steps of 100 examples, whose timed steps took 4 of its `wall` seconds."""
    settings = dataclasses.asdict(config(steps=50, **settings or {}))
    return made_up_result(config=settings, time=Times(wall_seconds=wall, eval_seconds=scoring), **changes)


@pytest.mark.parametrize(
    ("length", "seconds"),
    [({"steps": 50}, 15), ({"steps": 410}, 51), ({"seconds": 20}, 31), ({"seconds": 9, "steps": 30}, 13)],
)
def test_a_like_run_is_stretched_to_the_length_asked_for(length, seconds):
    assert from_history(config(**length), CPU, [stored()]) == ExpectedTime(pytest.approx(seconds), "like-runs")


def test_epochs_bring_their_validations():
    data = DataInfo(name="digits", examples=Examples(train=5000, valid=1000, test=1000))
    run = stored(wall=17, scoring=2, settings={"mode": "train"}, mode="train", data=data)
    assert from_history(config(mode="train", epochs=10), CPU, [run]).seconds == pytest.approx(11 + 49 + 11)
    assert from_history(config(mode="train", epochs=10, no_eval=True), CPU, [run]).seconds == pytest.approx(11 + 49)


def test_the_nearest_runs_count_and_one_disturbed_run_does_not():
    runs = [stored(15), stored(500), stored(16), stored(90, settings={"xla": True})]
    assert from_history(config(steps=50), CPU, runs).seconds == pytest.approx(16)
    assert from_history(config(steps=50, xla=True, precision="bf16"), CPU, runs) == ExpectedTime(90, "similar-runs")


@pytest.mark.parametrize(
    "other",
    [
        {"workload": WORKLOAD | {"engine": "torch"}},
        {"workload": WORKLOAD | {"model": "mlp"}},
        {"devices": Devices(kind="gpu", name="Test GPU")},
        {"status": "failed"},
    ],
)
def test_another_engine_model_or_device_predicts_nothing(other):
    assert from_history(config(steps=50), CPU, [stored(**other)]) is None


@given(st.floats(0.01, 1e4), st.floats(1, 100))
def test_a_run_predicts_its_own_time(timed, fixed):
    run = stored(timed + fixed, throughput=Throughput(examples_per_second=4000 / timed, examples=4000, seconds=timed))
    assert from_history(config(steps=50), CPU, [run]).seconds == pytest.approx(timed + fixed)
