"""A set of decoded, labelled images that hands out batches, from memory or from disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from lowkey.data.cache import CachedImages

_STATISTICS_BYTES = 2**24  # of pixels that the mean and deviation are taken from


@dataclass(frozen=True, eq=False)
class Store:
    """One split's pixels, which all of its subsets share. Tensors are uint8 (N, H, W, C)."""

    key: str
    names: Sequence[str]
    groups: Tensor
    pixels: Tensor | CachedImages
    uncropped: Tensor | CachedImages | None = None
    aspects: Tensor | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Indices are int64 CPU tensors. Batches are uint8 (B, C, H, W), channels-last, on `device`."""

    store: Store
    rows: Tensor  # positions in the store
    labels: Tensor
    true_labels: Tensor  # before any injected noise

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def key(self) -> str:
        """Identifies the pixels of the whole store; `rows` says which of them are in this set."""
        return self.store.key

    @property
    def device(self) -> torch.device:
        return self.store.device

    @cached_property
    def names(self) -> Sequence[str]:
        return [self.store.names[row] for row in self.rows.tolist()]

    @cached_property
    def groups(self) -> Tensor:
        """A number an image, shared by duplicates, also across splits."""
        return self.store.groups[self.rows]

    def take(self, indices: Tensor) -> Tensor:
        return self._gather(self.store.pixels, self.rows[indices])

    def take_uncropped(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Whole pictures squeezed to a square, and on the CPU each one's width over its height."""
        if self.store.uncropped is None or self.store.aspects is None:
            raise RuntimeError("Only a training split loaded with uncropped=True has these.")
        rows = self.rows[indices]
        return self._gather(self.store.uncropped, rows), self.store.aspects[rows]

    def batches(self, size: int) -> Iterator[Tensor]:
        for start in range(0, len(self), size):
            yield self._gather(self.store.pixels, self.rows[start : start + size])

    def subset(self, indices: Tensor) -> "ImageSet":
        return ImageSet(
            self.store, self.rows[indices], self.labels[indices], self.true_labels[indices]
        )

    def to(self, device: torch.device | str) -> "ImageSet":
        """Pixels held in memory move to `device` now, those on disk a batch at a time."""
        store, device = self.store, torch.device(device)
        pixels = store.pixels.to(device) if isinstance(store.pixels, Tensor) else store.pixels
        whole = store.uncropped
        whole = whole.to(device) if isinstance(whole, Tensor) else whole
        return replace(self, store=replace(store, pixels=pixels, uncropped=whole, device=device))

    def mean_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Of each channel on a scale of 0 to 1, from evenly spaced images."""
        image_bytes = self.take(torch.tensor([0])).numel()
        count = min(len(self), max(64, _STATISTICS_BYTES // image_bytes))
        sample = self.take(torch.arange(count) * len(self) // count).cpu()
        # Counting grey levels is exact, so the result is the same with any number of threads.
        counts = torch.stack(
            [plane.flatten().bincount(minlength=256) for plane in sample.unbind(1)]
        )
        shares = counts.double() / counts.sum(1, keepdim=True)
        levels = torch.arange(256, dtype=torch.float64) / 255
        mean = (shares * levels).sum(1)
        std = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt().clamp(min=1 / 255)
        return tuple(mean.tolist()), tuple(std.tolist())

    def _gather(self, pixels: Tensor | CachedImages, rows: Tensor) -> Tensor:
        without_waiting = self.device.type == "cuda"
        if isinstance(pixels, Tensor):
            batch = pixels.index_select(0, rows.to(self.device, non_blocking=without_waiting))
        else:
            batch = torch.from_numpy(pixels.read(rows.numpy()))
            batch = batch.to(self.device, non_blocking=without_waiting)
        return batch.permute(0, 3, 1, 2)
