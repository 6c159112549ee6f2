"""Fewer passes over memory in ResNet blocks, which is what bounds their training on a CPU.

Weights, their names and the mathematics stay those of the plain block.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from lowkey.depth import Residual


def fuse_blocks(model: nn.Module) -> None:
    """Speed up, in place, each ResNet block that follows a ReLU in a sequence of layers."""
    for layers in model.modules():
        if type(layers) is nn.Sequential:
            is_rectified = False
            for layer in layers:
                if is_rectified and _is_resnet_block(layer):
                    layer.__class__ = FusedBlock
                is_rectified = isinstance(layer, nn.ReLU | FusedBlock)


def _is_resnet_block(layer: nn.Module) -> bool:
    return (
        type(layer) is Residual
        and type(layer.activation) is nn.ReLU
        and isinstance(layer.branch, nn.Sequential)
        and [type(last) for last in layer.branch[-2:]] == [nn.Conv2d, nn.BatchNorm2d]
    )


class FusedBlock(Residual):
    branch: nn.Sequential

    def bypass(self, x: Tensor) -> Tensor:
        # The input is rectified already.
        return x if type(self.shortcut) is nn.Identity else super().bypass(x)

    def combine(self, x: Tensor, scale: float) -> Tensor:
        if not self.training:
            return super().combine(x, scale)
        *layers, conv, norm = self.branch
        hidden = x
        for layer in layers:
            if type(layer) is nn.Conv2d and layer.kernel_size == layer.stride == (1, 1):
                hidden = _Pointwise.apply(hidden, layer.weight.flatten(1), None)
            else:
                hidden = layer(hidden)
        out: Tensor = conv_norm(hidden, conv, norm, scale).add_(self.shortcut(x)).relu_()
        return out


def conv_norm(x: Tensor, conv: Any, norm: Any, scale: float) -> Tensor:
    """`scale * norm(conv(x))` in training mode, with the scale folded into the small tensors."""
    gain, bias = (
        (norm.weight, norm.bias) if scale == 1 else (norm.weight * scale, norm.bias * scale)
    )
    norm.num_batches_tracked += 1
    is_pointwise = conv.kernel_size == conv.stride == (1, 1) and conv.groups == 1
    if not (is_pointwise and conv.out_channels >= 4 * conv.in_channels):
        statistics = norm.running_mean, norm.running_var
        return F.batch_norm(conv(x), *statistics, gain, bias, True, norm.momentum, norm.eps)

    # A 1×1 convolution is linear, so the statistics of its wide output follow from those of its
    # narrow input. BatchNorm then folds into the filters, and never touches the wide tensor.
    mean, covariance = _Moments.apply(x)
    filters = conv.weight.flatten(1)
    out_mean = filters @ mean
    out_variance = (filters @ covariance * filters).sum(1).clamp(min=0)
    with torch.no_grad():
        count = x.numel() // conv.in_channels
        norm.running_mean.lerp_(out_mean, norm.momentum)
        norm.running_var.lerp_(out_variance * (count / (count - 1)), norm.momentum)
    gain = gain * (out_variance + norm.eps).rsqrt()
    out: Tensor = _Pointwise.apply(x, filters * gain[:, None], bias - gain * out_mean)
    return out


class _Pointwise(torch.autograd.Function):
    """A 1×1 convolution whose backward pass avoids two slow kernels of oneDNN's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, filters)
        return F.conv2d(x, filters[:, :, None, None], bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, filters = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        of_x = F.conv2d(gradient, filters.T[:, :, None, None])
        is_widening = len(filters) > filters.shape[1]
        of_filters = _products(gradient, x) if is_widening else _products(x, gradient).T
        return of_x, of_filters, _rows(gradient).sum(0) if ctx.needs_input_grad[2] else None


def _rows(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _products(wide: Tensor, narrow: Tensor) -> Tensor:
    """`_rows(wide).T @ _rows(narrow)`, as a convolution's gradient: faster this way round."""
    shape = (wide.shape[1], narrow.shape[1], 1, 1)
    products: Tensor = conv2d_weight(narrow, shape, wide)
    return products.flatten(1)


class _Moments(torch.autograd.Function):
    """The mean and covariance of the channels, with a backward pass of one product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = _rows(x)
        mean = rows.mean(0)
        ctx.save_for_backward(x, mean)
        return mean, torch.addr(_products(x, x) / len(rows), mean, mean, alpha=-1)

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_covariance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count = x.numel() // len(mean)
        slope = (of_covariance + of_covariance.T) / count
        return F.conv2d(x, slope[:, :, None, None], of_mean / count - slope @ mean)
