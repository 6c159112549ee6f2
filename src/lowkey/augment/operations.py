"""The operations of augmentation policies and colour jitter, with Pillow's arithmetic.

Each takes a uint8 batch (B, C, H, W) and a host tensor with an amount for each image, and returns
a new uint8 batch. Geometric ones take the nearest pixel, and fill with black.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lowkey.data.pictures import LUMA
from lowkey.devices import send

Operation = Callable[[Tensor, Tensor], Tensor]


def apply_each(
    batch: Tensor, operations: Sequence[Operation], choices: Tensor, amounts: Tensor
) -> None:
    """Give image `i` `operations[choices[i]]`, or nothing for -1, in place."""
    for number, operation in enumerate(operations):
        chosen = (choices == number).nonzero()[:, 0]
        if len(chosen):
            where = send(chosen, batch.device)
            batch.index_copy_(0, where, operation(batch.index_select(0, where), amounts[chosen]))


def brightness(batch: Tensor, factor: Tensor) -> Tensor:
    return _to_bytes(batch.float().mul_(_each(factor, batch)))


def color(batch: Tensor, factor: Tensor) -> Tensor:
    pixels = batch.float()
    return _blend(pixels, _grey(pixels), factor)


def contrast(batch: Tensor, factor: Tensor) -> Tensor:
    pixels = batch.float()
    return _blend(pixels, _grey(pixels).mean((2, 3), keepdim=True).round(), factor)


def sharpness(batch: Tensor, factor: Tensor) -> Tensor:
    pixels = batch.float()
    columns = pixels[:, :, :-2] + pixels[:, :, 1:-1] + pixels[:, :, 2:]
    around = columns[..., :-2] + columns[..., 1:-1] + columns[..., 2:]
    smooth = pixels.clone()  # the border stays as it is
    smooth[:, :, 1:-1, 1:-1].mul_(4).add_(around).div_(13).round_()
    return _blend(pixels, smooth, factor)


def invert(batch: Tensor, _: Tensor) -> Tensor:
    return ~batch


def solarize(batch: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(batch < _each(threshold, batch), batch, ~batch)


def posterize(batch: Tensor, bits: Tensor) -> Tensor:
    return batch & _each((256 - 2 ** (8 - bits.long())).to(torch.uint8), batch)


def autocontrast(batch: Tensor, _: Tensor) -> Tensor:
    pixels = batch.float()
    low = pixels.amin((2, 3), keepdim=True)
    spread = pixels.amax((2, 3), keepdim=True) - low
    low, spread = low * (spread > 0), spread.masked_fill(spread == 0, 255)
    return _to_bytes(pixels.sub_(low).mul_(255).div_(spread))


def equalize(batch: Tensor, _: Tensor) -> Tensor:
    values = batch.flatten(2).long()
    counts = values.new_zeros(*batch.shape[:2], 256)
    counts.scatter_add_(2, values, values.new_ones(()).expand_as(values))
    below = counts.cumsum(2) - counts
    step = below.gather(2, values.amax(2, keepdim=True)) // 255
    table = ((below + step // 2) // step.clamp(min=1)).clamp(max=255)
    table = torch.where(step > 0, table, torch.arange(256, device=batch.device))
    return table.to(torch.uint8).gather(2, values).view(batch.shape)


def shear_x(batch: Tensor, slope: Tensor) -> Tensor:
    return _warp(batch, xy=slope)


def shear_y(batch: Tensor, slope: Tensor) -> Tensor:
    return _warp(batch, yx=slope)


def translate_x(batch: Tensor, pixels: Tensor) -> Tensor:
    return _warp(batch, dx=pixels)


def translate_y(batch: Tensor, pixels: Tensor) -> Tensor:
    return _warp(batch, dy=pixels)


def rotate(batch: Tensor, degrees: Tensor) -> Tensor:
    """Anticlockwise, about the centre."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    y, x = batch.shape[2] / 2, batch.shape[3] / 2
    return _warp(batch, cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)


def _warp(
    batch: Tensor,
    xx: Tensor | float = 1.0,
    xy: Tensor | float = 0.0,
    dx: Tensor | float = 0.0,
    yx: Tensor | float = 0.0,
    yy: Tensor | float = 1.0,
    dy: Tensor | float = 0.0,
) -> Tensor:
    """The pixel centred at (x, y) comes from (xx x + xy y + dx, yx x + yy y + dy)."""
    count, channels, height, width = batch.shape
    matrix = torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, (xx, xy, dx, yx, yy, dy))))
    by_x, by_y, offset = send(matrix, batch.device).view(2, 3, count, 1, 1).unbind(1)
    x = torch.arange(0.5, width, device=batch.device)
    y = torch.arange(0.5, height, device=batch.device)[:, None]
    # Whatever falls outside lands on a black border of one pixel.
    columns, rows = (by_x * x + (by_y * y + offset)).floor_().add_(1)
    sources = rows.clamp_(0, height + 1) * (width + 2) + columns.clamp_(0, width + 1)
    sources = sources.long().view(count, 1, -1).expand(-1, channels, -1)
    return F.pad(batch, (1, 1, 1, 1)).flatten(2).gather(2, sources).view(batch.shape)


def _each(amounts: Tensor, batch: Tensor) -> Tensor:
    return send(amounts, batch.device).view(-1, 1, 1, 1)


def _grey(pixels: Tensor) -> Tensor:
    if pixels.shape[1] == 1:
        return pixels.clone()
    red, green, blue = pixels.chunk(3, dim=1)
    grey = (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])
    return grey.add_(0.5).floor_()  # a half rounds up, as in Pillow


def _blend(pixels: Tensor, base: Tensor, factor: Tensor) -> Tensor:
    """`base` at factor 0, `pixels` at 1, and further from `base` beyond."""
    return _to_bytes(pixels.sub_(base).mul_(_each(factor, pixels)).add_(base))


def _to_bytes(pixels: Tensor) -> Tensor:
    return pixels.clamp_(0, 255).to(torch.uint8)
