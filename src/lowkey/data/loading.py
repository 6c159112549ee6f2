"""From a source to decoded splits that share one list of classes."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowkey.console import note
from lowkey.data.cache import CachedImages, Job
from lowkey.data.images import ImageSet, Store
from lowkey.data.listing import UNLABELLED, Listing, class_name, digest, some
from lowkey.data.sources import Source
from lowkey.data.view import View
from lowkey.errors import UsageError

# Small images are held in memory, up to a little more than Tiny-ImageNet. The rest stream.
_SMALL_IMAGE_BYTES = 64 * 64 * 3
_MEMORY_BYTES = 1_500_000_000
_UNCROPPED_SCALE = 8 / 7  # 256 px for a view of 224


@dataclass(frozen=True, eq=False)
class Dataset:
    classes: list[str]
    view: View
    splits: dict[str, ImageSet]  # data without splits is all "train"
    is_split: bool
    skipped: list[tuple[str, str]]  # name and reason

    @cached_property
    def fingerprint(self) -> str:
        """Changes with pixels, labels or classes, but not with where the files are."""
        summary = hashlib.sha256(ascii(self.classes).encode())
        for split, images in self.splits.items():
            summary.update(f"{split} {images.key}".encode())
            summary.update(images.labels.numpy().tobytes())
        return summary.hexdigest()[:32]

    def with_classes(self, names: Sequence[str]) -> "Dataset":
        """The same images, with labels that are positions in `names`."""
        position = {class_name(name): index for index, name in enumerate(names)}
        table = torch.tensor([position.get(name, -1) for name in self.classes])
        used = torch.cat([images.labels for images in self.splits.values()]).unique().tolist()
        if unknown := [self.classes[label] for label in used if table[label] < 0]:
            raise UsageError(
                f"The data has classes that the model does not know: {some(unknown)}. "
                f"The model's classes are {some(names, 20)}."
            )
        splits = {
            split: replace(images, labels=table[images.labels], true_labels=table[images.labels])
            for split, images in self.splits.items()
        }
        return replace(self, classes=list(names), splits=splits)

    def note_skipped(self, most: int = 10) -> None:
        if self.skipped:
            note(f"Skipped {len(self.skipped):,} of the images:")
            for name, reason in self.skipped[:most]:
                note(f"  {name}: {reason}")
            if len(self.skipped) > most:
                note("  and more, which `lowkey inspect` lists.")

    def leaks(self) -> dict[str, int]:
        """For `val` and `test`, how many of their images an earlier split holds too."""
        sets = list(self.splits.values())
        return {
            split: int(np.isin(images.groups, torch.cat([s.groups for s in sets[:index]])).sum())
            for index, (split, images) in enumerate(self.splits.items())
            if index
        }


def load_images(
    source: Source, view: View, *, splits: Iterable[str] | None = None, uncropped: bool = False
) -> Dataset:
    """Decode those of `splits` that the source has, by default all, or find them in the cache.

    With `uncropped`, the training split also gets whole pictures, for random resized crops.
    """
    wanted = list(source.splits if splits is None else splits)
    if not set(wanted) & set(source.splits):
        raise UsageError(
            f"The data has no {' or '.join(wanted)} split, only {', '.join(source.splits)}."
        )
    position = {name: index for index, name in enumerate(source.classes)}
    loaded, skipped = {}, []
    for split, listing in source.splits.items():
        if split not in wanted:
            continue
        is_labelled = listing.labels != UNLABELLED
        if not is_labelled.all():
            unlabelled = np.flatnonzero(~is_labelled).tolist()
            skipped += [(listing.names[row], "no label") for row in unlabelled]
            listing = listing.select(np.flatnonzero(is_labelled))
        identity = f"{source.location or listing.names[0]} {split}"
        store, rows, failures = _load_store(listing, view, identity)
        skipped += [(listing.names[row], reason) for row, reason in failures.items()]
        if uncropped and split == "train":
            store = _with_uncropped(store, listing.select(rows.numpy()), view, identity)
        table = torch.tensor([position.get(name, -1) for name in listing.classes])
        labels = table[torch.from_numpy(listing.labels)[rows]]
        loaded[split] = ImageSet(store, torch.arange(len(rows)), labels, labels)
    dataset = Dataset(source.classes, view, loaded, source.is_split, skipped)
    for split, count in dataset.leaks().items():
        if count:
            note(
                f"{count:,} of the {len(loaded[split]):,} {split} images are also in another "
                "split, which flatters their score. `lowkey inspect` lists them."
            )
    return dataset


def _load_store(
    listing: Listing, view: View, identity: str
) -> tuple[Store, Tensor, dict[int, str]]:
    """The readable pictures, their rows in the listing, and the reasons for the other rows."""
    array = listing.array
    pixels: Tensor | CachedImages
    failures: dict[int, str] = {}
    is_decoded = array is not None and array.shape[1:] == view.shape and view.crop == 1
    if array is not None and is_decoded and array.nbytes <= _MEMORY_BYTES:
        array = np.require(array, requirements=["C", "W"])
        pixels, rows = torch.from_numpy(array), np.arange(len(array))
        digests = np.array([digest(image) for image in array], np.uint64)
    else:
        cached = CachedImages(Job(listing, view), identity)
        rows, digests, failures = cached.rows, cached.digests, cached.failures
        if not len(rows):
            raise UsageError(
                f"None of {len(failures):,} images can be read. "
                f"The first is {listing.names[0]}: {failures[0]}."
            )
        pixels = _in_memory_if_small(cached, view)
    key = hashlib.sha256(ascii(view.shape).encode() + digests.tobytes()).hexdigest()[:32]
    names = [listing.names[row] for row in rows.tolist()]
    groups = torch.from_numpy((digests >> np.uint64(1)).astype(np.int64))
    return Store(key, names, groups, pixels), torch.from_numpy(rows), failures


def _with_uncropped(store: Store, listing: Listing, view: View, identity: str) -> Store:
    side = round(max(view.height, view.width) * _UNCROPPED_SCALE)
    square = View(side, side, view.channels)
    cached = CachedImages(Job(listing, square, squeeze=True), identity)
    for row, reason in cached.failures.items():
        raise UsageError(f"{listing.names[row]} changed while it was being loaded: {reason}.")
    whole = _in_memory_if_small(cached, square)
    return replace(store, uncropped=whole, aspects=torch.from_numpy(cached.aspects))


def _in_memory_if_small(cached: CachedImages, view: View) -> Tensor | CachedImages:
    image_bytes, count = view.height * view.width * view.channels, len(cached.rows)
    if image_bytes <= _SMALL_IMAGE_BYTES and count * image_bytes <= _MEMORY_BYTES:
        return torch.from_numpy(cached.read(np.arange(count)))
    return cached
