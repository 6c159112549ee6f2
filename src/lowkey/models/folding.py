"""Folding BatchNorm into the convolution before it, which saves a pass over each activation."""

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fold_norms(model: nn.Module) -> nn.Module:
    """Change an eval-mode `model` in place into a faster one with the same outputs."""
    for layers in model.modules():
        if type(layers) is nn.Sequential:
            for index in range(len(layers) - 1):
                conv, norm = layers[index], layers[index + 1]
                if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    layers[index], layers[index + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()
    if next(model.parameters()).device.type == "cpu":
        model.to(memory_format=torch.channels_last)
    return model
