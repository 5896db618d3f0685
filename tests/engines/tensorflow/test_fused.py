"""Each fused piece against its Keras twin, and the step against arithmetic done by hand."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from gpubench.engines.tensorflow.model.fast_layers import FusedBatchNormalization
from gpubench.engines.tensorflow.optimizers import learning_rate
from gpubench.engines.tensorflow.pipelines.feed import SyntheticFeed
from gpubench.engines.tensorflow.trainer import Trainer
from gpubench.protocol import Length
from gpubench.worker.schedule import rate_at
from tests.engines.tensorflow.harness import network_for, trained
from tests.jobs import assert_same, job_for


@pytest.mark.parametrize(
    ("axis", "policy", "atol"),
    [(-1, "float32", 1e-5), (1, "float32", 1e-5), (-1, "mixed_float16", 3e-2), (-1, "mixed_bfloat16", 2e-1)],
)
def test_fused_batch_norm_equals_keras(axis, policy, atol):
    x = tf.random.stateless_normal([3, 2, 2, 2], [1, 2], mean=1.0, stddev=2.0)  # few values: n/(n-1) shows
    mix = tf.random.stateless_normal(x.shape, [3, 4])
    outcomes = []
    for kind in (FusedBatchNormalization, keras.layers.BatchNormalization):
        layer = kind(axis=axis, momentum=0.9, epsilon=1e-5, dtype=policy)
        layer.build(x.shape)
        layer.set_weights([np.array(pair, np.float32) for pair in ([2, 0.5], [1, -1], [0.3, 0.1], [1.5, 0.7])])

        @tf.function(autograph=False)
        def step(x, layer=layer):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.cast(layer(x, training=True), tf.float32)
                loss = tf.reduce_sum(y * mix)
            return [y, *tape.gradient(loss, [x, *layer.trainable_variables]), layer(x, training=False)]

        outcomes.append([tf.cast(value, tf.float32) for value in [*step(x), *layer.get_weights()]])
    for fused, plain in zip(*outcomes, strict=True):
        np.testing.assert_allclose(fused, plain, atol=atol)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "rmsprop"])
def test_fused_optimizers_equal_keras(optimizer, own):
    flags = {"model": own("plain"), "optimizer": optimizer, "lr": 0.01, "weight_decay": 0.01, "steps": 6}
    assert_same(trained(**flags, no_eval=True).weights, trained(**flags, no_eval=True, fused=False).weights, 2e-5)


@pytest.mark.parametrize(("model", "xla", "fast"), [("cnn", False, "ConvPoolRelu"), ("mlp", True, "ScalingDense")])
def test_fast_layers_give_the_plain_layers_weights_and_outputs(model, xla, fast):
    flags = {"model": model, "dataset": "digits", "optimizer": "momentum", "lr": 0.05, "steps": 12, "xla": xla}
    tuned, plain = trained(**flags), trained(**flags, fused=False)
    kinds = [{type(layer).__name__ for layer in network_for(**flags, fused=on)[0].model.layers} for on in (True, False)]
    assert fast in kinds[0] - kinds[1]
    assert_same(tuned.weights, plain.weights, 1e-4)
    np.testing.assert_allclose(tuned.logits, plain.logits, atol=1e-4)


def test_the_single_threaded_executor_leaves_the_mathematics_alone():
    flags = {"model": "mlp", "dataset": "digits", "optimizer": "sgd", "steps": 8, "no_eval": True, "xla": False}
    tuned, plain = trained(**flags), trained(**flags, inter_op_threads=2, fused=False)
    assert (tuned.job.tuning.executor, plain.job.tuning.executor) == ("SINGLE_THREADED_EXECUTOR", "DEFAULT")
    assert_same(tuned.weights, plain.weights, 1e-5)


def test_a_step_on_two_replicas_is_the_one_worked_out_by_hand(own):
    flags = {"dataset": "digits", "optimizer": "sgd", "lr": 0.5, "weight_decay": 0.03, "global_batch_size": 6}
    network, replicas = network_for(model=own("penalised"), cpu_replicas=2, **flags)
    feed = SyntheticFeed(network, replicas)
    images, labels = (np.concatenate([part.numpy() for part in replicas.local(whole)]) for whole in feed.next(None))
    kernel, bias = network.model.get_weights()
    x = images.reshape(6, 64) / 16
    odds = np.exp(x @ kernel + bias)
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    error = (probabilities - np.eye(10)[labels]) / 6

    loss = Trainer(network, replicas, feed, Length()).run_block(0, 1)

    assert loss == pytest.approx(-np.log(probabilities[range(6), labels]).mean(), rel=1e-5)
    new_kernel, new_bias = network.model.get_weights()
    np.testing.assert_allclose(new_kernel, kernel - 0.5 * (x.T @ error + (0.03 + 0.2) * kernel), atol=1e-6)
    np.testing.assert_allclose(new_bias, bias - 0.5 * (error.sum(axis=0) + 0.03 * bias), atol=1e-6)


@pytest.mark.parametrize(("preset", "spared"), [("imagenet-resnet50", True), ("cifar10-resnet32", False)])
def test_weight_decay_spares_batch_norm_where_the_recipe_says(preset, spared):
    network, replicas = network_for(config=preset, model="mlp", image_size=4, weight_decay=2.0)
    variables = [v for v in network.model.trainable_variables if not (spared and v.path.startswith("norm/"))]
    penalty = Trainer(network, replicas, SyntheticFeed(network, replicas), Length()).weight_penalty()
    assert penalty == pytest.approx(sum(np.square(variable.numpy()).sum() for variable in variables), rel=1e-5)


def test_schedules():
    job = job_for("synthetic", config="cifar10-resnet32", epochs=25)
    assert job.length.lr_drop_steps == [3510, 5265, 7020]  # 351 steps an epoch
    steps = (3509, 3510, 5265, 7020)
    assert [rate_at(job.config, job.length, step) for step in steps] == pytest.approx([0.1, 0.01, 0.001, 0.0001])
    decaying = job_for("synthetic", config="mnist-cnn")
    assert rate_at(decaying.config, decaying.length, 100_000) == pytest.approx(1e-3)
    for one, step in itertools.product((job, decaying), (0, *steps)):
        in_graph = learning_rate(one.config, one.length, tf.constant(step, tf.int64))
        assert float(in_graph) == pytest.approx(rate_at(one.config, one.length, step), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("none", lambda x: x),
        ("unit", lambda x: x / 255),
        ("symmetric", lambda x: x / 127.5 - 1),
        ("imagenet", lambda x: keras.applications.densenet.preprocess_input(np.repeat(x, 3, axis=-1))),
        ("standardize", lambda x: tf.image.per_image_standardization(x).numpy()),
    ],
)
def test_normalisation_equals_the_usual_functions_and_repeats_grey(kind, expected):
    network, _ = network_for(model="mlp", dataset="chestxray", image_size=4, normalize=kind)
    images = np.random.default_rng(0).integers(0, 256, (2, 4, 4, 1), np.uint8)
    wanted = np.broadcast_to(expected(images.astype(np.float32)), (2, 4, 4, 3))
    np.testing.assert_allclose(network.normalise(tf.constant(images)), wanted, atol=1e-5, strict=False)
