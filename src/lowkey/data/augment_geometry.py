"""Crops, flips and holes for a whole batch, each image with its own draw.

Batches are (B, C, H, W) on any device. Draws are made on the host, so nothing waits for the device.
"""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

_WIDEST_CROP = 4 / 3
_CROP_ATTEMPTS = 10
_BATCHED_PIXELS = 64 * 64


def send(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the device. From pinned memory, CUDA does so without draining its queue."""
    if device.type == "cuda":
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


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
    starts = send((lines * padded.shape[2] + left * channels).flatten(), batch.device)
    # A window's row is a run of bytes, so the crop is one gather from a view of all such runs.
    # The CPU's index_select copies a run at a time; other backends might first expand the view.
    runs = padded.flatten().unfold(0, width * channels, 1)
    rows = runs.index_select(0, starts) if batch.is_cpu else runs[starts]
    return from_rows(rows.unflatten(0, (count, height)), channels)


def mirror(batch: Tensor, chosen: Tensor) -> Tensor:
    """Flip left to right the images where `chosen`, a host tensor, is true."""
    batch = batch.contiguous(memory_format=torch.channels_last)
    both = torch.cat([as_rows(batch), as_rows(batch.flip(3))])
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


def resize_boxes(batch: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """Each uint8 image's box, resized bilinearly to `height` by `width`."""
    if batch.is_cpu and height * width > _BATCHED_PIXELS:
        return _resize_singly(batch, boxes, height, width)
    left, top, box_width, box_height = boxes
    channels = batch.shape[1]
    rows = _resample(as_rows(batch), top, box_height, height, group=1)
    columns = _resample(rows.mT, left, box_width, width, group=channels)
    return from_rows(columns.mT.contiguous(), channels)


def _resize_singly(batch: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """With boxes of whole pixels, torch's kernel for bytes is four times as fast on a CPU."""
    sides = torch.tensor([batch.shape[3], batch.shape[2]])[:, None]
    sizes = (boxes[2:] * sides).round().clamp(min=1)
    starts = (boxes[:2] * sides).round().minimum(sides - sizes)
    whole = torch.cat([starts, starts + sizes]).long().T.tolist()
    crops = [
        image[None, :, top:bottom, left:right]
        for image, (left, top, right, bottom) in zip(batch, whole, strict=True)
    ]
    return torch.cat([F.interpolate(crop, (height, width), mode="bilinear") for crop in crops])


def _resample(lines: Tensor, start: Tensor, extent: Tensor, size: int, group: int) -> Tensor:
    """Resize the middle axis of a uint8 tensor, along which `group` lines belong to each pixel.

    Each new line is a weighted sum of two old ones, which is what an embedding bag computes.
    """
    count, total, length = lines.shape
    pixels = total // group
    centres = start[:, None] + extent[:, None] * (torch.arange(size) + 0.5) / size
    positions = (centres * pixels - 0.5).clamp(0, pixels - 1).repeat_interleave(group, dim=1)
    offsets = torch.arange(count)[:, None] * total + torch.arange(group).repeat(size)
    neighbours = torch.stack([positions.floor(), positions.ceil()]).long() * group + offsets
    weights = torch.stack([1 - positions.frac(), positions.frac()])
    sums = F.embedding_bag(
        send(neighbours.flatten(1).T, lines.device),
        lines.contiguous().float().flatten(0, 1),
        mode="sum",
        per_sample_weights=send(weights.flatten(1).T, lines.device),
    )
    return sums.round_().to(torch.uint8).view(count, size * group, length)


def holes(batch: Tensor, side: int | Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """The rows (B, H) and columns (B, W) of a square centred anywhere, cut off by the edges."""

    def span(size: int) -> Tensor:
        start = torch.randint(size, (len(batch), 1), generator=generator) - side // 2
        return send(
            (start <= torch.arange(size)) & (torch.arange(size) < start + side), batch.device
        )

    return span(batch.shape[2]), span(batch.shape[3])
