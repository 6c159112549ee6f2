"""NumPy's NPZ files, read without pickle."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowkey.data.listing import SPLIT_WORDS, UNSPLIT, Listings, some, split_named
from lowkey.data.readers.columns import Columns, choose_column, choose_label
from lowkey.data.readers.memory import list_array
from lowkey.errors import UsageError

_CLASS_KEYS = ("classes", "class_names", "label_names")


def read_npz(path: Path, columns: Columns) -> Listings:
    """Arrays of images and of labels, with the split in their keys, as in `x_train`, if any."""
    arrays = _load(path)
    classes = _pop_class_names(arrays)
    by_split: dict[str, dict[str, str]] = {}
    for key in arrays:
        split = split_named(key) or UNSPLIT
        by_split.setdefault(split, {})[_without_split(key)] = key
    unsplit = by_split.pop(UNSPLIT, {}) if len(by_split) > 1 else {}
    if stray := [key for key in unsplit.values() if arrays[key].ndim > 2]:
        raise UsageError(f"{path}: the images in {some(stray)} belong to no split.")

    listings = {}
    for split, keys in by_split.items():
        header = list(keys)
        batches = [name for name in header if arrays[keys[name]].ndim > 2]
        if not batches:
            shapes = ", ".join(f"{key} {arrays[key].shape}" for key in keys.values())
            raise UsageError(f"{path} needs images as (N, H, W) or (N, H, W, C), and has {shapes}.")
        key = keys[choose_column("path", _without_split(columns.path), header, str(path), batches)]
        labels: Any = [None] * len(arrays[key])
        if len(header) > len(batches):
            given = _without_split(columns.label) or ("y" if "y" in header else "")
            labels = arrays[keys[choose_label(given, header, str(path), batches)]]
        name = f"{path.name}:{key}"
        listings[split] = list_array(arrays[key], labels, name, classes=classes, file=path)
    return listings


def _load(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise UsageError(
                f"{path} holds Python objects, which only pickle can read, and pickle can run "
                "code. Save arrays of numbers or of text, as in labels.astype(str)."
            ) from None
        raise UsageError(f"Cannot read {path}: {error}.") from error


def _pop_class_names(arrays: dict[str, NDArray[Any]]) -> list[str] | None:
    """The array that names the classes, unless it holds the only labels that there are."""
    could_be_labels = [key for key, array in arrays.items() if array.ndim in (1, 2)]
    for key in _CLASS_KEYS:
        if key in could_be_labels and len(could_be_labels) > 1 and arrays[key].dtype.kind in "US":
            return list(map(str, arrays.pop(key).astype(str).ravel()))
    return None


def _without_split(key: str) -> str:
    words = "|".join(sorted(SPLIT_WORDS, key=len, reverse=True))
    return re.sub(words, "", key.lower()).strip("_- ")
