"""ResNets for small images: three stages of n blocks, depth 6n+2."""

from gpubench.errors import UsageError
from gpubench.models.family import Architecture, Family
from gpubench.models.graph import Kit, Layer
from gpubench.models.residual import stages

MOST_DEPTH = 1202  # the deepest in the ResNet paper; beyond it, building the graph alone takes many minutes


def check_depth(depth: int) -> None:
    if depth > MOST_DEPTH:
        raise UsageError(f"A CIFAR ResNet has at most {MOST_DEPTH} layers, not {depth}. Try cifar-resnet110.")
    if depth < 8 or depth % 6 != 2:
        below = max(8, depth - (depth - 2) % 6)
        raise UsageError(f"A CIFAR ResNet has depth 6n+2, not {depth}. Try cifar-resnet{below} or {below + 6}.")


def body(kit: Kit, x: Layer, variant: Architecture) -> Layer:
    assert variant.depth is not None
    x = kit.conv(x, 16, 3, "conv1")
    if variant.version == 1:
        x = kit.relu(kit.batch_norm(x, "bn1"))
    return stages(kit, x, [(variant.depth - 2) // 6] * 3, 16, variant.version, bottleneck=False)


FAMILIES = [
    Family(
        name="cifar-resnetN",
        title="ResNet v1 or v2 of depth 6n+2: 8, 14, 20, 32, ...",
        preset="cifar10-resnet32",
        body=body,
        smallest_image=4,
        check_depth=check_depth,
        compiles_well_on_cpu=True,
    )
]
