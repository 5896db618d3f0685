"""The user's own model goes through the same loop, and nothing is scaled or squashed twice."""

import keras
import numpy as np
import pytest

from gpubench.errors import UsageError
from tests import own_models
from tests.core.harness import network_for, trained


def test_probabilities_train_exactly_as_logits_do(own):
    flags = {"optimizer": "sgd", "steps": 5, "no_eval": True}
    with_logits = trained(model=own("plain"), **flags).weights
    squashed = trained(model=own("softmax"), outputs="probabilities", **flags).weights
    for expected, found in zip(with_logits.values(), squashed.values(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_saved_model_keeps_its_layers_and_weights(tmp_path):
    saved = own_models.stateful((8, 8, 1), 10)
    saved.save(tmp_path / "net.keras")
    network, _ = network_for(model=str(tmp_path / "net.keras"), dataset="digits", cpu_replicas=2)
    assert [type(layer) for layer in network.model.layers] == [type(layer) for layer in saved.layers]
    np.testing.assert_array_equal(network.model.get_weights()[0], saved.get_weights()[0])
    assert trained(model=str(tmp_path / "net.keras"), steps=4, precision="bf16").logits.shape == (359, 10)


def test_safe_mode_refuses_a_saved_lambda(tmp_path):
    keras.Sequential([keras.Input([10]), keras.layers.Lambda(lambda x: x + 1)]).save(tmp_path / "net.keras")
    with pytest.raises(UsageError, match=r"Cannot load.*Lambda"):
        network_for(model=str(tmp_path / "net.keras"))


def test_a_flat_input_fits_and_scaling_twice_is_noticed(own):
    assert trained(model=own("flat"), steps=2, no_eval=True).warnings == ["scaled-twice"]
    assert trained(model=own("flat"), steps=2, no_eval=True, normalize="none").warnings == []


def test_a_default_of_the_users_is_not_overwritten(own):
    assert network_for(model=own("optional"), dataset="digits")[0].info().parameters == 65 * 3 + 4 * 10


def test_a_synthetic_run_takes_its_shapes_from_the_model(own):
    run = trained("synthetic", model=own("large"), steps=3)
    assert run.record.steps == 3
    assert network_for(model=own("large"))[0].info().input_shape == [20, 20, 3]


@pytest.mark.parametrize(
    ("function", "flags", "message"),
    [
        ("large", {}, r"\(20, 20, 3\).*\(8, 8, 1\)"),
        ("seven", {}, r"\(7,\).*\(10,\)"),
        ("softmax", {}, "--outputs probabilities"),
        ("sigmoid", {}, "--outputs probabilities"),
        ("plain", {"outputs": "probabilities"}, "sum to 1"),
        ("broken", {}, "KeyError.*no such thing"),
        ("absent", {}, "no function absent"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(function, flags, message, own):
    with pytest.raises(UsageError, match=message):
        network_for(model=own(function), dataset="digits", **flags)
