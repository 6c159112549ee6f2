"""CIFAR ResNets: three stages of 16, 32 and 64 channels."""

from collections.abc import Callable

from torch import nn

from lowkey.depth.residual import Residual
from lowkey.models.layers import PaddedShortcut, conv_norm, initialize
from lowkey.models.network import ModelSpec, Network


def basic_resnet(spec: ModelSpec, depth: int) -> Network:
    """Depth 6n+2, with the weightless shortcuts of Huang et al."""
    return _resnet(spec, _basic_block, (depth - 2) // 6, expansion=1)


def bottleneck_resnet(spec: ModelSpec, depth: int) -> Network:
    """Depth 9n+2, with 1×1 convolutions as shortcuts where the shape changes."""
    return _resnet(spec, _bottleneck_block, (depth - 2) // 9, expansion=4)


def _basic_block(inputs: int, outputs: int, stride: int) -> Residual:
    branch = nn.Sequential(
        *conv_norm(inputs, outputs, stride=stride),
        nn.ReLU(inplace=True),
        *conv_norm(outputs, outputs),
    )
    shortcut = PaddedShortcut(outputs, stride) if inputs != outputs else None
    return Residual(branch, shortcut, nn.ReLU(inplace=True))


def _bottleneck_block(inputs: int, outputs: int, stride: int) -> Residual:
    width = outputs // 4
    branch = nn.Sequential(
        *conv_norm(inputs, width, 1),
        nn.ReLU(inplace=True),
        *conv_norm(width, width, stride=stride),
        nn.ReLU(inplace=True),
        *conv_norm(width, outputs, 1),
    )
    shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, stride)) if inputs != outputs else None
    return Residual(branch, shortcut, nn.ReLU(inplace=True))


def _resnet(
    spec: ModelSpec, block: Callable[[int, int, int], Residual], blocks: int, expansion: int
) -> Network:
    channels = 16
    body = nn.Sequential(*conv_norm(spec.channels, channels), nn.ReLU(inplace=True))
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        for index in range(blocks):
            body.append(block(channels, width * expansion, stride if index == 0 else 1))
            channels = width * expansion
    initialize(body)
    return Network(body, channels, spec)
