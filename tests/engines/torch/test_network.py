"""What the network does to a raw batch."""

import numpy as np
import pytest
import torch

from tests.engines.torch.harness import model_for


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_standardising_follows_the_formula_even_for_flat_images(data_format):
    network = model_for(model="dnn", dataset="cifar10", data_format=data_format).network
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3)).astype(np.uint8)
    images[1:] = 200
    images[2, 0, 0, 0] = 201
    centred = images - images.mean((1, 2, 3), keepdims=True, dtype=np.float64)
    wanted = centred / np.maximum(centred.std((1, 2, 3), keepdims=True), images[0].size ** -0.5)
    got = network.normalise(torch.from_numpy(images))
    np.testing.assert_allclose(got.permute(0, 2, 3, 1), wanted, rtol=1e-3, atol=1e-3)
    assert got.is_contiguous() == (data_format == "channels_first")
