"""Crops, flips and holes for a whole batch, each image with its own draw.

Batches are (B, C, H, W) on any device. Draws are made on the host, so nothing waits for the device.
"""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from lowkey.devices import send

_WIDEST_CROP = 4 / 3
_CROP_ATTEMPTS = 10
_BATCHED_PIXELS = 64 * 64


def as_rows(batch: Tensor) -> Tensor:
    """(B, H, W×C), a view of a channels-last batch. Kernels are slow on an inner axis of three."""
    return batch.permute(0, 2, 3, 1).flatten(2)


def from_rows(rows: Tensor, channels: int) -> Tensor:
    return torch.unflatten(rows, 2, (-1, channels)).permute(0, 3, 1, 2)


def padded_crop(batch: Tensor, padding: int, generator: Generator) -> Tensor:
    """Surround each image with black, and cut a window of its old size from anywhere in that."""
    count, channels, height, width = batch.shape
    top, left = torch.randint(2 * padding + 1, (2, count, 1), generator=generator)
    padded = F.pad(as_rows(batch), (padding * channels, padding * channels, padding, padding))
    lines = torch.arange(count)[:, None] * padded.shape[1] + top + torch.arange(height)
    starts = (lines * padded.shape[2] + left * channels).flatten()
    rows = _runs(padded.flatten(), starts, width * channels)
    return from_rows(rows.unflatten(0, (count, height)), channels)


def _runs(values: Tensor, starts: Tensor, length: int) -> Tensor:
    """`length` values on from each of `starts`: one gather from a view of all such runs."""
    runs, starts = values.unfold(0, length, 1), send(starts, values.device)
    # The CPU's index_select copies a run at a time; other backends might first expand the view.
    return runs.index_select(0, starts) if values.is_cpu else runs[starts]


def mirror(batch: Tensor, chosen: Tensor) -> Tensor:
    """Flip left to right the images where `chosen`, a host tensor, is true."""
    batch = batch.contiguous(memory_format=torch.channels_last)
    return either(batch, batch.flip(3), chosen)


def either(batch: Tensor, other: Tensor, chosen: Tensor) -> Tensor:
    """The images of `other` where `chosen`, a host tensor, is true, and else those of `batch`."""
    both = torch.cat([as_rows(batch), as_rows(other)])
    picks = torch.arange(len(batch)) + chosen * len(batch)
    return from_rows(both.index_select(0, send(picks, batch.device)), batch.shape[1])


def draw_boxes(aspects: Tensor, min_area: float, shape: float, generator: Generator) -> Tensor:
    """Random resized crops' left, top, width and height, (4, B), as shares of each picture.

    `aspects` and `shape` are the width over the height, of the pictures and of the output. As in
    torchvision, the first of ten draws that fits is taken, or else the largest central box.
    """
    area, stretch = torch.rand(2, _CROP_ATTEMPTS, len(aspects), generator=generator)
    area = min_area + (1 - min_area) * area
    ratio = shape * torch.exp((2 * stretch - 1) * math.log(_WIDEST_CROP)) / aspects
    drawn = torch.stack([area * ratio, area / ratio]).sqrt()
    found, first = (drawn <= 1).all(0).max(0)

    ratio = aspects.clamp(shape / _WIDEST_CROP, shape * _WIDEST_CROP) / aspects
    central = torch.stack([ratio, 1 / ratio]).clamp(max=1)
    size = torch.where(found, drawn[:, first, torch.arange(len(aspects))], central)
    place = torch.where(found, torch.rand(size.shape, generator=generator), 0.5)
    return torch.cat([(1 - size) * place, size])


def resize_boxes(pictures: Tensor, sizes: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """Each box, resized bilinearly, of uint8 pictures as `ImageSet.take_uncropped` gives them."""
    if pictures.is_cpu and height * width > _BATCHED_PIXELS:
        return _resize_singly(pictures, sizes, boxes, height, width)
    count, pixels, channels = pictures.shape
    left, top, box_width, box_height = boxes
    ys, down = _neighbours(top, box_height, sizes[:, :1], height)
    xs, across = _neighbours(left, box_width, sizes[:, 1:], width)
    each, first = torch.arange(count)[:, None], xs[0, :, :1]

    # Blend the rows above and below. Of each, as much is taken as the widest box needs.
    length = (int((xs - first).max()) + 1) * channels
    starts = (each * pixels + ys * sizes[:, 1:] + first) * channels
    rows = _runs(F.pad(pictures.flatten(), (0, length)), starts.flatten(), length)
    above, below = rows.view(2, count, height, length).float()
    rows = above.lerp_(below, send(down, pictures.device)[:, :, None])

    # Then the columns, turned into rows, which are far quicker to gather.
    columns = rows.mT.reshape(-1, channels * height)
    picks = send((each * (length // channels) + xs - first).flatten(), pictures.device)
    before, after = columns.index_select(0, picks).view(2, count, width, channels * height)
    blended = before.lerp_(after, send(across, pictures.device)[:, :, None]).round_()
    turned = blended.to(torch.uint8).view(count, width * channels, height)
    return from_rows(turned.mT.contiguous(), channels)


def _neighbours(start: Tensor, extent: Tensor, pixels: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the two old pixels around each new one, and the weight of the second."""
    centres = start[:, None] + extent[:, None] * (torch.arange(size) + 0.5) / size
    positions = (centres * pixels - 0.5).clamp(min=0).minimum(pixels - 1)
    return torch.stack([positions.floor(), positions.ceil()]).long(), positions.frac()


def _resize_singly(
    pictures: Tensor, sizes: Tensor, boxes: Tensor, height: int, width: int
) -> Tensor:
    """With boxes of whole pixels, torch's kernel for bytes is four times as fast on a CPU."""
    sides = sizes.T.flip(0)
    extents = (boxes[2:] * sides).round().clamp(min=1)
    starts = (boxes[:2] * sides).round().minimum(sides - extents)
    numbers = torch.cat([starts, starts + extents, sides]).long().T.tolist()
    crops = []
    for pixels, (left, top, right, bottom, columns, rows) in zip(pictures, numbers, strict=True):
        image = pixels[: rows * columns].view(1, rows, columns, -1).permute(0, 3, 1, 2)
        crop = image[:, :, top:bottom, left:right]
        crops.append(F.interpolate(crop, (height, width), mode="bilinear"))
    return torch.cat(crops)


def holes(batch: Tensor, side: int | Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """The rows (B, H) and columns (B, W) of a square centred anywhere, cut off by the edges."""

    def span(size: int) -> Tensor:
        start = torch.randint(size, (len(batch), 1), generator=generator) - side // 2
        return send(
            (start <= torch.arange(size)) & (torch.arange(size) < start + side), batch.device
        )

    return span(batch.shape[2]), span(batch.shape[3])
