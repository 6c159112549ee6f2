"""ImageNet and Tiny-ImageNet, as their makers, Kaggle and the Hugging Face hub lay them out.

Their test labels are secret, so `val` is the test split.
"""

import io
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

from lowkey.data.listing import Listings, list_files, split_named, split_rows
from lowkey.data.readers.columns import Columns, choose_column
from lowkey.data.readers.matlab import matlab_arrays
from lowkey.data.readers.text import read_cells
from lowkey.data.walking import Folder
from lowkey.errors import UsageError

_DEVKIT = "ILSVRC2012_devkit_t12"
_KAGGLE_FOLDERS = ("ILSVRC", "Data", "CLS-LOC")
_KAGGLE_LABELS = "LOC_val_solution.csv"
_TINY_LABELS = "val_annotations.txt"
_HUB_NAME = re.compile(r"(?:n\d{8}|ILSVRC2012_val)_\d+_(n\d{8})\.JPEG")


def is_imagenet(classes: Sequence[str]) -> bool:
    """Whether these are WordNet ids, or the names that the hub gives them."""
    return "tench, Tinca tinca" in classes or all(re.fullmatch(r"n\d{8}", c) for c in classes)


def read_imagenet(root: Folder) -> Listings | None:
    if hub := _read_hub(root):
        return hub
    folder, start = root, ""
    for name in _KAGGLE_FOLDERS:
        if name in folder.folders:
            folder, start = folder.folders[name], f"{start}{name}/"
    if not (val := folder.folders.get("val")):
        return None
    if _TINY_LABELS in val.files:
        text = (val.path / _TINY_LABELS).read_text("utf-8-sig", errors="replace")
        rows = (re.findall(r"[\w.]+", line) for line in text.splitlines())
        origin, listed = _TINY_LABELS, {row[0]: row[1] for row in rows if len(row) > 1}
    elif any(name.startswith("ILSVRC2012_val_") for name in val.files if name.endswith(".JPEG")):
        origin, listed = _val_labels(folder.path)
    elif folder.path.name == _KAGGLE_FOLDERS[-1]:
        origin, listed = "the names of the folders", {}
    else:
        return None

    listings = {}
    for split, name in (("train", "train"), ("test", "val")):
        images = list(folder.folders[name].images()) if name in folder.folders else []
        labels = [_label(image, listed if split == "test" else {}, origin) for image in images]
        names = [f"{start}{name}/{image}" for image in images]
        how = origin if split == "test" else "the names of the folders"
        listings[split] = list_files(root.path, names, labels, how)
    return {split: listing for split, listing in listings.items() if listing.names}


def _label(image: str, listed: dict[str, str], origin: str) -> str | None:
    """The class folder that an image has been sorted into, or else what the list says."""
    *folders, file = image.split("/")
    sorted_as = next((name for name in folders if name != "images"), None)
    if sorted_as and listed.get(file, sorted_as) != sorted_as:
        raise UsageError(
            f"{origin} labels val/{image} {listed[file]}, against its folder. "
            "Move the image, or move that file away to go by the folders."
        )
    return sorted_as or listed.get(file)


def _read_hub(root: Folder) -> Listings | None:
    """The hub's archives hold no class folders: each image's name ends with its class."""
    homes = {"": root} | {f"{n}/": inner for n, inner in root.folders.items() if split_named(n)}
    names, labels, splits = [], [], []
    for start, home in homes.items():
        for match in filter(None, map(_HUB_NAME.fullmatch, home.files)):
            names.append(start + match[0])
            labels.append(match[1])
            splits.append(split_named(start) or split_named(match[0]) or "train")
    if not names:
        return None
    return split_rows(list_files(root.path, names, labels, "the names of the images"), splits)


def _val_labels(folder: Path) -> tuple[str, dict[str, str]]:
    """Where the labels of a flat `val` folder are, and the label of each file."""
    for place in (folder, *folder.parents[: len(_KAGGLE_FOLDERS)]):
        if (table := place / _KAGGLE_LABELS).is_file():
            cells = read_cells(table, Columns())
            titles = ("ImageId", "PredictionString")
            ids, found = (cells[choose_column("", t, list(cells), str(table))] for t in titles)
            rows = zip(ids, found, strict=True)
            # A row holds a class and a box for each object, and all are of one class.
            return table.name, {f"{image}.JPEG": boxes.partition(" ")[0] for image, boxes in rows}
    return _DEVKIT, _devkit_labels(folder)


def _devkit_labels(folder: Path) -> dict[str, str]:
    """From the development kit, whose class numbers are not the sorted order of WordNet ids."""
    truth = _devkit_file(folder, "ILSVRC2012_validation_ground_truth.txt")
    meta = io.BytesIO(_devkit_file(folder, "meta.mat"))
    (synsets,) = matlab_arrays(meta, f"{_DEVKIT}/data/meta.mat", "synsets")
    try:
        ids = {int(s["ILSVRC2012_ID"].item()): str(s["WNID"].item()) for s in synsets.ravel()}
        return {
            f"ILSVRC2012_val_{number:08d}.JPEG": ids[int(label)]
            for number, label in enumerate(truth.split(), 1)
        }
    except (ValueError, KeyError, IndexError) as error:
        raise UsageError(f"The {_DEVKIT} in {folder} is damaged: {error}.") from error


def _devkit_file(folder: Path, name: str) -> bytes:
    member = f"{_DEVKIT}/data/{name}"
    try:
        if (folder / member).is_file():
            return (folder / member).read_bytes()
        with tarfile.open(folder / f"{_DEVKIT}.tar.gz") as archive:
            return archive.extractfile(member).read()  # type: ignore[union-attr]
    except (OSError, EOFError, KeyError, tarfile.TarError) as error:
        raise UsageError(
            f"The labels of ImageNet's val folder come from {_DEVKIT}.tar.gz, "
            f"packed or unpacked, or from Kaggle's {_KAGGLE_LABELS}, in {folder}: {error}."
        ) from error
