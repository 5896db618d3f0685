"""A user's arrays, pipeline, loss and named models, on each engine."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression

from gpubench.errors import GpubenchError, UsageError
from gpubench.scoring.by_task import score_outputs
from tests.custom_work import points
from tests.engines.tensorflow import harness as tensorflow
from tests.engines.torch import harness as torch
from tests.real_command import gpubench

FILE = Path(__file__).parents[1] / "custom_work.py"


@pytest.fixture
def mine(harness):
    """From a name in custom_work.py to this engine's function of that name."""
    return lambda name: f"{FILE}:{harness.__name__.split('.')[-2]}_{name}"


def arrays(folder, inputs, targets):
    cut = len(inputs) * 3 // 4
    parts = {"x_train": inputs[:cut], "y_train": targets[:cut], "x_test": inputs[cut:], "y_test": targets[cut:]}
    np.savez(folder / "data.npz", **parts)
    return {"dataset": "arrays", "data_dir": str(folder / "data.npz"), "eval_every": 0}, parts


def test_a_linear_model_comes_near_scikit_learns_r2(harness, mine, tmp_path):
    inputs, targets = load_diabetes(return_X_y=True)
    flags, parts = arrays(tmp_path, inputs / inputs.std(axis=0), targets)
    run = harness.trained(model=mine("linear"), optimizer="sgd", lr=0.01, batch_size=32, epochs=60, **flags)
    theirs = LinearRegression().fit(parts["x_train"], parts["y_train"]).score(parts["x_test"], parts["y_test"])
    assert score_outputs(run.job).metrics["r2"] == pytest.approx(theirs, abs=0.05)


def test_an_custom_loss_gets_its_arguments_by_name_and_is_the_score(harness, mine, tmp_path):
    inputs = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)
    flags, parts = arrays(tmp_path, inputs, 2 * inputs[:, 0])
    flags |= {"optimizer": "sgd", "lr": 0.1, "batch_size": 16, "epochs": 10}
    run = harness.trained(model=mine("linear"), loss=f"{FILE}:lopsided", **flags)
    np.testing.assert_allclose(run.logits[:, 0], parts["y_test"] + 3, atol=0.01)
    assert score_outputs(run.job).loss < 1e-4


def test_an_custom_loss_gets_the_one_output_of_a_binary_model(harness, mine, tmp_path):
    flags = arrays(tmp_path, *points("train"))[0] | {"lr": 0.05, "batch_size": 32, "epochs": 10}
    run = harness.trained(model=mine("one_output"), loss=f"{FILE}:squared_chance", **flags)
    quality = score_outputs(run.job)
    assert quality.accuracy > 0.9 and 0 < quality.loss < 0.5


def test_whole_numbers_reach_an_embedding_unless_they_outgrow_it(harness, mine, tmp_path):
    ids = np.random.default_rng(0).integers(0, 10, (400, 3))
    flags = {"model": mine("bag"), "lr": 0.05, "batch_size": 32, "epochs": 8}
    assert score_outputs(harness.trained(**flags, **arrays(tmp_path, ids, ids[:, 0] % 2)[0]).job).accuracy == 1
    with pytest.raises(GpubenchError, match="looks up ids from 0 to 9"):
        harness.trained(**flags, **arrays(tmp_path, ids + 5, ids[:, 0] % 2)[0])


@pytest.mark.worker
def test_a_custom_pipeline_trains_and_its_short_last_batch_is_scored_but_not_timed(harness, mine):
    run = harness.trained(model=mine("linear"), dataset=mine("pipeline"), batch_size=50, lr=0.05, steps=100)
    quality = score_outputs(run.job)
    assert (quality.examples, quality.accuracy > 0.95) == (256, True)
    assert all(block.examples == 50 * block.steps for block in run.record.blocks)


@pytest.mark.worker
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("empty", "is empty"),
        ("unpaired", "pairs of two tensors"),
        ("ragged", "one shape"),
        ("oversized", "batch size"),
        ("masked", "include -1. Mark only those to be ignored, with -100"),
        ("prices", "from 500 to .*do not look like classes"),
        ("segmentation", "are masks of shape .* --loss FILE.py:function"),
    ],
)
def test_a_bad_pipeline_is_refused_before_training(name, message):
    with pytest.raises(UsageError, match=message):
        torch.job_for(model=f"{FILE}:torch_linear", dataset=f"{FILE}:{name}_pipeline")


@pytest.mark.worker
def test_targets_that_outgrow_the_first_batches_end_the_run(harness, mine):
    with pytest.raises(Exception, match="which showed classes from 0 to 1"):
        harness.trained(model=mine("linear"), dataset=mine("drifting_pipeline"), batch_size=8, steps=30, no_eval=True)


@pytest.mark.worker
def test_what_is_doubtful_in_a_pipeline_is_named():
    job = torch.job_for(model=f"{FILE}:torch_linear", dataset=f"{FILE}:patchy_pipeline", eval_examples=8)
    assert list(job.dataset.notes) == ["short-batches", "first-examples"]


@pytest.mark.worker
def test_a_pipeline_that_scores_its_training_examples_is_warned_of():
    job = torch.job_for(model=f"{FILE}:torch_linear", dataset=f"{FILE}:leaking_pipeline", batch_size=32)
    assert "has 256 of the first 256 test examples" in job.dataset.notes["trained-on-scored"]


def test_a_flag_that_cannot_reach_a_pipeline_is_refused():
    with pytest.raises(UsageError, match="--prefetch has no effect"):
        torch.job_for(model="mlp", dataset=f"{FILE}:torch_pipeline", prefetch=8)


@pytest.mark.worker
def test_a_pipeline_with_a_planted_sleep_is_input_bound():
    flags = ["--model", f"{FILE}:torch_linear", "--dataset", f"{FILE}:sleepy_pipeline", "--seconds", 0.2]
    found = gpubench("diagnose", "--engine", "torch", "--gpus", "cpu", "--json", *flags)
    assert found["verdict"] == "input-bound"
    assert found["step"]["input_wait"]["seconds"] >= 0.03
    assert (found["config"]["loss"], found["config"]["optimizer"]) == ("cross-entropy", "adam")


def test_a_keras_application_is_built_for_the_data_and_a_wrong_name_gets_the_nearest():
    model = tensorflow.model_for(model="keras:MobileNet", dataset="cifar10")
    assert model.parameters() == 3_206_976 + 1024 * 10 + 10
    with pytest.raises(UsageError, match="mean 'mobilenetv2'"):
        tensorflow.model_for(model="keras:MobilNetV2")


def test_a_model_of_transformers_is_built_from_its_configuration(hub_file):
    hub_file("distilbert/distilgpt2", "distilgpt2")  # skips where the hub cannot be reached
    model = torch.model_for(model="hf:distilbert/distilgpt2", sequence_length=8, batch_size=1)
    assert (model.parameters(), model.task.kind, model.task.outputs) == (81_912_576, "language", 50_257)


def test_a_module_that_flattens_with_view_runs_and_its_grouped_convolution_counts_once():
    widen, depthwise, head = 8 * 8 * 8, 8 * 6 * 6 * 9, 8 * 6 * 6 * 10
    model = torch.model_for(model=f"{FILE}:torch_tutorial", dataset="digits")
    assert model.multiply_adds() == (widen + depthwise + head, 2 * widen + 3 * (depthwise + head))


@pytest.mark.worker
def test_a_pipeline_whose_ids_outgrow_the_embedding_is_refused():
    with pytest.raises(GpubenchError, match="looks up ids from 0 to 9"):
        torch.trained(model=f"{FILE}:torch_bag", dataset=f"{FILE}:large_ids_pipeline", steps=2)
