"""What a loaded data set holds, and what is wrong with it."""

from typing import Any

from lowkey.data.loading import Dataset
from lowkey.data.splits import check_not_blank, check_trainable
from lowkey.errors import UsageError


def inspect_dataset(dataset: Dataset) -> dict[str, Any]:
    """Plain values, ready for JSON."""
    try:
        check_trainable(dataset)
        check_not_blank(dataset.splits["train"])
        problem = None
    except UsageError as error:
        problem = str(error)
    splits = {}
    for split, images in dataset.splits.items():
        counts = images.labels.bincount(minlength=len(dataset.classes)).tolist()
        splits[split] = {
            "count": len(images),
            "per_class": dict(zip(dataset.classes, counts, strict=True)),
        }
    return {
        "classes": dataset.classes,
        "is_split": dataset.is_split,
        "splits": splits,
        "skipped": [{"path": name, "reason": reason} for name, reason in dataset.skipped],
        "duplicates": _duplicates(dataset),
        "related": _related(dataset),
        "leaks": dataset.leaks(),
        "problem": problem,
    }


def _related(dataset: Dataset) -> list[list[str]]:
    """Each group of training images that holds more than the copies of one."""
    train = dataset.splits.get("train")
    if train is None:
        return []
    members: dict[int, list[int]] = {}
    for row, group in enumerate(train.groups.tolist()):
        members.setdefault(group, []).append(row)
    copies = train.copies.tolist()
    wider = [rows for rows in members.values() if len({copies[row] for row in rows}) > 1]
    return [[train.names[row] for row in rows] for rows in wider]


def _duplicates(dataset: Dataset) -> list[dict[str, Any]]:
    """Each set of copies. Those that span splits come first, then those at odds."""
    copies: dict[int, list[tuple[str, str, int]]] = {}
    for split, images in dataset.splits.items():
        rows = zip(images.copies.tolist(), images.names, images.labels.tolist(), strict=True)
        for group, name, label in rows:
            copies.setdefault(group, []).append((split, name, label))
    duplicates = [
        {
            "across_splits": len({split for split, _, _ in same}) > 1,
            "labels_differ": len({label for _, _, label in same}) > 1,
            "images": [
                {"path": name, "split": split, "label": dataset.classes[label]}
                for split, name, label in same
            ],
        }
        for same in copies.values()
        if len(same) > 1
    ]
    return sorted(duplicates, key=lambda d: (not d["across_splits"], not d["labels_differ"]))
