"""Loss, accuracy, AUCs and curves, against scikit-learn and cases worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from gpubench.errors import RunError
from gpubench.scoring.classification import quality
from gpubench.scoring.classification.quality import chance_notice, probabilities, roc_curves, score


def names(count):
    return [f"class {index}" for index in range(count)]


def outputs(examples=400, classes=7, signal=1.5):
    random = np.random.default_rng(1)
    labels = np.arange(examples) % classes
    logits = random.normal(size=(examples, classes)) + signal * np.eye(classes)[labels]
    return logits.astype(np.float32), labels


def findings(signal):
    random = np.random.default_rng(2)
    labels = (random.random((300, 4)) < 0.3).astype(np.uint8)
    return random.normal(size=labels.shape) + signal * labels, labels


def test_single_label_figures_equal_scikit_learns():
    scores, labels = outputs()
    chances = probabilities(scores, multi_label=False)
    got = score(scores, labels, names(7), split="test")
    assert got.loss == pytest.approx(metrics.log_loss(labels, chances), abs=1e-12)
    assert got.accuracy == metrics.accuracy_score(labels, scores.argmax(axis=1))
    assert got.top5_accuracy == metrics.top_k_accuracy_score(labels, scores, k=5)
    expected = metrics.roc_auc_score(labels, chances, multi_class="ovr", average=None)
    assert [one.auc for one in got.classes] == pytest.approx(expected, abs=1e-12)
    assert got.mean_auc == pytest.approx(expected.mean(), abs=1e-12)
    assert [one.positives for one in got.classes] == [58, 57, 57, 57, 57, 57, 57]


@pytest.mark.parametrize("logits", [True, False])
def test_multi_label_figures_equal_scikit_learns(logits):
    scores, labels = findings(1.0)
    chances = probabilities(scores, multi_label=True)
    got = score(scores if logits else chances, labels, names(4), split="test", logits=logits)
    assert got.loss == pytest.approx(metrics.log_loss(labels.ravel(), chances.ravel()), abs=1e-12)
    assert got.mean_auc == pytest.approx(metrics.roc_auc_score(labels, scores), abs=1e-12)
    assert (got.accuracy, got.top5_accuracy) == (None, None)


@given(st.lists(st.tuples(st.integers(-2, 2), st.booleans()), min_size=1, max_size=30), st.booleans())
def test_tied_scores_count_half_and_the_interval_holds_the_auc(rows, grouped):
    scores, labels = np.array(rows, float)[:, :1], np.array(rows, np.int8)[:, 1:]
    groups = np.arange(len(rows)) // 3 if grouped else None
    (got,) = score(scores, labels, ["a"], split="test", groups=groups).classes
    if labels.min() == labels.max():
        assert (got.auc, got.low, got.high) == (None, None, None)
    else:
        assert got.auc == pytest.approx(metrics.roc_auc_score(labels, scores), abs=1e-12)
        assert 0 <= got.low <= got.auc <= got.high <= 1
        assert got.low < got.high


def test_a_saturated_softmax_makes_no_false_ties():
    scores = np.array([[2000, 0, 0], [1900, 0, 0], [1000, 1, 0], [900, 0, 1]], np.float32)
    assert (probabilities(scores, multi_label=False)[:, 0] == 1).all()
    got = score(scores, np.array([0, 0, 1, 2]), names(3), split="test")
    assert [one.auc for one in got.classes] == [1, pytest.approx(2 / 3), 1]
    assert got.loss == (999 + 899) / 4


def test_a_saturated_sigmoid_makes_no_false_ties():
    got = score(np.array([[900.0], [800.0]]), np.array([[1], [0]], np.uint8), ["a"], split="test")
    assert (got.mean_auc, got.loss) == (1, 400)


def test_constant_outputs_earn_no_more_than_guessing():
    got = score(np.zeros((100, 10)), np.arange(100) % 10, names(10), split="test")
    assert (got.accuracy, got.top5_accuracy, got.mean_auc) == (0.1, 0.5, 0.5)


def test_a_class_without_positives_is_left_out_of_the_mean():
    scores, labels = findings(1.0)
    labels[:, 2] = 0
    got = score(scores, labels, names(4), split="valid", split_examples=900, intervals=False)
    assert got.classes[2].auc is None
    assert got.mean_auc == pytest.approx(metrics.roc_auc_score(labels[:, [0, 1, 3]], scores[:, [0, 1, 3]]))
    assert (got.split, got.examples, got.split_examples) == ("valid", 300, 900)
    assert (got.mean_auc_low, got.interval_method) == (None, None)


@pytest.mark.parametrize("examples", range(20, 40, 3))
def test_the_mean_of_two_mirrored_classes_is_no_surer_than_either(examples):
    got = score(*outputs(examples, 2), names(2), split="test")
    assert (got.mean_auc_low, got.mean_auc_high) == (got.classes[0].low, got.classes[0].high)
    assert got.top5_accuracy is None


def test_scores_on_an_unknown_scale_have_aucs_but_no_loss():
    got = score(*findings(1.0), names(4), split="test", logits=False)
    assert got.loss is None
    assert got.mean_auc > 0.7


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_outputs_that_are_not_finite_fail_the_run(value):
    scores, labels = outputs()
    scores[4, 1] = value
    with pytest.raises(RunError, match=r"not finite for 1 of 400 examples .* number 5"):
        score(scores, labels, names(7), split="test")


def test_outputs_or_labels_that_do_not_fit_the_classes_fail_the_run():
    scores, labels = outputs()
    with pytest.raises(RunError, match=r"\(400, 7\).* 6 classes"):
        score(scores, labels, names(6), split="test")
    with pytest.raises(RunError, match="from 1 to 7"):
        score(scores, labels + 1, names(7), split="test")


def test_thinned_curves_keep_their_ends_and_their_area():
    scores, labels = outputs(5000, 3)
    curves = roc_curves(scores, labels, names(3)).curves
    for one in score(scores, labels, names(3), split="test").classes:
        false, true = curves[one.name]
        assert len(false) <= quality.CURVE_POINTS
        assert (false[0], true[0], false[-1], true[-1]) == (0, 0, 1, 1)
        assert metrics.auc(false, true) == pytest.approx(one.auc, abs=1e-3)


def test_of_many_classes_the_worst_get_curves():
    scores, labels = outputs(600, 30)
    ranked = sorted(score(scores, labels, names(30), split="test").classes, key=lambda one: one.auc)
    assert set(roc_curves(scores, labels, names(30)).curves) == {one.name for one in ranked[:20]}


@pytest.mark.parametrize(("signal", "code"), [(0.0, "at-chance"), (1.0, None)])
def test_only_a_model_that_learned_nothing_is_at_chance(signal, code):
    for scores, labels in (outputs(signal=signal), findings(signal)):
        got = score(scores, labels, names(scores.shape[1]), split="test")
        assert getattr(chance_notice(got), "code", None) == code


def test_always_naming_the_commonest_class_is_chance_however_accurate():
    got = score(np.tile([5.0, 0.0], (100, 1)), (np.arange(100) < 10).astype(int), names(2), split="test")
    assert "accuracy 0.900" in chance_notice(got).message
