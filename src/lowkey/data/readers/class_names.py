"""The names of a torch data set's integer labels, through joins, subsets and wrappers."""

import bisect
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from lowkey.data.listing import UNLABELLED, distinct_names
from lowkey.data.readers.labels import scalar
from lowkey.errors import UsageError

_MOST_WRAPPERS = 20


def named_labels(
    data: Any, labels: list[Any], key: int | str
) -> tuple[list[Any], list[str] | None]:
    """The labels as names, and the classes in order, if the data set names every one of them."""
    known: dict[int, dict[int, str] | None] = {}

    def names_of(part: Any) -> dict[int, str] | None:
        if id(part) not in known:
            known[id(part)] = class_names(part, key)
        return known[id(part)]

    named = []
    for row, label in enumerate(labels):
        if not isinstance(label, int | float) or label != label:
            named.append(label)
            continue
        part, is_foreign = data, False
        for _ in range(_MOST_WRAPPERS):
            if names_of(part) or not (inner := _within(part, row)):
                break
            is_foreign |= type(part) not in (Subset, ConcatDataset)
            part, row = inner
        names = names_of(part)
        # Somebody's own wrapper may renumber the classes, and then the names do not hold.
        if not names or (is_foreign and _label_of(part, row, key) != label):
            return labels, None
        if label not in names and label != UNLABELLED:
            raise UsageError(f"The label {label} is outside the {len(names)} named classes.")
        named.append(names.get(int(label)))
    classes = [
        name for names in (names_of(data), *known.values()) for name in (names or {}).values()
    ]
    return named, list(dict.fromkeys(classes)) or None


def class_names(data: Any, key: int | str = 1) -> dict[int, str] | None:
    """What a data set itself calls each label, in their order."""
    if getattr(data, "target_transform", None) is not None:
        return None
    features = getattr(data, "features", None)  # Hugging Face's
    feature = features.get(key) if isinstance(features, Mapping) else None
    listed = getattr(feature, "names", None) or getattr(data, "classes", ())
    if not isinstance(listed, list | tuple) or not all(isinstance(n, str) for n in listed):
        return None
    groups = {index: [name] for index, name in enumerate(listed)}
    indices = getattr(data, "class_to_idx", None)
    # Someone who replaces `classes` with better names leaves `class_to_idx` as it was.
    if isinstance(indices, Mapping) and (not listed or indices.keys() & set(listed)):
        groups = {}
        for name, index in indices.items():
            if isinstance(index, Integral) and index != UNLABELLED:
                groups.setdefault(int(index), []).append(str(name))
    order = sorted(groups)
    names = distinct_names([" or ".join(groups[index]) for index in order])
    return dict(zip(order, names, strict=True)) or None


def _within(data: Any, row: int) -> tuple[Any, int] | None:
    """The data set that `data` takes this row from, and the row there."""
    if isinstance(data, ConcatDataset):
        part = bisect.bisect_right(data.cumulative_sizes, row)
        return data.datasets[part], row - (data.cumulative_sizes[part - 1] if part else 0)
    held = [value for value in getattr(data, "__dict__", {}).values() if _is_data_set(value)]
    if len(held) != 1:
        return None
    indices = getattr(data, "indices", None)
    if isinstance(indices, Sequence | np.ndarray | Tensor) and len(indices) == len(data):
        row = int(indices[row])
    return (held[0], row) if row < len(held[0]) else None


def _is_data_set(value: Any) -> bool:
    is_indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    signs = ("classes", "class_to_idx", "features")
    return is_indexed and (isinstance(value, Dataset) or any(hasattr(value, s) for s in signs))


def _label_of(data: Any, row: int, key: int | str) -> Any:
    return scalar(data.targets[row] if hasattr(data, "targets") else data[row][key])
