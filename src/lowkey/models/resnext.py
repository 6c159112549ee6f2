"""ResNeXt-29 (Xie et al., arXiv 1611.05431)."""

from torch import nn

from lowkey.depth.residual import Residual
from lowkey.models.layers import conv_norm, initialize
from lowkey.models.network import ModelSpec, Network


def resnext29(spec: ModelSpec, groups: int, group_width: int) -> Network:
    """Three stages of three blocks. Each stage doubles the width of a group."""
    channels = 64
    body = nn.Sequential(*conv_norm(spec.channels, channels), nn.ReLU(inplace=True))
    for scale, first_stride in ((1, 1), (2, 2), (4, 2)):
        for stride in (first_stride, 1, 1):
            body.append(_block(channels, groups * group_width * scale, 256 * scale, stride, groups))
            channels = 256 * scale
    initialize(body)
    return Network(body, channels, spec)


def _block(inputs: int, width: int, outputs: int, stride: int, groups: int) -> Residual:
    branch = nn.Sequential(
        *conv_norm(inputs, width, 1),
        nn.ReLU(inplace=True),
        *conv_norm(width, width, stride=stride, groups=groups),
        nn.ReLU(inplace=True),
        *conv_norm(width, outputs, 1),
    )
    shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, stride)) if inputs != outputs else None
    return Residual(branch, shortcut, nn.ReLU(inplace=True))
