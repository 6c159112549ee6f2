"""A wide, shallow residual network that learns small images in a few epochs.

The whitening stem and the identity initialisation follow airbench (Jordan, arXiv 2404.00498).
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowkey.depth.residual import Residual
from lowkey.errors import UsageError
from lowkey.models.layers import conv
from lowkey.models.network import ModelSpec, Network

PATCH = 2
VARIANCE_FLOOR = 5e-4  # keeps directions that hardly vary from being blown up


class Whitening(nn.Conv2d):
    """A frozen convolution that decorrelates the pixels of each 2×2 patch, in both signs."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 2 * channels * PATCH**2, PATCH, bias=False)
        self.requires_grad_(False)

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        patches = F.unfold(images.cpu().double(), PATCH).transpose(1, 2).flatten(0, 1)
        variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (axes / (variances + VARIANCE_FLOOR).sqrt()).T
        self.weight.copy_(torch.cat([filters, -filters]).reshape_as(self.weight))


class DampedMaxPool(nn.Module):
    """Maxima over the map, scaled down so that the classifier can share the others' rate."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, (x.shape[2], x.shape[3])) / 4


def quicknet(spec: ModelSpec, width: int = 32) -> Network:
    """Three stages, `width`, twice and four times as wide, each with one residual block."""
    if min(spec.image_size) < PATCH:
        raise UsageError(f"quicknet needs images of {PATCH} px a side or more. Try --image-size 8.")
    stem = Whitening(spec.channels)
    body = nn.Sequential(stem, nn.ReLU(inplace=True))
    channels, side = stem.out_channels, min(spec.image_size) - PATCH + 1
    for outputs in (width, 2 * width, 4 * width):
        # Pooling stops where it would leave no room for a 3×3 filter to see anything.
        pool = [nn.MaxPool2d(2)] if side >= 6 else []
        side //= 2 ** len(pool)
        body.extend([_identity_conv(channels, outputs), *pool, *_norm_relu(outputs)])
        branch = nn.Sequential()
        for _ in range(2):
            branch.extend([_identity_conv(outputs, outputs), *_norm_relu(outputs)])
        body.append(Residual(branch))
        channels = outputs
    network = Network(body, channels, spec, DampedMaxPool())
    nn.init.zeros_(network.classifier.weight)
    return network


def _identity_conv(inputs: int, outputs: int) -> nn.Conv2d:
    layer = conv(inputs, outputs)
    nn.init.dirac_(layer.weight[:inputs])
    return layer


def _norm_relu(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels, momentum=0.2), nn.ReLU(inplace=True)]
