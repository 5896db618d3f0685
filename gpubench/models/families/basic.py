"""Three small networks: one with two convolutions, and two of dense layers alone."""

from gpubench.models.family import Architecture, Family
from gpubench.models.graph import Kit, Layer


def _cnn(kit: Kit, x: Layer, variant: Architecture) -> Layer:
    """The classic two-convolution MNIST network."""
    x = kit.conv_relu(kit.conv_relu(x, 32, 3, "conv1"), 64, 3, "conv2")
    x = kit.flatten(kit.dropout(kit.max_pool(x, 2, 2), 0.25))
    return kit.dropout(kit.dense(x, 128, "dense", "relu"), 0.5)


def _mlp(kit: Kit, x: Layer, variant: Architecture) -> Layer:
    """A tiny linear network: its step is nearly all overhead."""
    x = kit.batch_norm(kit.flatten(x), "norm", epsilon=1e-3)
    return kit.dense(kit.dense(x, 50, "dense1"), 50, "dense2")


def _dnn(kit: Kit, x: Layer, variant: Architecture) -> Layer:
    x = kit.dropout(kit.dense(kit.flatten(x), 256, "dense1", "relu"), 0.1)
    return kit.dropout(kit.dense(x, 32, "dense2", "relu"), 0.1)


FAMILIES = [
    Family(name="cnn", title="Two convolutions and a dense layer", preset="mnist-cnn", body=_cnn, smallest_image=6),
    Family(
        name="dnn",
        title="Two dense layers with dropout",
        preset="cifar10-dnn",
        body=_dnn,
        dense_width=256,
        convolutional=False,
        compiles_well_on_cpu=True,
    ),
    Family(
        name="mlp",
        title="Batch norm and two dense layers",
        preset="mnist-mlp",
        body=_mlp,
        dense_width=50,
        convolutional=False,
        compiles_well_on_cpu=True,
    ),
]
