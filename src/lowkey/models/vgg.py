"""VGG19 with batch normalisation (Simonyan and Zisserman, arXiv 1409.1556)."""

from torch import nn

from lowkey.models.layers import conv_norm, initialize
from lowkey.models.network import ModelSpec, Network

_STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))  # width, convolutions


def vgg19(spec: ModelSpec) -> Network:
    """The CIFAR form: one linear classifier in place of the three."""
    channels = spec.channels
    body = nn.Sequential()
    for width, convolutions in _STAGES:
        for _ in range(convolutions):
            body.extend([*conv_norm(channels, width), nn.ReLU(inplace=True)])
            channels = width
        # Rounding up lets images under 32 px through all five poolings.
        body.append(nn.MaxPool2d(2, ceil_mode=True))
    initialize(body)
    return Network(body, channels, spec)
