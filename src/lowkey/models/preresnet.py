"""Pre-activation ResNets (He et al., arXiv 1603.05027), and their wide form (Zagoruyko and
Komodakis, arXiv 1605.07146).
"""

from collections.abc import Callable

from torch import nn

from lowkey.depth.residual import Residual
from lowkey.models.layers import conv, conv_norm, initialize
from lowkey.models.network import ModelSpec, Network


def preresnet(spec: ModelSpec, depth: int) -> Network:
    """Depth 9n+2, with bottleneck blocks."""
    return _preactivated(spec, _bottleneck_layers, (depth - 2) // 9, widening=4)


def wide_resnet(spec: ModelSpec, depth: int, widening: int) -> Network:
    """Depth 6n+4, with basic blocks and no dropout."""
    return _preactivated(spec, _basic_layers, (depth - 4) // 6, widening)


def _basic_layers(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [
        *conv_norm(inputs, outputs, stride=stride),
        nn.ReLU(inplace=True),
        conv(outputs, outputs),
    ]


def _bottleneck_layers(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    width = outputs // 4
    return [
        *conv_norm(inputs, width, 1),
        nn.ReLU(inplace=True),
        *conv_norm(width, width, stride=stride),
        nn.ReLU(inplace=True),
        conv(width, outputs, 1),
    ]


def _preactivated(
    spec: ModelSpec, layers: Callable[[int, int, int], list[nn.Module]], blocks: int, widening: int
) -> Network:
    channels = 16
    body = nn.Sequential(conv(spec.channels, channels))
    for width, first_stride in ((16 * widening, 1), (32 * widening, 2), (64 * widening, 2)):
        for stride in [first_stride] + [1] * (blocks - 1):
            activation = [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
            branch = layers(channels, width, stride)
            if channels == width:
                body.append(Residual(nn.Sequential(*activation, *branch)))
            else:  # a projection shares the branch's first activation
                body.extend(activation)
                body.append(Residual(nn.Sequential(*branch), conv(channels, width, 1, stride)))
            channels = width
    body.extend([nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
    initialize(body)
    return Network(body, channels, spec)
