"""A small dense network with dropout."""

from gpubench.models.family import Architecture, Family
from gpubench.models.graph import Kit, Layer


def body(kit: Kit, x: Layer, variant: Architecture) -> Layer:
    x = kit.dropout(kit.dense(kit.flatten(x), 256, "dense1", "relu"), 0.1)
    return kit.dropout(kit.dense(x, 32, "dense2", "relu"), 0.1)


FAMILIES = [
    Family(
        name="dnn",
        title="Two dense layers with dropout",
        preset="cifar10-dnn",
        body=body,
        dense_width=256,
        convolutional=False,
        compiles_well_on_cpu=True,
    )
]
