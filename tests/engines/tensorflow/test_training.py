"""Whole training jobs: learning, validation, resuming, logs and diagnosis."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gpubench.engines.tensorflow import engine
from gpubench.errors import RunError
from gpubench.protocol import Measured
from gpubench.scoring.by_task import score_outputs
from gpubench.storage.arrays import load_arrays
from gpubench.worker.channel import Channel
from gpubench.worker.jobs import diagnose
from tests.engines.tensorflow.harness import replicas_for, run_job, trained
from tests.jobs import assert_same, job_for
from tests.planted import write_planted_xrays


def test_the_same_seed_gives_the_same_weights_and_another_does_not():
    first, again, other = (trained(steps=12, seed=seed, no_eval=True).weights for seed in (3, 3, 4))
    assert_same(first, again)
    assert not np.allclose(first["head/kernel"], other["head/kernel"])


@pytest.mark.parametrize(("shuffled", "low", "high"), [(False, 0.9, 1.0), (True, 0.42, 0.58)])
def test_the_multi_label_path_learns_planted_marks_and_not_noise(shuffled, low, high, tmp_path):
    folder = write_planted_xrays(tmp_path, patients=250, shuffled=shuffled)
    flags = {"dataset": "chestxray", "data_dir": str(folder), "image_size": 24, "batch_size": 32, "eval_every": 0}
    quality = score_outputs(trained(model="cnn", epochs=25, **flags).job)
    assert low <= quality.mean_auc <= high
    assert quality.accuracy is None


def test_a_diverging_run_fails():
    with pytest.raises(RunError, match="stopped being finite in steps"):
        trained(model="mlp", dataset="digits", optimizer="sgd", lr=1e12, steps=20)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cpu_replicas": 2, "precision": "fp16", "keep_best": True},
        {"fused": False, "optimizer": "adam"},
        {"xla": True, "precision": "fp16", "optimizer": "adam"},
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(changes, own, small_cifar):
    flags = {"model": own("stateful"), "dataset": "cifar10", "data_dir": small_cifar, "batch_size": 16, "epochs": 4}
    unbroken = trained(**flags, **changes)
    broken = run_job(job_for(**flags, **changes), stop_after=3)
    assert broken.finished.interrupted
    assert 0 < broken.record.steps < unbroken.record.steps
    resumed = broken.resumed()
    assert_same(resumed.weights, unbroken.weights)
    assert resumed.finished == unbroken.finished
    assert [cycle.loss for cycle in resumed.record.validation] == [cycle.loss for cycle in unbroken.record.validation]


def test_a_resumed_stream_says_that_its_order_changed():
    broken = run_job(job_for(pipeline="tfrecord", steps=40, no_eval=True), stop_after=1)
    assert broken.resumed().warnings == ["stream-restarted"]


def test_tensorboard_reads_the_events_and_the_profile_is_written():
    run = trained(epochs=3, tensorboard=True, weight_decay=1e-3, profile="12:14")
    folder = Path(run.job.run_dir) / "tensorboard"
    events = EventAccumulator(str(folder)).Reload()
    wanted = {"loss/cross_entropy", "loss/l2", "valid/accuracy", "learning_rate", "examples_per_second"}
    assert wanted <= set(events.Tags()["scalars"])
    assert Image.open(io.BytesIO(events.Images("input")[0].encoded_image_string)).size == (6 * 8, 8)
    logged = [event.value for event in events.Scalars("valid/accuracy")]
    assert logged == pytest.approx([cycle.accuracy for cycle in run.record.validation])
    assert any(file.stat().st_size for file in folder.rglob("*.xplane.pb"))
    assert sum(block.steps for block in run.record.blocks) == 27 - 10 - 2


def test_tensorboard_shows_a_synthetic_runs_inputs_too():
    run = trained("synthetic", model="mlp", dataset="digits", steps=12, tensorboard=True)
    [picture] = EventAccumulator(str(Path(run.job.run_dir) / "tensorboard")).Reload().Images("input")
    assert Image.open(io.BytesIO(picture.encoded_image_string)).size == (6 * 8, 8)


def test_diagnose_measures_each_variant_and_a_planted_delay_is_a_floor():
    job = job_for(model="mlp", dataset="digits", cpu_replicas=2, seconds=0.5, input_delay=0.01, prefetch=0)
    events = []
    diagnose.run(engine, structs.replace(job, kind="diagnose"), replicas_for(job), Channel(events.append))
    (values,) = (event.values for event in events if isinstance(event, Measured))
    assert {len(values[name]) for name in ("input_alone", "compute_alone", "together", "one_replica")} == {5}
    assert np.median(values["input_alone"]) > 0.01
    assert values["forward_multiply_adds"] == 64 * 50 + 50 * 50 + 50 * 10


def test_a_format_1_checkpoint_resumes_to_its_stored_weights():
    stored = Path(__file__).parents[2] / "fixtures" / "format-1" / "run"
    job = job_for(config=str(stored))
    shutil.copytree(stored / "checkpoints", Path(job.run_dir, "checkpoints"))
    resumed = run_job(structs.replace(job, resume=True))
    assert resumed.warnings == []
    assert_same(resumed.weights, load_arrays(stored / "weights.npz"), 1e-4)
