"""The step that XLA compiles whole, against the one that it does not."""

from itertools import pairwise

import numpy as np
import pytest
import tensorflow as tf

from gpubench.engines.tensorflow import all_reduce
from gpubench.engines.tensorflow.model import fast_layers, weights
from gpubench.engines.tensorflow.pipelines.feed import DataFeed, SyntheticFeed
from gpubench.engines.tensorflow.strategy import Replicas
from gpubench.engines.tensorflow.trainer import Trainer
from gpubench.models.graph import Kit
from gpubench.protocol import Length
from gpubench.worker.batches.source import open_source
from gpubench.worker.jobs.common import trainer_of
from gpubench.worker.schedule import INITIAL_LOSS_SCALE
from tests.engines.tensorflow.harness import engine, model_for, network_for, replicas_for, trained
from tests.jobs import QUIET, assert_same, job_for


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "momentum"])
def test_the_compiled_step_learns_the_uncompiled_steps_weights(optimizer, count, own):
    flags = {"model": own("plain"), "optimizer": optimizer, "lr": 0.01, "weight_decay": 0.01, "cpu_replicas": count}
    compiled, plain = (trained(**flags, steps=8, no_eval=True, xla=xla) for xla in (True, False))
    assert_same(compiled.weights, plain.weights, 1e-4)
    assert compiled.record.cycle.loss_sum == pytest.approx(plain.record.cycle.loss_sum, rel=1e-4)


@pytest.mark.parametrize("count", [1, 2])
def test_forced_overflows_change_nothing_but_the_scale(count):
    flags = {"model": "dnn", "dataset": "digits", "precision": "fp16", "xla": True, "cpu_replicas": count}
    network, replicas = network_for(**flags)
    trainer = Trainer(network, replicas, SyntheticFeed(network, replicas), Length())
    trainer.restore(trainer.snapshot() | {"loss_scale/scale": np.float32(2.0**40)})
    before = trainer.snapshot()
    trainer.run_block(0, 6)
    after = trainer.snapshot()
    assert (trainer.skipped_steps, after["loss_scale/scale"]) == (6, 2.0**34)
    kept = [name for name in before if name.startswith(("model/", "optimizer/"))]
    assert_same({name: after[name] for name in kept}, {name: before[name] for name in kept})
    trainer.run_block(6, 30)
    assert trainer.skipped_steps < 30
    assert not np.array_equal(trainer.snapshot()["model/head/kernel"], before["model/head/kernel"])


def test_the_compiled_step_holds_the_update_and_nothing_that_waits_for_the_host():
    network, replicas = network_for(model="mlp", dataset="digits", precision="fp16", xla=True, optimizer="adam")
    feed = SyntheticFeed(network, replicas)
    trainer = Trainer(network, replicas, feed, Length(lr_drop_steps=[5]))
    batch = [tf.convert_to_tensor(replicas.local(part)[0]) for part in feed.next(None)]
    hlo = replicas.strategy.run(lambda: trainer.whole_step.experimental_get_compiler_ir(*batch)("hlo"))
    assert "ResourceApplyAdam" in hlo
    assert "is-finite(" in hlo
    assert "conditional(" not in hlo
    assert "s32[" not in next(line for line in hlo.splitlines() if "entry_computation_layout" in line)


@pytest.mark.parametrize(
    ("precision", "on_gpu", "bytes_per_value"),
    [("fp16", False, 2), ("bf16", False, 2), ("fp16", True, 2), ("bf16", True, 4)],
)
def test_gradients_travel_in_half_the_bytes_where_that_loses_nothing(precision, on_gpu, bytes_per_value):
    """TensorFlow's NCCL kernel has no bfloat16, so on GPUs those gradients must travel as float32."""
    network, replicas = network_for(model="mlp", dataset="digits", precision=precision, cpu_replicas=2)
    feed = SyntheticFeed(network, replicas)
    trainer = Trainer(network, Replicas(replicas.strategy, on_gpu), feed, Length())

    def step(batch):
        sent = trainer.backward(*batch)
        scale = INITIAL_LOSS_SCALE if precision == "fp16" else None
        return network.gradients(*batch, 1 / 2, scale)[1], sent, all_reduce.summed(sent)

    results = tf.function(lambda: replicas.strategy.run(step, (feed.next(None),)))()
    for name, *parts in zip(weights.named(network.model.trainable_variables), *results, strict=True):
        exact, sent, summed = (np.stack([copy.numpy() for copy in replicas.local(part)]) for part in parts)
        assert sent.itemsize == (bytes_per_value if name.startswith("dense") else 4), name
        np.testing.assert_array_equal(sent.astype(np.float32), exact, err_msg=name)
        np.testing.assert_allclose(summed.astype(np.float32), [exact.sum(axis=0)] * 2, rtol=2**-8, atol=1e-7)


def test_the_feed_of_one_gpu_trains_as_the_cpus_does():
    flags = {"model": "mlp", "dataset": "digits", "xla": True, "steps": 12}
    job, learned = job_for(**flags), []
    for on_gpu in (False, True):
        network, replicas = network_for("train", **flags)
        replicas = Replicas(replicas.strategy, on_gpu)
        feed = DataFeed(open_source(job.config, job.task, job.dataset, "train", training=True), replicas, QUIET)
        trainer = Trainer(network, replicas, feed, Length())
        feed.start_at(0)
        first, last = trainer.run_block(0, 6), trainer.run_block(6, 6)
        assert last < first
        learned.append(weights.read(weights.named(network.model.weights)))
    assert_same(*learned)


@pytest.mark.parametrize("model", ["mlp", "dnn"])
@pytest.mark.parametrize("mode", ["train", "synthetic"])
def test_steps_that_loop_in_xla_give_the_plain_steps_weights(mode, model, monkeypatch):
    """The blocks end within chunks and at their edges, and run over the end of an epoch."""
    monkeypatch.setattr(Kit, "dropout", lambda kit, x, rate: x)  # the two draw different masks
    outcomes = []
    for flags in ({}, {"xla": False}):
        job = job_for(mode, model=model, dataset="digits", batch_size=128, optimizer="momentum", lr=0.01, **flags)
        built = engine.build(job, replicas_for(job), QUIET)
        trainer = trainer_of(job, built)
        trainer.start_input(0)
        losses = [trainer.run_block(first, last - first) for first, last in pairwise([0, 0, 1, 5, 9, 30])]
        outcomes.append((job.tuning.xla_loop, losses, built.read_weights()))
    (looped, losses, learned), (plain, plain_losses, plain_learned) = outcomes
    assert (looped, plain) == (True, None)
    assert losses == pytest.approx(plain_losses, rel=1e-4)
    assert_same(learned, plain_learned, 1e-4)


@pytest.mark.parametrize(("generator", "xla"), [("threefry", True), ("philox", False)])
def test_dropout_drops_its_share_afresh_each_step_and_keeps_the_mean(generator, xla):
    layer = fast_layers.Dropout(0.25, generator)
    draw = tf.function(lambda: layer(tf.ones((201, 201)), training=True), jit_compile=xla)
    first, second = draw().numpy(), draw().numpy()
    assert ((first == 0).mean(), first.mean()) == pytest.approx((0.25, 1), abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.01)
    assert ((first[:, 1:] == 0) & (first[:, :-1] == 0)).mean() == pytest.approx(0.25**2, abs=0.01)
    assert (layer(tf.ones(3)).numpy() == 1).all()


def test_checkpoints_have_the_same_names_with_and_without_xla():
    built = (model_for(model="dnn", dataset="digits", xla=xla) for xla in (True, False))
    first, second = (model.trainer(None, Length()).snapshot().keys() for model in built)
    assert first == second
