"""The ImageNet ResNets, and those of depth 6n+2 for small images."""

from gpubench.errors import UsageError
from gpubench.models.family import Architecture, Family
from gpubench.models.graph import Kit, Layer

Convolution = tuple[int, int, int]  # filters, kernel size, stride
MOST_CIFAR_DEPTH = 1202  # the deepest in the ResNet paper; beyond it, building the graph alone takes minutes
BLOCKS = {
    18: [2, 2, 2, 2],
    34: [3, 4, 6, 3],
    50: [3, 4, 6, 3],
    101: [3, 4, 23, 3],
    152: [3, 8, 36, 3],
    200: [3, 24, 36, 3],
}


def _check_depth(depth: int) -> None:
    if depth not in BLOCKS:
        raise UsageError(
            f"There is no resnet{depth}. Depths are {', '.join(map(str, BLOCKS))}; cifar-resnetN has any depth 6n+2."
        )


def _check_cifar_depth(depth: int) -> None:
    if depth % 6 != 2 or not 8 <= depth <= MOST_CIFAR_DEPTH:
        raise UsageError(f"A CIFAR ResNet has depth 6n+2 (8, 14, 20, ...) and at most {MOST_CIFAR_DEPTH}, not {depth}.")


def _body(kit: Kit, x: Layer, variant: Architecture) -> Layer:
    """Version 1 strides in its 3x3 convolution, as timm's and torchvision's do."""
    x = kit.conv(x, 64, 7, "conv1", stride=2)
    if variant.version == 1:
        x = kit.max_pool(kit.relu(kit.batch_norm(x, "bn1")), 3, 2, padding="zeros")
    else:  # padding with zeros would be wrong here: these values may be negative
        x = kit.max_pool(x, 3, 2, padding="same")
    return _stages(kit, x, BLOCKS[variant.depth], 64, variant.version, bottleneck=variant.depth >= 50)


def _cifar_body(kit: Kit, x: Layer, variant: Architecture) -> Layer:
    x = kit.conv(x, 16, 3, "conv1")
    if variant.version == 1:
        x = kit.relu(kit.batch_norm(x, "bn1"))
    return _stages(kit, x, [(variant.depth - 2) // 6] * 3, 16, variant.version, bottleneck=False)


def _stages(kit: Kit, x: Layer, blocks: list[int], filters: int, version: int, *, bottleneck: bool) -> Layer:
    """Add the stages and pool their features. Each stage after the first halves the image and doubles the filters."""
    add_block = _post_activation if version == 1 else _pre_activation
    for stage, count in enumerate(blocks):
        width = filters * 2**stage
        for block in range(count):
            stride = 2 if stage > 0 and block == 0 else 1
            if bottleneck:
                convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                convolutions = [(width, 3, stride), (width, 3, 1)]
            x = add_block(kit, x, convolutions, stride, f"layer{stage + 1}_{block}")
    if version == 2:
        x = kit.relu(kit.batch_norm(x, "final_bn"))
    return kit.global_average(x)


def _post_activation(kit: Kit, x: Layer, convolutions: list[Convolution], stride: int, name: str) -> Layer:
    shortcut, width = x, convolutions[-1][0]
    if stride > 1 or x.channels != width:
        shortcut = kit.conv(x, width, 1, f"{name}_downsample_0", stride=stride)
        shortcut = kit.batch_norm(shortcut, f"{name}_downsample_1")
    for i, (filters, size, step) in enumerate(convolutions, start=1):
        x = kit.batch_norm(kit.conv(x, filters, size, f"{name}_conv{i}", stride=step), f"{name}_bn{i}")
        if i < len(convolutions):
            x = kit.relu(x)
    return kit.relu(kit.add(x, shortcut))


def _pre_activation(kit: Kit, x: Layer, convolutions: list[Convolution], stride: int, name: str) -> Layer:
    shortcut, width = x, convolutions[-1][0]
    for i, (filters, size, step) in enumerate(convolutions, start=1):
        x = kit.relu(kit.batch_norm(x, f"{name}_bn{i}"))
        if i == 1 and (stride > 1 or x.channels != width):
            shortcut = kit.conv(x, width, 1, f"{name}_downsample_0", stride=stride)
        x = kit.conv(x, filters, size, f"{name}_conv{i}", stride=step)
    return kit.add(x, shortcut)


FAMILIES = [
    Family(
        name="cifar-resnetN",
        title="ResNet v1 or v2 of depth 6n+2: 8, 14, 20, 32, ...",
        preset="cifar10-resnet32",
        body=_cifar_body,
        smallest_image=4,
        check_depth=_check_cifar_depth,
        compiles_well_on_cpu=True,
    ),
    Family(
        name="resnetN",
        title="ResNet v1 or v2: 18, 34, 50, 101, 152, 200",
        preset="imagenet-resnet50",
        body=_body,
        smallest_image=32,
        check_depth=_check_depth,
    ),
]
