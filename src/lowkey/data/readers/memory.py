"""Arrays, data frames, and the data sets of torch and its kin."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from lowkey.data.listing import (
    UNSPLIT,
    Listing,
    Listings,
    Rows,
    encode_labels,
    list_files,
    row_stamps,
    split_named,
    split_rows,
)
from lowkey.data.pictures import (
    Picture,
    UnreadableImageError,
    channels_last,
    check_array,
)
from lowkey.data.readers.class_names import class_names, named_labels
from lowkey.data.readers.columns import PATH_NAMES, Columns, choose_column, choose_label, matching
from lowkey.data.readers.labels import scalar
from lowkey.data.readers.table import (
    Table,
    check_listed_once,
    labels_and_splits,
    read_table,
    row_groups,
)
from lowkey.data.walking import Folder
from lowkey.errors import UsageError

_GIVEN = "the data in memory"


def list_array(
    images: NDArray[Any] | torch.Tensor,
    labels: Any,
    name: str,
    *,
    classes: Sequence[str] | None = None,
    file: Path | None = None,
) -> Listing:
    """A batch of images whose rows are called `name[0]` and so on. `file` is where it came from."""
    values = _label_values(labels, len(images), name)
    try:
        array = channels_last(images) if values else np.empty((0, 1, 1, 1), np.uint8)
        check_array(array)
    except UnreadableImageError as error:
        raise UsageError(f"Cannot use {name}: {error}.") from None
    return Listing(
        _row_names(name, len(array)),
        *encode_labels(values, classes),
        read=lambda rows: (array[row] for row in rows.tolist()),
        stamps=(lambda: row_stamps(file, name, len(array))) if file else None,
        array=array,
        origin="the files that hold the images" if file else _GIVEN,
    )


def read_object(data: Any, name: str, columns: Columns) -> Listings:
    """A data frame, `(images, labels)`, or a data set whose items are `(image, label)` or dicts."""
    if isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return _read_frame(data, name, columns)
    return {UNSPLIT: _list_object(data, name, columns)}


def _read_frame(frame: Any, name: str, columns: Columns) -> Listings:
    """As a CSV file of it would be read, from the current folder. It may hold images too."""
    if frame.index.name or frame.index.inferred_type == "string":  # it may hold the paths
        frame = frame.reset_index(allow_duplicates=True)
    if frame.empty or frame.columns.has_duplicates:
        raise UsageError("The data frame needs some rows, and a different name for each column.")
    cells = {
        str(title): [str(cell) if isinstance(cell, Path) else cell for cell in _values(column)]
        for title, column in frame.items()
    }
    table = Table(cells, "the data frame", Folder(Path.cwd()), split_named(name))
    pictures = [title for title, values in cells.items() if any(map(_is_picture, values[:50]))]
    image = ""
    if pictures:
        image = choose_column("path", columns.path, list(cells), table.where, pictures)
    if image not in pictures:
        return read_table(table, columns)[0]
    names = _row_names(name, len(frame))
    labels, column, splits = labels_and_splits(table, image, names, columns)
    values = [cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells[image]]
    listing = _list_dataset(list(zip(values, labels, strict=True)), name, Columns())
    groups = row_groups(table, image, columns)
    return split_rows(replace(listing, origin=table.origin(column), groups=groups), splits)


def _is_picture(cell: Any) -> bool:
    cell = cell.get("bytes") if isinstance(cell, dict) else cell
    return isinstance(cell, bytes | Image.Image) or getattr(cell, "ndim", 0) > 1


def _values(column: Any) -> list[Any]:
    """Plain values, with None for each of pandas's marks of a missing one."""
    if hasattr(column, "isna") and column.ndim == 1:
        return [None if gap else cell for cell, gap in zip(column, column.isna(), strict=True)]
    column = column.to_numpy() if hasattr(column, "isna") else column
    return list(column.tolist() if hasattr(column, "tolist") else column)


def _list_object(data: Any, name: str, columns: Columns) -> Listing:
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    if is_pair and (isinstance(data, tuple) or not isinstance(data[0], tuple | Mapping)):
        images, labels = data
        if isinstance(images, torch.Tensor) or getattr(images, "ndim", 1) > 1:
            is_tensor = isinstance(images, torch.Tensor)
            return list_array(images if is_tensor else np.asarray(images), labels, name)
        if not hasattr(images, "__len__"):
            raise UsageError(f"Expected (images, labels), but got a {type(images).__name__} first.")
        pictures = list(images)
        values = _label_values(labels, len(pictures), name)
        if all(isinstance(picture, str | Path) for picture in pictures):
            listing = list_files(Path.cwd(), list(map(str, pictures)), values, _GIVEN)
            check_listed_once(listing, name)
            return listing
        data = list(zip(pictures, values, strict=True))
    if isinstance(data, torch.utils.data.DataLoader):
        data = data.dataset
    if isinstance(data, torch.utils.data.IterableDataset) or not hasattr(data, "__getitem__"):
        if not hasattr(data, "__iter__"):
            raise UsageError(
                f"A {type(data).__name__} is not data. "
                "Pass a path, a data set's name, (images, labels) or a torch Dataset."
            )
        data = [item for item in data]  # noqa: C416 (list() would ask for a length)
    return _list_dataset(data, name, columns)


def _list_dataset(data: Any, name: str, columns: Columns) -> Listing:
    if _is_plain_image_folder(data):  # its files can be decoded in parallel, and cached
        known = class_names(data) or {}
        paths, targets = [str(path) for path, _ in data.samples], [y for _, y in data.samples]
        return list_files(Path.cwd(), paths, [known.get(y, y) for y in targets], _GIVEN)
    if not hasattr(data, "__len__"):
        raise UsageError(f"{type(data).__name__} needs a __len__, or to be an IterableDataset.")
    image_key: int | str = 0
    label_key: int | str = 1
    first = next((item for item in _items(data, range(len(data))) if _is_item(item)), None)
    if isinstance(first, Mapping):
        header = list(first)
        image_key = choose_column("path", columns.path, header, name, matching(PATH_NAMES, header))
        label_key = choose_label(columns.label, header, name, [image_key])

    labels, failures = [], {}
    for row, item in enumerate(_items(data, range(len(data)))):
        if isinstance(item, UnreadableImageError):
            failures[row] = item
        elif not _is_item(item):
            raise UsageError(f"{name}[{row}] should be (image, label), with one label an image.")
        elif isinstance(item[image_key], np.ndarray | torch.Tensor):
            _check_array(item[image_key], f"{name}[{row}]")
        labels.append(None if row in failures else scalar(item[label_key]))
    if failures and len(failures) == len(labels):
        raise UsageError(f"No item of the data set can be read. The first: {failures[0]}.")

    def read(rows: Rows) -> Iterator[Picture | UnreadableImageError]:
        for item in _items(data, rows.tolist()):
            yield item if isinstance(item, UnreadableImageError) else item[image_key]

    names = _row_names(name, len(labels))
    for row, error in failures.items():
        names[row] += f" ({error})"
    return Listing(
        names, *encode_labels(*named_labels(data, labels, label_key)), read, origin=_GIVEN
    )


def _items(data: Any, rows: Sequence[int]) -> Iterator[Any]:
    for row in rows:
        try:
            yield data[row]
        except OSError as error:  # how Pillow reports a damaged file; other errors are bugs
            yield UnreadableImageError(str(error))


def _is_item(item: Any) -> bool:
    if isinstance(item, tuple | list) and len(item) > 1:
        return isinstance(scalar(item[1]), int | float | str | None)
    return isinstance(item, Mapping)


def _check_array(array: NDArray[Any] | torch.Tensor, name: str) -> None:
    """Normalised tensors are a mistake in the whole set; skipping most of it would hide that."""
    try:
        check_array(channels_last(array[None]))
    except UnreadableImageError as error:
        raise UsageError(f"Cannot use {name}: {error}.") from None


def _is_plain_image_folder(data: Any) -> bool:
    module = sys.modules.get("torchvision.datasets.folder")
    if module is None or type(data) is not module.ImageFolder:
        return False
    is_untransformed = data.transform is None and data.target_transform is None
    return is_untransformed and data.loader is module.default_loader


def _label_values(labels: Any, count: int, name: str) -> list[Any]:
    if not hasattr(labels, "__len__") or len(labels) != count:
        found = len(labels) if hasattr(labels, "__len__") else "no"
        raise UsageError(f"{name} has {count} images and {found} labels.")
    return list(map(scalar, _values(labels)))


def _row_names(name: str, count: int) -> list[str]:
    return [f"{name}[{row}]" for row in range(count)]
