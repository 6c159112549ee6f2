"""DenseNet-BC (Huang et al., arXiv 1608.06993)."""

import torch
from torch import Tensor, nn

from lowkey.models.layers import conv, initialize
from lowkey.models.network import ModelSpec, Network


class DenseLayer(nn.Module):
    """Appends `growth` new channels to its input."""

    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_activate(inputs),
            conv(inputs, 4 * growth, 1),
            *_activate(4 * growth),
            conv(4 * growth, growth),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.branch(x)], 1)


def densenet(spec: ModelSpec, depth: int, growth: int) -> Network:
    """Depth 6n+4: three dense stages, with half the channels dropped between them."""
    channels = 2 * growth
    body = nn.Sequential(conv(spec.channels, channels))
    for stage in range(3):
        for _ in range((depth - 4) // 6):
            body.append(DenseLayer(channels, growth))
            channels += growth
        body.extend(_activate(channels))
        if stage < 2:
            body.extend([conv(channels, channels // 2, 1), nn.AvgPool2d(2, ceil_mode=True)])
            channels //= 2
    initialize(body)
    return Network(body, channels, spec)


def _activate(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
