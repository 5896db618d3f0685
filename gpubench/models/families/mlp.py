"""A tiny linear network: its step is nearly all overhead."""

from gpubench.models.family import Architecture, Family
from gpubench.models.graph import Kit, Layer


def body(kit: Kit, x: Layer, variant: Architecture) -> Layer:
    x = kit.batch_norm(kit.flatten(x), "norm", epsilon=1e-3)
    return kit.dense(kit.dense(x, 50, "dense1"), 50, "dense2")


FAMILIES = [
    Family(
        name="mlp",
        title="Batch norm and two dense layers",
        preset="mnist-mlp",
        body=body,
        dense_width=50,
        convolutional=False,
        compiles_well_on_cpu=True,
    )
]
