"""Several replicas, mixed precision and the self-checks, on logical CPU devices."""

import dataclasses
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from msgspec import structs

from gpubench.config import ProcessConfig
from gpubench.engines.tensorflow import engine, loss_scale, selfcheck, strategy
from gpubench.engines.tensorflow.model import weights
from gpubench.engines.tensorflow.pipelines.feed import SyntheticFeed
from gpubench.engines.tensorflow.replicated_model import ReplicatedModel
from gpubench.engines.tensorflow.trainer import Trainer
from gpubench.errors import RunError
from gpubench.protocol import Length
from gpubench.result import WEIGHTS_FILE
from gpubench.storage.runs.checkpoints import load_checkpoint
from gpubench.worker.jobs import eval as evaluation
from gpubench.worker.jobs.train import check_replicas_equal
from gpubench.worker.serve import failure_of
from tests.engines.tensorflow.harness import network_for, replicas_for, run_job, trained
from tests.jobs import QUIET, assert_same, job_for


def test_one_two_and_three_replicas_learn_the_same_weights(own, small_cifar):
    flags = {"model": own("plain"), "dataset": "cifar10", "data_dir": small_cifar, "global_batch_size": 36}
    one, *others = (trained(**flags, steps=7, no_eval=True, cpu_replicas=count) for count in (1, 2, 3))
    for other in others:
        assert_same(one.weights, other.weights, 1e-5)
        assert other.record.cycle.loss_sum == pytest.approx(one.record.cycle.loss_sum, rel=1e-5)


def test_statistics_are_averaged_for_weights_and_scores_but_kept_apart_in_checkpoints(own):
    run = trained(model=own("stateful"), cpu_replicas=3, steps=6, batch_size=25)
    name = "sequential/batch_normalization/moving_mean"
    copies = load_checkpoint(Path(run.job.run_dir))[0].arrays[f"replicas/{name}"]
    assert len(np.unique(copies, axis=0)) == 3
    np.testing.assert_allclose(run.weights[name], copies.mean(axis=0), atol=1e-7)

    on_three = run.logits
    alone = job_for(model=own("stateful"), batch_size=64)
    alone = structs.replace(alone, run_dir=run.job.run_dir, weights_file=f"{run.job.run_dir}/{WEIGHTS_FILE}")
    alone = structs.replace(alone, config=replace(alone.config, mode="eval"))
    evaluation.run(engine, alone, replicas_for(alone), QUIET)
    assert on_three.shape == (359, 10)  # neither batch divides it
    np.testing.assert_allclose(run.logits, on_three, atol=1e-5)


@pytest.mark.parametrize("xla", [False, True])
def test_replicas_and_steps_draw_different_dropout_masks(xla):
    network, replicas = network_for(model="dnn", dataset="digits", cpu_replicas=2)
    forward = network.graph(lambda: network.model(tf.ones([4, 8, 8, 1]), training=True), xla=xla)
    step = network.graph(lambda: replicas.local(replicas.strategy.run(lambda: forward())))
    assert len({output.numpy().tobytes() for output in [*step(), *step()]}) == 4


@pytest.mark.parametrize("fused", [True, False])
def test_an_overflow_on_the_last_replica_alone_skips_the_step_on_all(fused, own):
    flags = {"dataset": "digits", "precision": "fp16", "normalize": "none", "batch_size": 1, "fused": fused}
    network, replicas = network_for(model=own("plain"), cpu_replicas=2, loss_scale="4096", **flags)
    feed = SyntheticFeed(network, replicas)
    first, last = replicas.local(feed.next(None)[0])
    conv = network.model.layers[0]
    conv.kernel.assign(tf.zeros(conv.kernel.shape))  # keeps tanh steep, so the gradient grows with the pixels
    first.assign(tf.zeros_like(first))
    last.assign(tf.fill(last.shape, np.uint8(255)))
    trainer = Trainer(network, replicas, feed, Length())
    before = weights.read_each(weights.named(network.model.weights), replicas)

    assert np.isfinite(trainer.run_block(0, 1))
    assert trainer.skipped_steps == 1
    assert_same(weights.read_each(weights.named(network.model.weights), replicas), before)

    last.assign(tf.zeros_like(last))
    trainer.run_block(1, 1)
    assert trainer.skipped_steps == 1
    assert not np.array_equal(conv.bias, before[conv.bias.path][0])
    check_replicas_equal(ReplicatedModel(network, replicas, "DEFAULT", QUIET), replicas)


def test_the_dynamic_scale_halves_on_overflow_and_doubles_after_a_good_run():
    def after(applied, good_steps=0):
        state = loss_scale.LossScale("dynamic")
        state.good_steps.assign(good_steps)
        state.after_step(tf.constant(applied))
        return tuple(variable.numpy() for variable in state.variables.values())

    assert after(False, 7) == (2**14, 0, 1)
    assert after(True) == (2**15, 1, 0)
    assert after(True, 1999) == (2**16, 0, 0)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_each_mix_of_precision_xla_and_replicas_learns(precision, xla, count):
    flags = {"precision": precision, "xla": xla, "cpu_replicas": count, "global_batch_size": 32}
    run = trained(model="mlp", dataset="digits", steps=30, no_eval=True, **flags)
    assert run.record.blocks[-1].loss < 0.8  # guessing gives 2.3
    assert {array.dtype for array in run.weights.values()} == {np.dtype(np.float32)}
    assert (run.finished.skipped_steps is None) == (precision != "fp16")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_computes_in_half_and_keeps_logits_whole(precision, own):
    for model in ("cnn", own("plain")):
        network, _ = network_for(model=model, dataset="digits", precision=precision)
        convolution = next(layer for layer in network.model.layers if layer.weights)
        assert convolution.compute_dtype == {"fp16": "float16", "bf16": "bfloat16"}[precision]
        assert network.model(tf.ones([1, 8, 8, 1])).dtype == tf.float32


def test_the_self_check_catches_an_all_reduce_that_loses_a_replica():
    selfcheck.check_all_reduce(strategy.mirrored("cpu", 3, "one-device"), ProcessConfig())
    with pytest.raises(RunError, match=r"replica\(s\) \[2\]"):  # TensorFlow's own fault with odd counts
        selfcheck.check_all_reduce(strategy.mirrored("cpu", 3, "hierarchical"), ProcessConfig())


def test_replicas_that_drift_apart_fail_the_run():
    network, replicas = network_for(config="digits-cnn", cpu_replicas=2)
    kernel = network.model.get_layer("dense").kernel
    replicas.local(kernel.value)[1].assign(kernel.numpy() * 1.001)
    with pytest.raises(RunError, match=r"Replicas 0 and 1.*dense/kernel"):
        check_replicas_equal(ReplicatedModel(network, replicas, "DEFAULT", QUIET), replicas)


def test_a_failed_allocation_is_called_out_of_memory():
    with pytest.raises(tf.errors.ResourceExhaustedError) as caught:
        tf.ones([2**23, 2**23])
    assert failure_of(caught.value).kind == "out-of-memory"
    assert failure_of(tf.errors.InternalError(None, None, "CUBLAS_STATUS_ALLOC_FAILED")).kind == "out-of-memory"
    assert failure_of(tf.errors.ResourceExhaustedError(None, None, "x; No space left on device")).kind == "disk-full"
    assert failure_of(ValueError("bad shape")).kind == "worker-error"


def test_eager_mode_learns_what_the_graph_does():
    job = job_for(model="cnn", dataset="digits", optimizer="sgd", steps=3, no_eval=True, cpu_replicas=2)
    expected = run_job(job).weights
    assert_same(
        run_job(structs.replace(job, config=dataclasses.replace(job.config, eager=True))).weights, expected, 1e-5
    )
