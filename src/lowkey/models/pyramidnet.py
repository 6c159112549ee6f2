"""Additive PyramidNets (Han et al., arXiv 1610.02915): every block is a little wider.

The width rises evenly from 16 to `16 + alpha`. A bottleneck puts out four times its width.
"""

from collections.abc import Callable

from torch import nn

from lowkey.depth.residual import Residual
from lowkey.models.layers import PaddedShortcut, conv_norm, initialize
from lowkey.models.network import ModelSpec, Network


def basic_pyramidnet(spec: ModelSpec, depth: int, alpha: int) -> Network:
    """Depth 6n+2."""
    return _pyramidnet(spec, _basic_branch, (depth - 2) // 6, alpha, expansion=1)


def bottleneck_pyramidnet(spec: ModelSpec, depth: int, alpha: int) -> Network:
    """Depth 9n+2."""
    return _pyramidnet(spec, _bottleneck_branch, (depth - 2) // 9, alpha, expansion=4)


def _basic_branch(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm2d(inputs),
        *conv_norm(inputs, outputs, stride=stride),
        nn.ReLU(inplace=True),
        *conv_norm(outputs, outputs),
    )


def _bottleneck_branch(inputs: int, outputs: int, stride: int) -> nn.Module:
    width = outputs // 4
    return nn.Sequential(
        nn.BatchNorm2d(inputs),
        *conv_norm(inputs, width, 1),
        nn.ReLU(inplace=True),
        *conv_norm(width, width, stride=stride),
        nn.ReLU(inplace=True),
        *conv_norm(width, outputs, 1),
    )


def _pyramidnet(
    spec: ModelSpec,
    branch: Callable[[int, int, int], nn.Module],
    blocks: int,
    alpha: int,
    expansion: int,
) -> Network:
    channels = 16
    body = nn.Sequential(*conv_norm(spec.channels, channels))
    for index in range(3 * blocks):
        outputs = round(16 + alpha * (index + 1) / (3 * blocks)) * expansion
        stride = 2 if index in (blocks, 2 * blocks) else 1
        body.append(Residual(branch(channels, outputs, stride), PaddedShortcut(outputs, stride)))
        channels = outputs
    body.extend([nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
    initialize(body)
    return Network(body, channels, spec)
