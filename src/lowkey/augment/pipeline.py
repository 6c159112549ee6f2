"""Augmentation, a batch at a time, on the device that holds the images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from lowkey.augment.geometry import (
    as_rows,
    draw_boxes,
    either,
    from_rows,
    holes,
    mirror,
    padded_crop,
    resize_boxes,
)
from lowkey.augment.operations import apply_each, brightness, color, contrast
from lowkey.augment.policies import apply_policy
from lowkey.data.images import ImageSet
from lowkey.data.pictures import LUMA
from lowkey.devices import send
from lowkey.errors import UsageError
from lowkey.seeding import stream

MAX_PADDING = 256
_FLIP_BITS = 2**16  # images that far apart share a bit
# A column for each principal component of ImageNet's colours, as fb.resnet.torch gives them.
_COLOR_AXES = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))
_COLOR_SCALES = (0.2175, 0.0188, 0.0045)


class Mixed(NamedTuple):
    """Image `i` is `weights[i]` of itself, and for the rest the batch's image `partners[i]`."""

    partners: Tensor
    weights: Tensor


def normalize(batch: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """`(batch / 255 - mean) / std` for uint8 (B, C, H, W), as channels-last float32."""
    channels, width = batch.shape[1], batch.shape[3]
    per_channel = 255 * torch.tensor([list(mean), list(std)], dtype=torch.float32)
    centre, spread = send(per_channel.expand(2, channels).repeat(1, width), batch.device)
    rows = as_rows(batch).to(torch.float32, copy=True)
    return from_rows(rows.sub_(centre).div_(spread), channels)


@dataclass(frozen=True)
class Augment:
    """Makes training batches. It keeps no state: a batch depends on the call's arguments alone.

    Each technique draws from a stream of its own, so turning one on disturbs no other.
    """

    mean: Sequence[float]
    std: Sequence[float]
    seed: int
    crop: Literal["off", "padded", "resized"] = "padded"
    padding: int = 4
    min_area: float = 0.08
    flip: Literal["off", "random", "alternate"] = "random"
    vertical_flip: bool = False
    quarter_turns: bool = False
    policy: Literal["off", "autoaugment", "fast-autoaugment"] = "off"
    color_jitter: float = 0.0
    lighting: float = 0.0
    cutout: int = 0
    mixup: float = 0.0

    def check(self, height: int, width: int) -> None:
        """Refuse settings that cannot be meant for images of this size."""
        if self.padding > MAX_PADDING:
            raise UsageError(f"augment.padding is at most {MAX_PADDING}, not {self.padding}.")
        if self.quarter_turns and height != width:
            raise UsageError(f"augment.quarter_turns needs square images, not {height}×{width}.")
        if self.cutout >= 2 * max(height, width) - 1:
            raise UsageError(
                f"augment.cutout={self.cutout} would erase all of every {height}×{width} image."
            )

    def __call__(
        self, images: ImageSet, indices: Tensor, *, epoch: int, step: int, shard: int = 0
    ) -> tuple[Tensor, Mixed | None]:
        """The normalised, channels-last batch, and how Mixup mixed it, if it did.

        `step` counts through the whole run. `shard` tells apart the processes that share a step.
        """

        def draws(technique: str) -> Generator:
            return stream(self.seed, technique, step, shard)

        if self.crop == "resized":
            batch = _resized_crop(images, indices, self.min_area, draws("crop"))
        else:
            batch = images.take(indices)
        self.check(*batch.shape[2:])
        if self.policy != "off":
            batch = apply_policy(batch, self.policy, draws("policy"))
        if self.color_jitter:
            batch = _jitter(batch, self.color_jitter, draws("color-jitter"))
        if self.crop == "padded":
            batch = padded_crop(batch, self.padding, draws("crop"))
        if self.flip == "random":
            batch = mirror(batch, torch.rand(len(batch), generator=draws("flip")) < 0.5)
        elif self.flip == "alternate":
            batch = mirror(batch, self._flip_bits[images.rows[indices] % _FLIP_BITS] != epoch % 2)
        if self.vertical_flip:
            chosen = torch.rand(len(batch), generator=draws("vertical-flip")) < 0.5
            batch = either(batch, batch.flip(2), chosen)
        if self.quarter_turns:
            quarter, half = torch.rand(2, len(batch), generator=draws("turns")) < 0.5
            batch = either(batch, batch.rot90(1, (2, 3)), quarter)
            batch = either(batch, batch.flip(2, 3), half)

        batch = normalize(batch, self.mean, self.std)
        if self.lighting:
            _add_lighting(batch, self.lighting, self.std, draws("lighting"))
        if self.cutout:
            _cut_out(batch, self.cutout, draws("cutout"))
        return _mix(batch, self.mixup, draws("mixup")) if self.mixup else (batch, None)

    @cached_property
    def _flip_bits(self) -> Tensor:
        return torch.randint(2, (_FLIP_BITS,), generator=stream(self.seed, "alternate-flip"))


def _resized_crop(
    images: ImageSet, indices: Tensor, min_area: float, generator: Generator
) -> Tensor:
    pictures, sizes = images.take_uncropped(indices)
    height, width, _ = images.store.view.shape
    aspects = sizes[:, 1] / sizes[:, 0]
    if images.store.view.crop_mode == "squash":  # crops are of the picture as prediction sees it
        aspects = torch.full_like(aspects, width / height)
    boxes = draw_boxes(aspects, min_area, width / height, generator)
    return resize_boxes(pictures, sizes, boxes, height, width)


def _jitter(batch: Tensor, strength: float, generator: Generator) -> Tensor:
    """Brightness, contrast and saturation, by factors within `strength` of 1, in a random order."""
    orders, factors = torch.rand(2, 3, len(batch), generator=generator)
    batch = batch.clone(memory_format=torch.contiguous_format)
    for choices, factor in zip(orders.argsort(0), 1 + strength * (2 * factors - 1), strict=True):
        apply_each(batch, (brightness, contrast, color), choices, factor)
    return batch


def _add_lighting(
    batch: Tensor, strength: float, std: Sequence[float], generator: Generator
) -> None:
    """AlexNet's noise: one shift of colour an image, along ImageNet's principal components."""
    count, channels, _, width = batch.shape
    amounts = strength * torch.randn(count, 3, generator=generator) * torch.tensor(_COLOR_SCALES)
    shifts = amounts @ torch.tensor(_COLOR_AXES).T
    if channels == 1:
        shifts = shifts @ torch.tensor(LUMA)[:, None]
    shifts = send(shifts / torch.tensor(std), batch.device)
    as_rows(batch).add_(shifts.repeat(1, width)[:, None])


def _cut_out(batch: Tensor, side: int, generator: Generator) -> None:
    """Zero a square after normalisation, which fills it with the mean colour."""
    rows, columns = holes(batch, side, generator)
    columns = columns.repeat_interleave(batch.shape[1], dim=1)
    as_rows(batch).masked_fill_(rows[:, :, None] & columns[:, None], 0)


def _mix(batch: Tensor, alpha: float, generator: Generator) -> tuple[Tensor, Mixed]:
    partners = send(torch.randperm(len(batch), generator=generator), batch.device)
    # torch's Beta distribution takes no generator.
    weights = np.random.default_rng(generator.initial_seed()).beta(alpha, alpha, len(batch))
    mixed = Mixed(partners, send(torch.from_numpy(weights).float(), batch.device))
    rows = as_rows(batch)
    blended = rows.index_select(0, partners).lerp_(rows, mixed.weights[:, None, None])
    return from_rows(blended, batch.shape[1]), mixed
