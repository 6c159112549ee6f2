"""MobileNet (Howard et al., arXiv 1704.04861) and V2 (Sandler et al., arXiv 1801.04381).

Both drop the first two of their five strides, so that 32 px images end on a 4×4 map.
"""

from torch import nn

from lowkey.depth.residual import Residual
from lowkey.models.layers import conv_norm, initialize
from lowkey.models.network import ModelSpec, Network

# Width, blocks, and the first block's stride; for V2, also how far a block expands its input.
_V1_STAGES = ((64, 1, 1), (128, 2, 1), (256, 2, 2), (512, 6, 2), (1024, 2, 2))
_V2_STAGES = (
    (16, 1, 1, 1),
    (24, 2, 1, 6),
    (32, 3, 2, 6),
    (64, 4, 2, 6),
    (96, 3, 1, 6),
    (160, 3, 2, 6),
    (320, 1, 1, 6),
)


def mobilenet(spec: ModelSpec) -> Network:
    channels = 32
    body = nn.Sequential(*conv_norm(spec.channels, channels), nn.ReLU(inplace=True))
    for width, blocks, stride in _V1_STAGES:
        for index in range(blocks):
            body.append(_separable_block(channels, width, stride if index == 0 else 1))
            channels = width
    initialize(body)
    return Network(body, channels, spec)


def mobilenet_v2(spec: ModelSpec) -> Network:
    channels = 32
    body = nn.Sequential(*conv_norm(spec.channels, channels), nn.ReLU6(inplace=True))
    for width, blocks, stride, expansion in _V2_STAGES:
        for index in range(blocks):
            body.append(_inverted_block(channels, width, stride if index == 0 else 1, expansion))
            channels = width
    body.extend([*conv_norm(channels, 1280, 1), nn.ReLU6(inplace=True)])
    initialize(body)
    return Network(body, 1280, spec)


def _separable_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        *conv_norm(inputs, inputs, stride=stride, groups=inputs),
        nn.ReLU(inplace=True),
        *conv_norm(inputs, outputs, 1),
        nn.ReLU(inplace=True),
    )


def _inverted_block(inputs: int, outputs: int, stride: int, expansion: int) -> nn.Module:
    """Residual where it keeps the shape. The others have no shortcut, and so always run."""
    width = inputs * expansion
    expand = [*conv_norm(inputs, width, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []
    branch = nn.Sequential(
        *expand,
        *conv_norm(width, width, stride=stride, groups=width),
        nn.ReLU6(inplace=True),
        *conv_norm(width, outputs, 1),
    )
    return Residual(branch) if stride == 1 and inputs == outputs else branch
