"""Whole training jobs under PyTorch: seeds, resuming, loss scaling, logs and warm starts."""

from pathlib import Path

import numpy as np
import pytest

from gpubench.errors import RunError
from gpubench.scoring.by_task import score_outputs
from gpubench.worker.jobs.common import trainer_of
from tests.engines.torch.harness import REPLICAS, engine, job_for, model_for, run_job, trained
from tests.jobs import QUIET, assert_same
from tests.planted import write_planted_xrays


def test_the_same_seed_gives_the_same_weights_and_another_does_not():
    first, again, other = (trained(steps=12, seed=seed, no_eval=True).weights for seed in (3, 3, 4))
    assert_same(first, again)
    assert not np.allclose(first["head/kernel"], other["head/kernel"])


def test_the_multi_label_path_learns_planted_marks(tmp_path):
    flags = {"dataset": "chestxray", "data_dir": str(write_planted_xrays(tmp_path, patients=250)), "image_size": 24}
    assert score_outputs(trained(model="cnn", epochs=25, batch_size=32, eval_every=0, **flags).job).mean_auc > 0.9


def test_a_diverging_run_fails():
    with pytest.raises(RunError, match="stopped being finite in steps"):
        trained(model="mlp", dataset="digits", optimizer="sgd", lr=1e12, steps=20)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "dnn", "optimizer": "rmsprop"},
        {"model": "mlp", "precision": "fp16", "keep_best": True},
        {"model": "dnn", "precision": "bf16", "optimizer": "adamw", "accumulate": 2},
        {"model": "mlp", "optimizer": "momentum", "fused": False},
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(changes, small_cifar):
    flags = {"dataset": "cifar10", "data_dir": small_cifar, "batch_size": 8, "epochs": 3, "augment": True}
    flags |= {"lr": 1e-4}
    unbroken, broken = trained(**flags, **changes), run_job(job_for(**flags, **changes), stop_after=3)
    assert 0 < broken.record.steps < unbroken.record.steps
    resumed = broken.resumed()
    assert_same(resumed.weights, unbroken.weights)
    assert resumed.finished == unbroken.finished


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw", "rmsprop"])
@pytest.mark.parametrize("fused", [True, False])
def test_an_overflow_is_skipped_and_counted(optimizer, fused):
    flags = {"model": "dnn", "dataset": "digits", "precision": "fp16", "optimizer": optimizer, "fused": fused}
    job = job_for("synthetic", **flags, loss_scale=str(2**60), weight_decay=0.1)
    model = engine.build(job, REPLICAS, QUIET)
    before, trainer = model.read_weights(), trainer_of(job, model)
    trainer.run_block(0, 3)
    assert trainer.skipped_steps == 3
    assert_same(model.read_weights(), before)


@pytest.mark.parametrize("optimizer", ["momentum", "adam", "rmsprop"])
def test_a_scaled_loss_takes_the_steps_of_an_unscaled_one(optimizer):
    flags = {"model": "mlp", "dataset": "digits", "optimizer": optimizer, "lr": 1e-3, "steps": 15, "no_eval": True}
    plain, scaled = (trained(**flags, **more) for more in ({}, {"precision": "fp16", "loss_scale": "256"}))
    assert_same(plain.weights, scaled.weights, 2e-3)


def test_the_counted_multiply_adds_are_those_of_tensorflow():
    first = 26 * 26 * 32 * 9
    forward = first + 24 * 24 * 64 * 9 * 32 + 9216 * 128 + 128 * 10
    assert model_for(config="mnist-cnn", batch_size=2).multiply_adds() == (forward, 3 * forward - first)


def test_an_earlier_run_gives_all_but_the_head():
    earlier = trained(steps=5, no_eval=True)
    warm = trained(steps=1, lr=1e-12, seed=1, no_eval=True, weights=earlier.job.run_dir).weights
    np.testing.assert_allclose(warm["dense/kernel"], earlier.weights["dense/kernel"], atol=1e-9)
    assert not np.allclose(warm["head/kernel"], earlier.weights["head/kernel"], atol=0.01)


def test_events_and_a_profile_are_written():
    run = trained(epochs=3, tensorboard=True, profile="12:14")
    folder = Path(run.job.run_dir) / "tensorboard"
    assert b"valid/accuracy" in next(folder.glob("events.*")).read_bytes()
    assert "aten::convolution" in next(folder.glob("*.pt.trace.json")).read_text()
    assert sum(block.steps for block in run.record.blocks) == 27 - 10 - 2


@pytest.mark.parametrize("pipeline", ["pillow", "python"])
def test_the_pipelines_feed_the_images_that_the_pack_holds(pipeline, tmp_path):
    folder = str(write_planted_xrays(tmp_path, patients=30))
    flags = {"model": "mlp", "dataset": "chestxray", "data_dir": folder, "image_size": 24, "batch_size": 4, "steps": 3}
    packed, other = (trained(**flags, augment=False, pipeline=one).logits for one in ("packed", pipeline))
    np.testing.assert_allclose(other, packed, atol=0.05)
