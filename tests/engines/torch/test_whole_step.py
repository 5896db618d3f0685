"""The step as one graph, and the layers that are fast on a CPU, against the plain step and layers."""

import pytest
import torch
from msgspec import structs
from torch import _inductor, nn

from gpubench.engines.torch import cpu_operations, engine
from gpubench.engines.torch.model import layers
from gpubench.errors import DeviceError
from gpubench.protocol import Length, Ready, Stepped, Warned
from gpubench.worker import serve
from gpubench.worker.channel import Channel
from gpubench.worker.kernels import MatrixProduct
from tests.engines.torch.harness import REPLICAS, job_for, model_for, run_job, trained
from tests.jobs import assert_same

DIGITS = {"dataset": "digits", "steps": 6, "no_eval": True}
SCHEDULE = {"lr": 0.003, "lr_warmup_steps": 3, "weight_decay": 0.1}


@pytest.fixture
def graphs(monkeypatch):
    """The traced graphs, which run as they are: Inductor takes seconds for each, and has a test with real workers."""
    traced = []
    monkeypatch.setattr(_inductor, "compile", lambda graph, *_: traced.append(graph) or graph)
    monkeypatch.setattr(cpu_operations, "LEAST_FOR_ONEDNN", 10_000)
    return traced


@pytest.mark.parametrize(
    "flags",
    [
        *({"model": "dnn", "optimizer": name} for name in ("sgd", "momentum", "adam", "adamw", "rmsprop")),
        {"model": "dnn", "optimizer": "sgd", "clip_norm": 0.01},
        {"model": "mlp", "optimizer": "momentum"},
        {"model": "cnn", "optimizer": "momentum"},
        {"model": "cifar-resnet8", "optimizer": "momentum", "batch_size": 4},
    ],
    ids=str,
)
def test_a_whole_step_gives_the_eager_weights(flags, graphs):
    eager, whole = (trained(**DIGITS, **SCHEDULE, **flags, compile=on) for on in (False, True))
    (graph,) = graphs
    assert "gpubench.product" in graph.code or flags["model"] == "cifar-resnet8"
    assert_same(whole.weights, eager.weights, 2e-5)


def test_a_whole_step_leaves_the_checkpoint_that_an_eager_one_does(graphs):
    snapshots = []
    for on in (False, True):
        trainer = model_for(model="dnn", dataset="digits", optimizer="adam", compile=on).trainer(None, Length())
        trainer.run_block(0, 0)
        trainer.run_block(0, 3)
        snapshots.append(trainer.snapshot())
    assert len(graphs) == 1
    assert_same(*snapshots, 1e-5)


def test_a_resumed_whole_step_goes_on_from_its_checkpoint(graphs):
    flags = DIGITS | {"model": "dnn", "optimizer": "adam", "compile": True}
    stopped = run_job(job_for(**flags), stop_after=1)
    assert len([event for event in stopped.events if isinstance(event, Stepped) and event.block.first_step > 3]) == 0
    assert_same(stopped.resumed().weights, trained(**flags).weights)


def test_batch_norm_from_sums_loses_no_digits_to_a_large_mean():
    x = torch.randn(4, 3, 5, 5, generator=torch.Generator().manual_seed(0)) + 1000
    arguments = torch.ones(3), torch.zeros(3), torch.zeros(3), torch.ones(3), True, 0.1, 1e-5
    normalised, _, _ = cpu_operations.REPLACEMENTS[torch.ops.aten.native_batch_norm.default](x, *arguments)
    torch.testing.assert_close(normalised.std((0, 2, 3), correction=0), torch.ones(3), atol=1e-4, rtol=0)


def test_pooling_before_the_relu_gives_the_plain_layers_weights():
    flags = DIGITS | {"model": "cnn", "optimizer": "momentum", "lr": 0.05}
    assert_same(trained(**flags).weights, trained(**flags, fused=False).weights, 1e-5)
    fast, plain = (model_for(model="cnn", fused=on).network.modules() for on in (True, False))
    assert [any(isinstance(layer, nn.MaxPool2d) for layer in model) for model in (fast, plain)] == [False, True]


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_afresh_each_step_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    layer, ones = layers.Dropout(rate), torch.ones(3, 101, 11, 11)
    first, second = layer(ones), layer(ones)
    assert ((first == 0).float().mean(), first.mean()) == pytest.approx((rate, 1), abs=0.015)
    for other in (second, first.roll(1, 1)):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(rate**2, abs=0.01)
    assert torch.equal(layer.eval()(ones), ones)


@pytest.mark.parametrize("error", [DeviceError("no C++ compiler"), NotADirectoryError("the compiler's cache")])
def test_a_failing_compiler_leaves_the_run_eager_unless_it_was_asked_for(error, graphs, monkeypatch):
    def check(replicas, *, compiled):
        if compiled:
            raise error

    monkeypatch.setattr(engine, "check_operations", check)
    monkeypatch.setattr(engine, "start", lambda job, channel: REPLICAS)
    job, events = job_for(**DIGITS, model="mlp", compile=True), []
    with pytest.raises(type(error)):
        serve.run_job(engine, job, Channel(events.append))
    serve.run_job(engine, structs.replace(job, requested=[]), Channel(events.append))
    (tuning,) = [event.tuning for event in events if isinstance(event, Ready)]
    assert (tuning["step"], tuning["whole_step"], graphs) == ("eager", None, [])
    assert [event.notice.code for event in events if isinstance(event, Warned)] == ["compile-off"]


def test_the_ceilings_second_product_is_onednns_and_right(monkeypatch):
    product = MatrixProduct(engine.devices(REPLICAS)[0], 256, "fp32-onednn")
    monkeypatch.delattr(torch, "mm")
    assert (product.run_checked(2), product.wrong()) == (0, False)
