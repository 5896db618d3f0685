"""Targets decide the task, unless --loss does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from gpubench.datasets.targets import task_for_targets
from gpubench.errors import DataError

OWN = "loss.py:f"
PRICES = [120_000, 95_000, 310_000]


@pytest.mark.parametrize(
    ("targets", "loss", "expected", "labels"),
    [
        ([2, 0, 1], None, ("classification", "softmax", 3), [2, 0, 1]),
        ([[1], [0]], None, ("classification", "softmax", 2), [1, 0]),
        ([True, False], None, ("classification", "softmax", 2), [1, 0]),
        (["dog", "cat"], None, ("classification", "softmax", 2), [1, 0]),
        ([[0.0, 1.0], [1.0, 0.0]], None, ("classification", "softmax", 2), [1, 0]),
        ([1.0, 0.0], "cross-entropy", ("classification", "softmax", 2), [1, 0]),
        ([25, 40], "cross-entropy", ("classification", "softmax", 2), [0, 1]),
        ([0, 25, 40], "cross-entropy", ("classification", "softmax", 41), [0, 25, 40]),
        ([3, 1, 2], None, ("classification", "softmax", 3), [2, 0, 1]),
        ([3, 1, 2], OWN, ("classification", "softmax", 4), [3, 1, 2]),
        ([151.0, 75.0, 141.0], None, ("regression", "squared", 1), [[151], [75], [141]]),
        ([1.0, 0.0], "mse", ("regression", "squared", 1), [[1], [0]]),
        ([[1, 1], [0, 1]], None, ("classification", "sigmoid", 2), [[1, 1], [0, 1]]),
        ([[0, 1], [1, 0]], "binary-cross-entropy", ("classification", "sigmoid", 2), [[0, 1], [1, 0]]),
        ([1, 0], "binary-cross-entropy", ("classification", "sigmoid", 1), [[1], [0]]),
        ([1.0, 0.0], None, ("classification", "softmax", 2), [1, 0]),
        ([[0.5, 2.0]], None, ("regression", "squared", 2), [[0.5, 2]]),
        ([-3, 7], "mae", ("regression", "squared", 1), [[-3], [7]]),
        ([1, 0], OWN, ("classification", "softmax", 2), [1, 0]),
        (PRICES, OWN, ("custom", "own", 1), [[price] for price in PRICES]),
        ([[[1, 2], [3, 4]]], OWN, ("custom", "own", 2), [[[1, 2], [3, 4]]]),
    ],
)
def test_the_task_follows_the_targets_and_the_loss(targets, loss, expected, labels):
    task, converted = task_for_targets(np.array(targets), loss, "y")
    assert (task.kind, task.loss, task.outputs) == expected
    assert converted.tolist() == labels


@pytest.mark.parametrize(
    ("targets", "loss", "message"),
    [
        (PRICES, None, "do not look like classes.*--loss mse"),
        ([25, 40, 33] * 30, None, "--loss mse.*--loss cross-entropy"),
        (list(range(100)), None, "do not look like classes"),
        ([-1, 1], None, "count them from 0"),
        (np.arange(150.0) % 100, None, "from 0 to 99, stored as floats.*--loss cross-entropy.*--loss mse"),
        ([3.0, 8.0, 5.0] * 2, None, "stored as floats"),
        ([-1.0, 1.0], None, "stored as floats"),
        (np.eye(10) * 0.9 + 0.01, None, "rows that sum to 1.*argmax"),
        ([0.05, 0.95] * 2, None, "only the values 0.05, 0.95"),
        ([[1.0, -1.0], [0.0, 1.0]], None, "-1 among columns of 0 and 1"),
        ([[1, -1], [0, 1]], "binary-cross-entropy", "-1 among columns of 0 and 1"),
        ([[63.5, 1.0], [40.0, 0.0]] * 10, None, "columns of 0 and 1 beside columns of other numbers"),
        ([0, 0], None, "only the class '0'"),
        ([[3, 4]], None, "--loss mse"),
        ([0.5, 1.0], "cross-entropy", "do not look like classes"),
        ([0, 2], "binary-cross-entropy", "do not look like columns of 0 and 1"),
        ([0.5, np.nan], None, "NaN in row 1"),
        ([1e300], None, "too large for float32 in row 0"),
        ([[[0.5]]], None, "Flatten"),
        (["a", "b"], "mse", "holds text"),
    ],
)
def test_targets_that_fit_no_task_are_refused(targets, loss, message):
    with pytest.raises(DataError, match=message):
        task_for_targets(np.array(targets), loss, "y")


def test_classes_counted_from_1_keep_their_numbers_as_names():
    assert task_for_targets(np.array([3, 1, 2]), None, "y")[0].class_names == ["1", "2", "3"]


def test_one_batch_of_whole_floats_is_not_taken_for_amounts():
    with pytest.raises(DataError, match="stored as floats"):
        task_for_targets(np.array([981.0, 40.0, 512.0]), None, "y", complete=False)


def test_one_batch_of_many_classes_is_classes():
    assert task_for_targets(np.array([981, 40, 512]), None, "y", complete=False)[0].kind == "classification"


@given(
    arrays(st.sampled_from(["bool", "uint8", "int64", "uint64", "float16", "float64"]), array_shapes(min_dims=0)),
    st.sampled_from([None, "cross-entropy", "binary-cross-entropy", "mse", OWN]),
)
def test_any_targets_are_refused_or_converted_to_what_their_task_declares(targets, loss):
    try:
        task, labels = task_for_targets(targets, loss, "y")
    except DataError:
        return
    assert labels.shape == (len(targets), *task.targets.shape)
    if task.targets.shape == ():
        assert 0 <= labels.min() <= labels.max() < task.outputs
    else:
        assert labels.dtype == task.targets.dtype
        assert np.array_equal(labels.ravel(), targets.astype(np.float32).ravel())
