"""A reviewer's decisions, read from a CSV and applied to images in memory. No file is touched."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lowkey.data.images import ImageSet
from lowkey.data.listing import SPLIT_WORDS, class_key, some
from lowkey.data.loading import Dataset
from lowkey.data.readers.columns import Columns, simplified
from lowkey.data.readers.text import read_cells
from lowkey.data.splits import Splits
from lowkey.errors import UsageError, unknown

COLUMNS = ("split", "path", "action", "label")
ACTIONS = ("keep", "relabel", "drop")
MAX_BYTES = 2**28
DROPPED = -1
_OUTSIDE = re.compile(r"^([A-Za-z]:)?[\\/]|(^|[\\/])\.\.[\\/]")  # absolute, or climbing up


@dataclass(frozen=True, eq=False)
class Corrections:
    """`labels` has each reviewed image's class, or DROPPED, by its split in the data and name."""

    dataset: Dataset
    labels: dict[tuple[str, str], int] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Empty if there are none."""
        content = ascii(sorted(self.labels.items())).encode()
        return hashlib.sha256(content).hexdigest()[:32] if self.labels else ""

    @cached_property
    def short_names(self) -> dict[str, str]:
        """For each path outside the data, its shortest end that tells it from all other names.

        A page and a CSV get shared, and should not say where the user's files lie.
        """
        names = {name for images in self.dataset.splits.values() for name in images.names}
        if not (long := set(filter(_OUTSIDE.search, names))):
            return {}
        parts = {name: tuple(re.split(r"[\\/]+", name)) for name in names}
        short, depth = dict[str, str](), 0
        while long:
            depth += 1
            ends = Counter(each[-depth:] for each in parts.values())
            done = {n for n in long if ends[parts[n][-depth:]] == 1 or depth >= len(parts[n])}
            short |= {name: "/".join(parts[name][-depth:]) for name in done}
            long -= done
        return short

    @property
    def rows(self) -> list[tuple[str, str, str, str]]:
        """As COLUMNS, so that the next round's file can hold this round's decisions too."""
        rows = []
        for split, images in self.dataset.splits.items() if self.labels else ():
            for name, old in dict(zip(images.names, images.labels.tolist(), strict=True)).items():
                if (new := self.labels.get((split, name))) is not None:
                    action = "drop" if new == DROPPED else "keep" if new == old else "relabel"
                    label = "" if new == DROPPED else self.dataset.classes[new]
                    rows.append((split, self.short_names.get(name, name), action, label))
        return rows

    def origin(self, split: str) -> str:
        """The split of the data that a run's `split` comes from."""
        return split if split in self.dataset.splits else "train"

    def reviewed(self, split: str, images: ImageSet) -> Tensor:
        """A mask of the images that a reviewer has vouched for."""
        origin = self.origin(split)
        return torch.tensor([(origin, name) in self.labels for name in images.names])

    def apply(self, splits: Splits) -> Splits:
        """After the split and any injected noise, so that both stay as the reviewer saw them."""
        if not self.labels:
            return splits
        train = self._applied("train", splits.train)
        left = set(train.labels.tolist()) if train else set()
        if train is None or (lost := set(splits.train.labels.tolist()) - left):
            names = [self.dataset.classes[label] for label in sorted(lost)] if train else []
            raise UsageError(
                f"The corrections leave no training image of {some(names) or 'any class'}. "
                "Keep one, or take the class out of the data."
            )
        val, test = self._applied("val", splits.val), self._applied("test", splits.test)
        return replace(splits, train=train, val=val, test=test)

    def _applied(self, split: str, images: ImageSet | None) -> ImageSet | None:
        if images is None:
            return None
        origin = self.origin(split)
        given = torch.tensor([self.labels.get((origin, name), 0) for name in images.names])
        labels, true_labels = (
            given.where(self.reviewed(split, images), old)
            for old in (images.labels, images.true_labels)
        )
        images = replace(images, labels=labels, true_labels=true_labels)
        return images.subset((labels != DROPPED).nonzero()[:, 0]) or None


def read_corrections(file: str, dataset: Dataset) -> Corrections:
    """What `file` says of `dataset`. With no file, nothing."""
    corrections = Corrections(dataset)
    if not file:
        return corrections
    path = Path(file)
    images = _images_by_path(corrections)
    unreadable = {_path_key(name) for name, _ in dataset.skipped}
    for split, name, action, label in _rows(path):
        if action not in ACTIONS:
            raise UsageError(
                f"{path}: the action for {name} is {action!r}, not keep, relabel or drop."
            )
        found = images.get(_path_key(name), {})
        found = {key: old for key, old in found.items() if split in ("", key[0])}
        if len(found) > 1:  # names that differ only in their slashes or accents
            found = {key: old for key, old in found.items() if key[1] == name} or found
        if len(found) > 1:
            raise UsageError(f"{path}: {name} is in several splits. Name one in a column 'split'.")
        if not found:
            if action == "drop" or _path_key(name) in unreadable:
                continue  # it is out of the way already
            place = f"data's {split} split" if split else "data"
            raise UsageError(f"{path}: {name} is not in the {place}. Mend or remove that row.")
        ((image, new),) = found.items()
        if action == "drop":
            new = DROPPED
        elif label or action == "relabel":
            new = _class_number(label, dataset.classes, f"{path}: {name}")
        if corrections.labels.setdefault(image, new) != new:
            raise UsageError(f"{path} has rows for {name} that disagree. Keep one of them.")
    if not corrections.labels:
        raise UsageError(f"{path} names no image of this data.")
    return corrections


def _rows(path: Path) -> Iterable[tuple[str, str, str, str]]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES >> 20} MB, too large for corrections.")
    cells = {simplified(title): column for title, column in read_cells(path, Columns()).items()}
    if missing := [title for title in ("path", "action") if title not in cells]:
        raise UsageError(
            f"{path} has no column {some(missing)}. Corrections have the columns "
            f"{', '.join(COLUMNS)}, as the page of `lowkey review RUN` saves them."
        )
    columns = (cells.get(title, [""] * len(cells["path"])) for title in COLUMNS)
    for row in zip(*columns, strict=True):
        split, name, action, label = ("" if cell is None else str(cell) for cell in row)
        yield SPLIT_WORDS.get(split.lower(), split), name, action.lower(), label


def _images_by_path(corrections: Corrections) -> dict[str, dict[tuple[str, str], int]]:
    """Under each spelling of a path: the split, the name and the label of its images."""
    found: dict[str, dict[tuple[str, str], int]] = {}
    for split, images in corrections.dataset.splits.items():
        for name, label in zip(images.names, images.labels.tolist(), strict=True):
            for spelling in {name, corrections.short_names.get(name, name)}:
                found.setdefault(_path_key(spelling), {})[split, name] = label
    return found


def _path_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").strip()


def _class_number(label: str, classes: Sequence[str], where: str) -> int:
    """A spreadsheet may have dropped leading zeros, or turned `true` into `TRUE`."""
    if label in classes:
        return classes.index(label)
    for key in (class_key, lambda name: class_key(name).casefold().lstrip("0")):
        alike = [number for number, name in enumerate(classes) if key(name) == key(label)]
        if label and len(alike) == 1:
            return alike[0]
    raise UsageError(f"{where}: {unknown('class', label, classes)}")
