"""From a source to decoded splits that share one list of classes."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowkey.console import Notice, note
from lowkey.data.cache import CachedImages, content_keys
from lowkey.data.eviction import Lease, explaining_disk_errors, make_room
from lowkey.data.images import ImageSet, Store
from lowkey.data.listing import UNLABELLED, Listing, Rows, class_key, digest, some
from lowkey.data.pictures import Pixels, UnreadableImageError, to_uint8
from lowkey.data.sources import Source
from lowkey.data.view import View
from lowkey.errors import UsageError

# Small images are held in memory, up to a little more than Tiny-ImageNet. The rest stream.
_SMALL_IMAGE_BYTES = 64 * 64 * 3
_MEMORY_BYTES = 1_500_000_000
_CHUNK_BYTES = 2**24
_LISTED = 10  # skipped images that a warning names


@dataclass(frozen=True, eq=False)
class Dataset:
    classes: list[str]
    view: View
    splits: dict[str, ImageSet]  # data without splits is all "train"
    is_split: bool
    skipped: list[tuple[str, str]]  # name and reason
    notices: Sequence[Notice] = ()  # warnings beyond those that follow from the other fields
    scores_leaks: bool = (
        True  # as benchmarks do; otherwise scores leave out copies of training images
    )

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
        position = {class_key(name): index for index, name in enumerate(names)}
        table = torch.tensor([position.get(class_key(name), -1) for name in self.classes])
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

    @property
    def warnings(self) -> list[Notice]:
        found = [*self.notices]
        if self.skipped:
            listed = "".join(f"\n  {name}: {why}" for name, why in self.skipped[:_LISTED])
            more = "\n  and more, which `lowkey inspect` lists." if self.skipped[_LISTED:] else ""
            message = f"Skipped {len(self.skipped):,} of the images:{listed}{more}"
            found.append(Notice(code="skipped", message=message))
        for split, count in self.leaks().items():
            if count:
                is_left_out = len(self.fair_rows(split)) < len(self.splits[split])
                effect = (
                    "and its score leaves out the copies of training images"
                    if is_left_out
                    else "which flatters their score"
                )
                message = (
                    f"{count:,} of the {len(self.splits[split]):,} {split} images are also in "
                    f"another split, {effect}. "
                    "`lowkey inspect` lists them."
                )
                found.append(Notice(code="leak", message=message))
        return found

    def print_warnings(self) -> None:
        for warning in self.warnings:
            note(warning["message"])

    def leaked(self, split: str) -> Tensor:
        """A mask of the images of `val` or `test` that have a copy in the training split."""
        if split == "train" or "train" not in self.splits:
            return torch.zeros(len(self.splits[split]), dtype=torch.bool)
        return torch.isin(self.splits[split].copies, self.splits["train"].copies)

    def fair_rows(self, split: str) -> Tensor:
        """The rows that a split's score is taken on: all, where otherwise none would be left."""
        leaked = self.leaked(split)
        return (~leaked | leaked.all() | self.scores_leaks).nonzero().flatten()

    def leaks(self) -> dict[str, int]:
        """For `val` and `test`, how many of their images an earlier split holds too."""
        sets = list(self.splits.values())
        return {
            split: int(np.isin(images.copies, torch.cat([s.copies for s in sets[:index]])).sum())
            for index, (split, images) in enumerate(self.splits.items())
            if index
        }


def load_images(
    source: Source, view: View, *, splits: Iterable[str] | None = None, uncropped: bool = False
) -> Dataset:
    """Decode those of `splits` that the source has, by default all, or find them in the cache.

    With `uncropped`, the training split is kept as whole pictures, for random resized crops.
    """
    wanted = list(source.splits if splits is None else splits)
    if not set(wanted) & set(source.splits):
        raise UsageError(
            f"The data has no {' or '.join(wanted)} split, only {', '.join(source.splits)}."
        )
    position = {name: index for index, name in enumerate(source.classes)}
    jobs, loaded, skipped = {}, {}, []
    with explaining_disk_errors():
        lease = Lease()
        for split, listing in source.splits.items():
            if split not in wanted:
                continue
            is_labelled = listing.labels != UNLABELLED
            if not is_labelled.all():
                unlabelled = np.flatnonzero(~is_labelled).tolist()
                skipped += [(listing.names[row], "no label") for row in unlabelled]
                listing = listing.select(np.flatnonzero(is_labelled))
            jobs[split] = _Job(listing, view, uncropped and split == "train", lease)
        make_room(sum(copy.missing_bytes for job in jobs.values() for copy in job.to_store))
        for split, job in jobs.items():
            listing, (store, rows, failures) = job.listing, job.run()
            skipped += [(listing.names[row], reason) for row, reason in failures.items()]
            table = torch.tensor([position.get(name, -1) for name in listing.classes])
            labels = table[torch.from_numpy(listing.labels[rows])]
            loaded[split] = ImageSet(store, torch.arange(len(rows)), labels, labels)
    return Dataset(source.classes, view, loaded, source.is_split, skipped)


class _Job:
    """The loading of one split. What it will add to the cache is known before it runs."""

    def __init__(self, listing: Listing, view: View, uncropped: bool, lease: Lease) -> None:
        self.listing, self.view, array = listing, view, listing.array
        is_decoded = array is not None and array.shape[1:] == view.shape and view.crop == 1
        is_held = array is not None and is_decoded and array.size <= _MEMORY_BYTES
        keys = content_keys(listing, lease) if uncropped or not is_held else None
        self.views = None if is_held else CachedImages(listing, keys, view, lease)
        self.whole = CachedImages(listing, keys, view, lease, whole=True) if uncropped else None
        # Beside whole pictures, few views are ever needed, and files can give those later.
        self.views_wait = uncropped and keys is not None
        copies = (None if self.views_wait else self.views, self.whole)
        self.to_store = [copy for copy in copies if copy]

    def run(self) -> tuple[Store, Rows, dict[int, str]]:
        """The readable pictures, their rows in the listing, and the reasons for the other rows."""
        listing, views, whole = self.listing, self.views, self.whole
        failures = {row: why for copy in self.to_store for row, why in copy.store_all().items()}
        rows = np.delete(np.arange(len(listing.labels)), list(failures))
        if not len(rows):
            raise UsageError(
                f"None of {len(failures):,} images can be read. "
                f"The first is {listing.names[0]}: {failures[0]}."
            )
        for copy in filter(None, (views, whole)):
            copy.rows = rows
        pixels: Tensor | CachedImages
        if views:
            digests = self.to_store[0].view_digests
            pixels = views if self.views_wait else self._in_memory_if_small(views)
        else:
            assert listing.array is not None
            array = listing.array[rows] if failures else listing.array
            array = np.require(_as_uint8(array, self.view), requirements=["C", "W"])
            digests = np.array([digest(image) for image in array], np.uint64)
            pixels = torch.from_numpy(array)
        store = Store(self.view, [listing.names[row] for row in rows.tolist()], digests, pixels)
        if whole:
            sizes = torch.from_numpy(whole.sizes)
            whole.shape = (int(sizes.prod(1).max()), self.view.channels)
            store = replace(store, uncropped=self._in_memory_if_small(whole), sizes=sizes)
        return store, rows, failures

    def _in_memory_if_small(self, cached: CachedImages) -> Tensor | CachedImages:
        shape = (len(cached.rows), *cached.shape)
        if math.prod(self.view.shape) > _SMALL_IMAGE_BYTES or math.prod(shape) > _MEMORY_BYTES:
            return cached
        pixels = np.empty(shape, np.uint8)
        cached.read(np.arange(len(pixels)), pixels)
        return torch.from_numpy(pixels)


def _as_uint8(images: NDArray[Any], view: View) -> Pixels:
    if images.dtype == np.uint8:
        return images
    chunks = np.array_split(images, min(len(images), 1 + images.nbytes // _CHUNK_BYTES))
    try:
        return np.concatenate([to_uint8(chunk, view.levels) for chunk in chunks])
    except UnreadableImageError as error:
        raise UsageError(f"Cannot use the array of images: {error}.") from None
