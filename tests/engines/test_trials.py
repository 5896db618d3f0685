"""What a user's model and pipeline really do is found out before a figure depends on it."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from gpubench.errors import UsageError
from gpubench.scoring.by_task import score_outputs
from gpubench.worker.engine_api import NotCounted
from gpubench.worker.jobs.common import trainer_of
from tests import tried_models
from tests.engines.tensorflow import harness as tensorflow
from tests.engines.torch import harness as torch
from tests.jobs import QUIET
from tests.real_command import gpubench
from tests.tried_models import LENGTH, TOKENS

FILE = Path(tried_models.__file__)


@pytest.fixture
def mine(harness):
    return lambda name: f"{FILE}:{harness.__name__.split('.')[-2]}_{name}"


@pytest.mark.worker
def test_targets_that_equal_the_inputs_are_shifted_and_ignored_ones_count_for_nothing(harness, mine):
    run = harness.trained(model=mine("bigram"), dataset=mine("same"), batch_size=8, steps=30, lr=1e-9)
    (table,) = run.weights.values()

    def losses(split):
        for inputs, labels in tried_models.batches_of("same", 8, split):
            counted = labels[:, 1:] != -100
            yield -log_softmax(table, axis=1)[inputs[:, :-1][counted], labels[:, 1:][counted]]

    assert score_outputs(run.job).loss == pytest.approx(np.concatenate(list(losses("test"))).mean(), rel=1e-5)
    trained_on = trainer_of(run.job, run.engine.build(run.job, run.replicas, QUIET)).run_block(0, 6)
    assert trained_on == pytest.approx(sum(batch.mean() for batch in losses("train")), rel=1e-5)


@pytest.mark.worker
def test_a_model_that_sees_ahead_may_tag_tokens_but_not_predict_the_next(harness, mine):
    with pytest.raises(UsageError, match="is not causal"):
        harness.model_for("train", model=mine("peeking"), dataset=mine("next"))
    assert harness.model_for("train", model=mine("peeking"), dataset=mine("tags")).task.token_targets == "other"


def on_letters(short_text):
    (text := Path(short_text).with_name("letters.txt")).write_text("abcdefghijkl" * 400)
    return {"dataset": "text", "data_dir": str(text), "sequence_length": 8}


def test_a_model_that_sees_ahead_only_in_training_is_refused(harness, mine, short_text):
    with pytest.raises(UsageError, match="is not causal"):
        harness.model_for("train", model=mine("peeking_in_training"), **on_letters(short_text))


def test_a_keras_models_dropout_is_not_taken_for_seeing_ahead(short_text):
    model = tensorflow.model_for("train", model=f"{FILE}:tensorflow_causal_with_dropout", **on_letters(short_text))
    assert not model.network.model.layers[-1].kernel.numpy().any()  # the trial's noise has gone again


@pytest.mark.worker
def test_padding_does_not_change_what_a_model_of_transformers_returns():
    pytest.importorskip("transformers")
    flags = {"model": f"{FILE}:bert_classifier", "dataset": f"{FILE}:torch_padded_sentences", "batch_size": 8}
    model, rows = torch.model_for("train", **flags), tried_models.padded_rows("test")
    unpadded = [model.predict(model.batch_of(row[row > 0][None], np.zeros(1)))[0] for row in rows]
    np.testing.assert_allclose(model.predict(model.batch_of(rows, np.zeros(8))), unpadded, atol=1e-4)


@pytest.mark.worker
def test_an_encoder_decoder_is_refused_as_its_decoder_would_get_no_targets():
    pytest.importorskip("transformers")
    with pytest.raises(UsageError, match="is an encoder-decoder"):
        torch.model_for("train", model=f"{FILE}:encoder_decoder", dataset=f"{FILE}:torch_tags")


@pytest.mark.worker
def test_what_a_keras_model_masks_counts_for_nothing_as_in_keras():
    import keras

    flags = {"model": f"{FILE}:tensorflow_masking", "dataset": f"{FILE}:tensorflow_padded_next", "batch_size": 8}
    run = tensorflow.trained(**flags, steps=30, lr=1e-9)
    model = run.engine.build(run.job, run.replicas, QUIET)

    def in_keras(split):
        rows, loss = tried_models.padded_rows(split), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return pytest.approx(float(loss(rows[:, 1:], model.network.model(rows[:, :-1]))), rel=1e-5)

    assert score_outputs(run.job).loss == in_keras("test")
    assert trainer_of(run.job, model).run_block(0, 1) == in_keras("train")


def test_a_keras_model_that_would_mask_a_token_of_a_text_is_refused(short_text):
    (text := Path(short_text).with_name("letters.txt")).write_text("abcdefghijkl" * 400)
    flags = {"model": f"{FILE}:tensorflow_masking", "dataset": "text", "data_dir": str(text), "sequence_length": 8}
    with pytest.raises(UsageError, match="Leave out mask_zero"):
        tensorflow.model_for("train", **flags)


def test_a_model_with_a_padding_token_is_not_taken_for_probabilities():
    assert torch.model_for(model=f"{FILE}:torch_padded").task.kind == "language"


@pytest.mark.worker
def test_a_split_that_the_pipeline_draws_does_not_leak_and_eval_draws_it_again(harness, mine):
    model = f"{FILE.with_name('custom_work.py')}:{mine('linear').rpartition(':')[2]}"
    flags = ["--model", model, "--dataset", mine("splitting"), "--engine", mine("").split(":")[-1][:-1]]
    run = gpubench("train", *flags, "--batch-size", 16, "--steps", 100, "--lr", 0.1, "--seed", 1, "--json")
    assert run["quality"]["accuracy"] < 0.35
    assert gpubench("eval", "--json")["quality"]["loss"] == pytest.approx(run["quality"]["loss"])


def test_a_keras_model_may_have_an_auxiliary_head():
    run = tensorflow.trained(**on_digits("tensorflow_two_heads", steps=4))
    assert (run.warnings, run.logits.shape[1]) == (["outputs-left-out"], 10)


@pytest.mark.parametrize(
    ("name", "message"), [("unlike_outputs", "several unlike tensors"), ("whole_numbers", "takes whole numbers")]
)
def test_a_keras_model_that_would_be_misread_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        tensorflow.model_for("train", **on_digits(f"tensorflow_{name}", normalize="none"))


def test_outputs_that_are_always_zero_on_made_up_inputs_are_not_taken_for_probabilities():
    model = tensorflow.model_for(model=f"{FILE}:tensorflow_without_biases", sequence_length=LENGTH)
    assert model.task.kind == "language"


def on_digits(name, **flags):
    return {"model": f"{FILE}:{name}", "dataset": "digits", "eval_every": 0} | flags


def test_logits_are_found_in_whatever_holds_them():
    names = ["with_logits_field", "with_mapping", "with_tuple", "with_auxiliary_head"]
    runs = [torch.trained(**on_digits(name, steps=20)) for name in names]
    assert [run.warnings for run in runs] == [[], [], [], ["outputs-left-out"]]
    for run in runs[1:]:
        np.testing.assert_array_equal(run.logits, runs[0].logits)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("features_first", "it is `1` that fits the data"),
        ("no_tensor", "holds no tensor"),
        ("sigmoid_by_hand", "would be squashed twice"),
        ("softmax_in_training", "probabilities in one mode and logits in the other"),
        ("own_training_step", "has a training_step of its own"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        torch.model_for("train", **on_digits(name))


def test_trying_and_counting_leave_the_model_as_it_was_built():
    import torch as pytorch

    model = torch.model_for("train", **on_digits("small_positive_logits"))
    model.multiply_adds()
    pytorch.manual_seed(0)
    built = tried_models.small_positive_logits().state_dict()
    assert all(pytorch.equal(value, built[name]) for name, value in model.network.model.state_dict().items())
    assert all(weight.grad is None for weight in model.network.parameters())


@pytest.mark.worker
def test_integer_masks_reach_the_users_loss_as_integers():
    own = FILE.with_name("custom_work.py")
    flags = {"model": f"{own}:torch_segmenter", "dataset": f"{own}:segmentation_pipeline", "loss": f"{own}:pixel_loss"}
    assert score_outputs(torch.trained(**flags, lr=0.1, steps=60).job).loss < 0.3


BODY, HEAD = 64 * 16, 16 * 10


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("reentrant", 2 * BODY + 6 * HEAD),
        ("not_reentrant", 2 * BODY + 6 * HEAD),
        ("with_auxiliary_head", 2 * BODY + 3 * HEAD + HEAD),
        ("frozen_encoder", 8 * (4 * 8 * 8 + 2 * 8 * 8 + 2 * 8 * 16) + 2 * 8 * 10),
        ("recurrent", 8 * 2 * 8 * 40 + (8 * 3 - 1) * 10 * 40),  # the first state needs no gradient
    ],
)
def test_multiply_adds_are_those_counted_by_hand(name, expected):
    assert torch.model_for("train", **on_digits(name)).multiply_adds()[1] == expected


def test_only_the_experts_that_a_token_visits_count():
    pytest.importorskip("transformers")
    projections, attention, router, experts = 2 * 16 * 16 + 2 * 16 * 8, 2 * 16 * LENGTH, 16 * 4, 2 * 3 * 16 * 32
    model = torch.model_for(model=f"{FILE}:mixture_of_experts", sequence_length=LENGTH)
    by_hand = 3 * LENGTH * (projections + attention + router + experts + 16 * TOKENS)
    assert model.multiply_adds()[1] == pytest.approx(by_hand, rel=1e-3)


def test_keras_attention_is_counted():
    forward = LENGTH * (4 * 8 * 8 + 2 * 8 * LENGTH + 8 * TOKENS)
    assert tensorflow.model_for(model=f"{FILE}:tensorflow_attention").multiply_adds() == (forward, 3 * forward)


@pytest.mark.parametrize(("name", "reason"), [("skips_at_random", "differs at random"), ("takes_an_fft", "_fft_r2c")])
def test_what_cannot_be_counted_has_no_figure_and_says_why(name, reason):
    with pytest.raises(NotCounted, match=reason):
        torch.model_for("train", **on_digits(name)).multiply_adds()
    run = torch.trained(**on_digits(name, steps=4, no_eval=True))
    (ready,) = [event for event in run.events if hasattr(event, "tuning")]
    assert (ready.model.flops_per_example, run.warnings) == (None, ["flops-not-counted"])
